"""Each kind of faulty rule is found, and no honest rule is taken for one."""

import random
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel
from ruamel.yaml import YAML

from backstay.control.policy_checks.fit import Fit, Missing
from backstay.control.policy_checks.rule import Rule
from backstay.core.schemas import compile_schema
from backstay.manifest.reading import dotted
from backstay.manifest.tool_types import signature_schema
from tests.compat.test_soundness import KEYS, any_document, any_value


class Line(BaseModel):
    sku: str
    cents: int
    parts: list["Line"] = []


def order(
    cents: int,
    price: Decimal,
    note: str,
    to: str | list[str],
    env: Literal["prod", "staging"],
    lines: list[Line],
    tags: dict[str, str],
    anything,
    coupon: str | None = None,
    force: bool = False,
    tip: int | None = None,
    count: int = 1,
): ...


SCHEMA = signature_schema(order)
SCHEMA["properties"]["count"]["maximum"] = 10


def findings(section, text, schema=SCHEMA):
    rule = Rule(YAML(typ="safe").load(text), allows=section == "arguments")
    return rule.faults or [
        each for each in Fit(rule, "order", schema).findings if each.blocks or not isinstance(each, Missing)
    ]


def matches(text):
    return Fit(Rule(YAML(typ="safe").load(text), allows=True), "order", SCHEMA).matches


def on(text):
    return f"properties: {{{text}}}"


@pytest.mark.parametrize(
    ("section", "rule", "said"),
    [
        ("arguments", on("cents: {Maximum: 5}"), "Did you mean maximum?"),
        ("arguments", on("cents: {lte: 5}"), "Did you mean maximum?"),
        ("arguments", on("cents: {maximum: 50,'000'}"), "unknown keyword"),
        ("arguments", on("cents: {maximum: '5'}"), "properties.cents.maximum: not a valid JSON Schema"),
        ("arguments", "propertes: {cents: {maximum: 5}}", "Did you mean properties?"),
        ("arguments", "maximum: 5", "Put it under an argument"),
        ("arguments", "{}", "matches every call"),
        ("arguments", "type: object", "matches every call"),
        ("arguments", "not: {}", "matches no call"),
        ("arguments", on("cents: {}"), "matches every value"),
        ("arguments", on("cents: {minimum: 10, maximum: 5}"), "matches no value"),
        ("arguments", on("cents: {anyOf: [{maximum: 5}, {minimum: 0}]}"), "matches every value"),
        ("arguments", on("note: {pattern: '[a-z]*'}"), "matches every value"),
        ("arguments", on("note: {format: email}"), "formats are not checked"),
        ("arguments", on("note: {maximum: 5}"), "Did you mean maxLength?"),
        ("arguments", on("cents: {maxLength: 5}"), "Did you mean maximum?"),
        ("arguments", on("cents: {type: string}"), "can't match cents"),
        ("arguments", on("cents: {enum: ['5']}"), 'cents is never "5"'),
        ("arguments", on("lines: {maximum: 5}"), "Did you mean maxItems?"),
        ("arguments", on("lines: {properties: {cents: {maximum: 5}}}"), "put it under items"),
        ("arguments", on("lines: {items: {properties: {cent: {maximum: 5}}}}"), "no argument lines[].cent"),
        ("arguments", on("lines: {items: {properties: {parts: {items: {required: [skew]}}}}}"), "parts[].skew"),
        ("arguments", on("sku: {maxLength: 5}"), "Did you mean lines[].sku?"),
        ("arguments", on("to: {pattern: '@corp$'}"), "to may also be a list"),
        ("arguments", on("anything: {pattern: '@corp$'}"), "of any type"),
        ("arguments", on("env: {not: {const: production}}"), "Did you mean prod?"),
        ("arguments", on("env: {pattern: '^dev'}"), "matches no value of env"),
        ("arguments", "required: [coupon]", "its default (null) is filled in"),
        ("arguments", "not: {required: [force]}", "its default (false) is filled in"),
        ("arguments", "then: {required: [note]}", "no if beside it"),
        ("arguments", "if: {properties: {env: {const: prod}}}", "no then or else"),
        (
            "arguments",
            "if: {properties: {envv: {const: prod}}}\nthen: " + "{" + on("cents: {maximum: 5}") + "}",
            "envv",
        ),
        ("arguments", on("cents: {$ref: '#/$defs/low'}") + "\n$defs: {low: {max: 5}}", "$defs.low.max: unknown"),
        ("arguments", on("note: {$ref: '#/$defs/low'}") + "\n$defs: {low: {maxItems: 5}}", "note is text"),
        ("arguments", "$schema: http://json-schema.org/draft-07/schema#\ndependentRequired: {tip: [note]}", "draft 7"),
        ("approval", "{}", "write true"),
        ("approval", "required: [coupon]", "is always there"),
        ("approval", on("force: {const: yes}"), 'force is never "yes"'),
        ("approval", on("env: {enum: [staging, Prod]}"), "Did you mean prod?"),
        ("approval", "anyOf: [{properties: {cents: {minimum: 5}}}, {properties: {forse: {const: true}}}]", "force?"),
    ],
)
def test_a_faulty_rule_is_found(section, rule, said):
    found = [f"{dotted(each.keys)}: {each.problem}. {each.hint}" for each in findings(section, rule) if each.blocks]

    assert said in " ".join(found)


