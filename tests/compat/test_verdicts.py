import json
from pathlib import Path

import jsonschema_rs
import pytest

from backstay.compat import check_schemas

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
STRING, INTEGER, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))
PAIRS = Path(__file__).parents[3] / "shared/data/schema-pairs.jsonl"


def record(*required, **fields):
    return {"type": "object", "properties": fields, "required": list(required)}


def array(**keywords):
    return {"type": "array", **keywords}


def text(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


def tree(leaf):
    return record("value", value=leaf, children=array(items={"$ref": "#"}))


def tagged(count, value):
    return {"oneOf": [record("kind", kind={"const": f"k{n}"}, value=value) for n in range(count)]}


def mutual(leaf):
    first = record(b={"$ref": "#/$defs/b"}, leaf=leaf)
    return {"$defs": {"a": first, "b": record("a", a={"$ref": "#/$defs/a"})}, "$ref": "#/$defs/b"}


def bundled(leaf):
    inner = {"$id": "inner.json", "$defs": {"leaf": leaf}, "$ref": "#/$defs/leaf"}
    return {
        "$id": "https://example.com/outer.json",
        "$defs": {"leaf": NULL, "in": inner},
        "$ref": "inner.json",
    }


def when_kind_is_a(then):
    return record("kind", "n", kind=STRING, n=NUMBER) | {
        "if": record(kind={"const": "a"}),
        "then": record(n=then),
    }


NARROW_AND_WIDE = {
    "false": (False, STRING),
    "true": (STRING, True),
    "integer": (INTEGER, NUMBER),
    "nullable": (STRING, {"type": ["string", "null"]}),
    "true is not 1": ({"const": 1}, {"enum": [1.0, True]}),
    "enum of containers": ({"enum": [[1], {"a": [2]}]}, {"items": INTEGER, "maxProperties": 1}),
    "bounds of integers": (INTEGER | {"exclusiveMinimum": 0.5}, {"minimum": 1}),
    "range in an enum": (INTEGER | {"minimum": 1, "maximum": 3}, {"enum": [1, 2, 3, 4]}),
    "range across a union": (NUMBER, {"anyOf": [{"maximum": 0}, {"exclusiveMinimum": 0}]}),
    "64-bit bound": (INTEGER | {"maximum": 2**63 - 1}, INTEGER | {"maximum": 2**63}),
    "decimal steps": (NUMBER | {"multipleOf": 0.3}, NUMBER | {"multipleOf": 0.1}),
    "common multiple": ({"allOf": [{"multipleOf": 4}, {"multipleOf": 3}]}, {"multipleOf": 6}),
    "long strings": (text("^[a-z]+$", maxLength=65535), text("^[a-z]+$", maxLength=65536)),
    "pattern": (text("^[0-9a-f]{7}$"), text(r"^[\da-f]{7,40}$")),
    "unanchored pattern": (text("^ab"), text("b")),
    "pattern bounds length": (text("^(ab|c){1,2}$"), STRING | {"maxLength": 4}),
    "pattern in an enum": (text("^(get|put)s?$"), {"enum": ["get", "gets", "put", "puts", "x"]}),
    "lookahead": (text(r"^(?!.*\.\.)[a-z.]+$"), text("^[a-z.]+$")),
    "unread pattern kept": (text(r"^\p{L}+$", maxLength=2), text(r"^\p{L}+$")),
    "encoding kept": (
        DRAFT_7 | STRING | {"contentEncoding": "base64"},
        DRAFT_7 | {"contentEncoding": "base64"},
    ),
    "required": (record("a", a=STRING), record(a=STRING)),
    "required but not listed": (record("a", "b", a=STRING), record("a", a=STRING)),
    "allOf": ({"allOf": [record("a", a=STRING), record("b", b=INTEGER)]}, record("a", a=STRING, b=NUMBER)),
    "tagged union grows": (tagged(2, STRING), tagged(3, STRING)),
    "large tagged union": (tagged(150, INTEGER), tagged(150, NUMBER)),
    "union distributes": (
        record("a", a={"type": ["string", "null"]}),
        {"anyOf": [record(a=STRING), record(a=NULL)]},
    ),
    "oneOf overlaps": ({"oneOf": [INTEGER, NUMBER]}, {"anyOf": [INTEGER, NUMBER]}),
    "not": (STRING, {"not": NULL}),
    "if": (when_kind_is_a(INTEGER | {"minimum": 1}), when_kind_is_a(INTEGER)),
    "dependencies": (DRAFT_7 | {"dependencies": {"a": ["b", "c"]}}, {"dependentRequired": {"a": ["b"]}}),
    "dependentSchemas": ({"dependentSchemas": {"a": False}}, {"dependentRequired": {"a": ["b"]}}),
    "recursion": (tree(INTEGER), tree(NUMBER)),
    "mutual recursion": (mutual(INTEGER), mutual(NUMBER)),
    "nested ids": (bundled(INTEGER), bundled(NUMBER)),
    "draft 7 ignores what is beside a $ref": (
        STRING,
        DRAFT_7 | {"$ref": "#/definitions/any", "type": "null", "definitions": {"any": {}}},
    ),
    "tuples across drafts": (
        DRAFT_7 | array(items=[STRING, INTEGER], additionalItems=False),
        array(prefixItems=[STRING, NUMBER], maxItems=2),
    ),
    "tuple in a list": (array(prefixItems=[INTEGER, INTEGER], items=False), array(items=INTEGER)),
    "uniqueItems": (array(uniqueItems=True, items=STRING), array(items=STRING)),
    "set of three": (array(uniqueItems=True, items={"enum": [1, 2, 3]}), array(maxItems=3)),
    "contains": (array(items=INTEGER, minItems=1), array(contains=NUMBER)),
    "maxContains": (array(contains=NULL, maxContains=1), array(contains=NULL, maxContains=2)),
    "map": ({"additionalProperties": INTEGER}, {"additionalProperties": NUMBER}),
    "record in a map": (record(a=INTEGER), {"additionalProperties": NUMBER}),
    "patternProperties": ({"patternProperties": {"^x": INTEGER}}, {"patternProperties": {"^x-": INTEGER}}),
    "propertyNames": ({"propertyNames": {"enum": ["a", "b"]}}, {"maxProperties": 2}),
    "unevaluatedProperties": (
        {"allOf": [record(a=STRING)], "unevaluatedProperties": False},
        {"oneOf": [record(a=STRING), record("b", b=NULL, a=False) | {"minProperties": 9}]}
        | {"unevaluatedProperties": STRING},
    ),
}


@pytest.mark.parametrize(("narrow", "wide"), NARROW_AND_WIDE.values(), ids=NARROW_AND_WIDE)
def test_widening_is_compatible_and_narrowing_has_a_witness(narrow, wide):
    assert check_schemas(narrow, wide).verdict == "compatible"
    check = check_schemas(wide, narrow)
    assert check.verdict == "incompatible"
    assert jsonschema_rs.is_valid(wide, check.witness)
    assert not jsonschema_rs.is_valid(narrow, check.witness)


def test_a_witness_holds_only_what_it_needs():
    writer = record("id", id=STRING, note=STRING, tags=array(items={"enum": ["a", "b"]}))
    check = check_schemas(writer, record(tags=array(items={"const": "a"})))
    assert check.witness == {"id": "x", "tags": ["b"]}
    assert "tags.0" in check.reason


@pytest.mark.parametrize(
    ("writer", "verdict"),
    [
        (record(a=STRING), "compatible"),
        ({"allOf": [record(a=STRING), record(b=INTEGER)]}, "compatible"),
        ({"anyOf": [record(a=STRING), record(b=INTEGER)]}, "compatible"),
        ({"allOf": [record(a=STRING), record(b=STRING)]}, "incompatible"),
        (record(a=STRING) | {"additionalProperties": True}, "incompatible"),
        (record(a=STRING) | {"if": record("a"), "then": record(b=STRING)}, "incompatible"),
        ({"type": "object", "if": record(a=STRING), "then": record(a=STRING), "else": False}, "incompatible"),
        (record() | {"minProperties": 1}, "incompatible"),
        ({"type": "object"}, "incompatible"),
    ],
)
def test_a_writer_emits_only_the_keys_that_it_lists(writer, verdict):
    assert check_schemas(writer, record(a=STRING, b=INTEGER)).verdict == verdict


def doubling(leaf):
    steps = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {"d40": leaf}}


@pytest.mark.parametrize(
    ("writer", "reader", "cause"),
    [
        (text("^[a-z]$"), text(r"^\p{L}$"), r"uses \p"),
        (doubling(NUMBER), doubling(INTEGER), "step limit"),
        ({"not": {"$ref": "#"}}, STRING, "leads back to itself"),
        (STRING, STRING | {"maxLength": 10**9}, "longer than"),
        (INTEGER, INTEGER | {"$schema": "http://json-schema.org/draft-04/schema#"}, "draft 4"),
    ],
    ids=["pattern", "steps", "loop", "length", "draft"],
)
def test_undecided_says_why(writer, reader, cause):
    check = check_schemas(writer, reader)
    assert (check.verdict, check.witness) == ("undecided", None)
    assert cause in check.reason


@pytest.mark.skipif(not PAIRS.exists(), reason="the labelled schema pairs are absent")
def test_labelled_pairs():
    rows = [json.loads(line) for line in PAIRS.read_text().splitlines()]
    expected = {row["id"]: "compatible" if row["compatible"] else "incompatible" for row in rows}
    assert {row["id"]: check_schemas(row["writer"], row["reader"]).verdict for row in rows} == expected