@pytest.mark.parametrize(
    ("section", "rule"),
    [
        ("arguments", on("cents: {type: integer, minimum: 1, maximum: 5, description: small, x-owner: me}")),
        ("arguments", on("price: {maximum: 5}")),
        ("arguments", on("note: {type: number, maximum: 5}")),
        ("arguments", on("anything: {maximum: 5}")),
        ("arguments", on("count: {maximum: 50}")),
        ("arguments", on("count: {minimum: 2}")),
        ("arguments", on("tip: {type: integer, maximum: 5}")),
        ("arguments", on("coupon: {type: 'null'}")),
        ("arguments", on("coupon: {not: {const: null}}") + "\nrequired: [coupon]"),
        ("arguments", on("count: {maximum: 5}") + "\nrequired: [count, cents]"),
        ("arguments", on("force: {const: false}, note: true")),
        ("arguments", on("env: {enum: [staging, dev]}")),
        ("arguments", on("to: {type: string, pattern: '@corp$'}")),
        ("arguments", on("to: {pattern: '@corp$', items: {pattern: '@corp$'}}")),
        ("arguments", on("note: {anyOf: [{type: string, maxLength: 5}, {type: array, maxItems: 1}]}")),
        ("arguments", on("note: {not: {pattern: '(?i)\\bdrop\\b'}}")),
        ("arguments", on("lines: {maxItems: 3, items: {properties: {cents: {maximum: 5}}}}")),
        ("arguments", on("tags: {properties: {team: {const: a}}, additionalProperties: {maxLength: 5}}")),
        ("arguments", "if: {properties: {env: {const: prod}}}\nthen: {properties: {cents: {maximum: 5}}}"),
        ("arguments", "not: {properties: {env: {const: prod}, force: {const: true}}, required: [env, force]}"),
        ("arguments", on("cents: {$ref: '#/$defs/low'}") + "\n$defs: {low: {maximum: 5}}"),
        ("approval", on("cents: {minimum: 5}") + "\nrequired: [cents]"),
        ("approval", on("tip: {minimum: 5}") + "\nrequired: [tip]"),
        ("approval", on("env: {enum: [prod, production]}")),
        ("approval", on("lines: {contains: {properties: {cents: {minimum: 5}}}}")),
    ],
)
def test_an_honest_rule_passes(section, rule):
    assert findings(section, rule) == []
    assert matches(rule) != "no"


def test_a_gap_that_may_be_intended_is_only_pointed_out():
    [found] = findings("arguments", on("tip: {maximum: 5}"))

    assert (found.problem, found.blocks) == ("tip may be null, which passes this bound", False)


def test_a_whole_rule_is_judged_with_the_defaults_filled_in():
    assert matches(on("force: false")) == "no"
    assert matches(on("cents: {maximum: 5}") + "\nadditionalProperties: false") == "no"
    assert matches(on("count: {maximum: 50}")) == "every"
    assert matches(on("count: {maximum: 5}")) is None


def test_a_tool_that_takes_any_argument_takes_any_rule_but_a_near_miss():
    schema = {"type": "object", "properties": {"cents": {"type": "integer"}}, "additionalProperties": True}

    assert findings("approval", on("fee: {minimum: 5}"), schema) == []
    assert findings("approval", on("cent: {minimum: 5}"), schema)[0].hint == "Did you mean cents?"
    assert findings("approval", on("cent: {minimum: 5}"), {"type": "object"}) == []


@pytest.mark.parametrize("draft", [7, 2020])
def test_no_call_contradicts_a_claim_that_a_rule_matches_every_call_or_none(draft):
    rng, claims = random.Random(draft), 0
    for _ in range(300):
        schema, tool = any_document(rng, draft), any_document(rng, draft)
        if not (isinstance(schema, dict) and isinstance(tool, dict)):
            continue
        rule = Rule(schema, allows=True)
        said = [fault.problem for fault in rule.faults if not fault.keys]
        fit = Fit(rule, "tool", tool)
        assert all(finding.problem for finding in fit.findings)
        assert fit.matches in ("every", "no", None)
        if said:
            claims += 1
            calls = [{key: any_value(rng) for key in rng.sample(KEYS, rng.randrange(4))} for _ in range(30)]
            assert set(map(compile_schema(schema).is_valid, calls)) == {said[0].startswith("matches every")}, schema
    assert claims > 5
