"""Random schemas, with the validator as the judge. SCHEMA_FUZZ_ROUNDS makes the run longer."""

import copy
import itertools
import os
import random
from collections import Counter

import jsonschema_rs
import pytest

from backstay.compat import check_schemas

ROUNDS = int(os.environ.get("SCHEMA_FUZZ_ROUNDS", "400"))
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
KEYS = ["a", "b", "ab", "c"]
NUMBERS = [-1, 0, 0.5, 1, 1.5, 2, 3, 4, 6]
SCALARS = [None, True, False, *NUMBERS, 0.25, 1.0, "", "a", "b", "ab", "ba", "aaa", "1", "a\n"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "^[ab]*$", "^.$", r"\d", "^(?!ab)", r"\ba"]


def any_value(rng, depth=2):
    roll = rng.random()
    if not depth or roll < 0.4:
        return rng.choice(SCALARS)
    if roll < 0.7:
        return [any_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: any_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}


def any_schema(rng, draft, depth, inside=False):
    """`inside` says whether the value was entered, so that a reference to the root is well founded."""
    if rng.random() < 0.06:
        return rng.random() < 0.7
    if inside and rng.random() < 0.1:
        return {"$ref": rng.choice(["#", "#/definitions/d"])}

    def part():
        return any_schema(rng, draft, depth - 1, True)

    def same():
        return any_schema(rng, draft, depth - 1, inside)

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    def size():
        return {rng.choice(["min", "max"]) + rng.choice(["Length", "Items", "Properties"]): rng.randrange(4)}

    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers = [
        lambda: {"type": rng.choice(TYPES)},
        lambda: {"type": rng.choice(["array", "object"])},
        lambda: {"type": rng.sample(TYPES, 2)},
        lambda: {"const": any_value(rng, 1)},
        lambda: {"enum": rng.sample([*SCALARS[:12], "a", "ab", [1], {"a": 1}], 3)},
        lambda: {rng.choice(bounds): rng.choice(NUMBERS)},
        lambda: {"multipleOf": rng.choice([0.5, 1, 1.5, 2, 3])},
        lambda: {"pattern": rng.choice(PATTERNS)},
        lambda: {"required": keys()},
        lambda: {"uniqueItems": True},
        lambda: {"dependencies" if draft == 7 else "dependentRequired": {rng.choice(KEYS): keys()}},
        size,
        size,
    ]
    if depth:
        makers += [
            *[lambda: {"properties": {key: part() for key in keys()}}] * 3,
            lambda: {"additionalProperties": rng.choice([False, part()])},
            lambda: {"patternProperties": {rng.choice(PATTERNS): part()}},
            lambda: {"propertyNames": part()},
            lambda: {"items": part()},
            lambda: {"items" if draft == 7 else "prefixItems": [part(), part()]},
            lambda: {"additionalItems" if draft == 7 else "unevaluatedItems": rng.choice([False, part()])},
            lambda: {"unevaluatedProperties": rng.choice([False, part()])},
            lambda: {
                "contains": part(),
                rng.choice(["minContains", "maxContains", "x"]): rng.randrange(3),
            },
            *[lambda: {rng.choice(["allOf", "anyOf", "oneOf"]): [same(), same()]}] * 3,
            lambda: {"not": same()},
            lambda: {"if": same(), "then": same(), "else": same()},
            lambda: {"dependencies" if draft == 7 else "dependentSchemas": {rng.choice(KEYS): same()}},
        ]
    return {key: value for _ in range(rng.randint(1, 3)) for key, value in rng.choice(makers)().items()}


def any_document(rng, draft):
    root = {"allOf": [any_schema(rng, draft, 2)], "definitions": {"d": any_schema(rng, draft, 1)}}
    return root | ({"$schema": DRAFT_7} if draft == 7 else {})


def subschemas(schema):
    if isinstance(schema, dict):
        yield schema
        for keyword, value in list(schema.items()):
            if keyword in {
                "properties",
                "patternProperties",
                "definitions",
                "dependencies",
                "dependentSchemas",
            }:
                value = list(value.values())
            if keyword not in {"const", "enum", "dependentRequired"}:
                for item in value if isinstance(value, list) else [value]:
                    yield from subschemas(item)


def edited(rng, document, draft):
    document = copy.deepcopy(document)
    place = rng.choice(list(subschemas(document))[1:] or [{}])
    if place and rng.random() < 0.6:
        del place[rng.choice(list(place))]
    elif isinstance(extra := any_schema(rng, draft, 1), dict):
        place.update(extra)
    return document


def stating(document, additional):
    document = copy.deepcopy(document)
    for schema in subschemas(document):
        if "properties" in schema:
            schema.setdefault("additionalProperties", additional)
    return document


def judged(writer, reader, values):
    """The verdict, once the validator has found nothing against it."""
    check = check_schemas(writer, reader)
    emits, accepts = (jsonschema_rs.validator_for(schema).is_valid for schema in (writer, reader))
    if check.verdict == "compatible":
        assert [value for value in values if emits(value) and not accepts(value)][:1] == [], (writer, reader)
    elif check.verdict == "incompatible":
        assert emits(check.witness), (writer, reader)
        assert not accepts(check.witness), (writer, reader)
    return check.verdict


@pytest.mark.parametrize("draft", [7, 2020])
def test_no_value_contradicts_a_verdict(draft):
    rng = random.Random(draft)
    values = SCALARS + [any_value(rng) for _ in range(600)]
    verdicts = Counter()
    for _ in range(ROUNDS):
        # With additionalProperties stated, a writer emits exactly what the validator accepts.
        first = stating(any_document(rng, draft), True)
        second = edited(rng, first, draft) if rng.random() < 0.7 else any_document(rng, rng.choice([7, 2020]))
        for writer, reader in itertools.permutations([first, stating(second, True)]):
            verdicts[judged(writer, reader, values)] += 1
    assert min(verdicts["compatible"], verdicts["incompatible"]) > ROUNDS / 3
    assert verdicts["undecided"] < ROUNDS / 50


def any_model(rng, depth):
    """Objects, lists and unions, as typed languages generate them."""
    roll = rng.random()
    if not depth or roll < 0.2:
        return {"type": rng.choice(TYPES)}
    if roll < 0.35:
        return {"type": "array", "items": any_model(rng, depth - 1)}
    if roll < 0.55:
        return {"anyOf": [any_model(rng, depth - 1), any_model(rng, depth - 1)]}
    fields = {key: any_model(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}
    return {"type": "object", "properties": fields, "required": [key for key in fields if rng.random() < 0.4]}


def test_a_writer_silent_on_other_keys_is_read_as_one_that_forbids_them():
    rng = random.Random(1)
    for _ in range(ROUNDS):
        writer = any_model(rng, 3)
        reader = stating(edited(rng, writer, 2020), rng.random() < 0.5) | {"definitions": {"d": {}}}
        verdicts = {check_schemas(schema, reader).verdict for schema in (writer, stating(writer, False))}
        assert len(verdicts - {"undecided"}) == 1, (writer, reader)


def any_tagged_union(rng):
    def branch(tag):
        fields = {
            "c": rng.choice([{"const": tag}] * 20 + [{"enum": [tag, 1]}]),
            "a": {"type": rng.choice(TYPES)},
        }
        return {"type": "object", "properties": fields, "required": ["c"], "additionalProperties": True}

    tags = rng.sample(SCALARS[:12], rng.choice([2, 10, 12]))
    branches = map(branch, tags) if rng.random() < 0.8 else ({"enum": [tag, rng.choice(tags)]} for tag in tags)
    return {"allOf": [{rng.choice(["anyOf", "oneOf"]): list(branches)}], "definitions": {"d": {}}}


def test_no_value_contradicts_a_verdict_on_tagged_unions():
    rng = random.Random(3)
    values = SCALARS + [{"c": tag, "a": item} for tag in SCALARS for item in [*SCALARS[:6], "", [], {}]]
    verdicts = Counter()
    for _ in range(ROUNDS // 4):
        first = any_tagged_union(rng)
        second = stating(edited(rng, first, 2020), True) if rng.random() < 0.8 else {"not": first["allOf"][0]}
        verdicts.update(judged(writer, reader, values) for writer, reader in [(first, second), (second, first)])
    assert min(verdicts["compatible"], verdicts["incompatible"]) > ROUNDS / 20
    assert verdicts["undecided"] < ROUNDS / 100


def any_pattern(rng, depth):
    if not depth:
        return rng.choice(["a", "b", ".", "[ab]", "[^a]", r"\d", r"\w", r"\s", r"[\W1]", "^", "$", r"\n"])
    left, right = any_pattern(rng, depth - 1), any_pattern(rng, rng.randrange(depth))
    repeat = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?"])
    forms = [left + right] * 3 + [
        f"({left}|{right})",
        f"(?:{left}a?){repeat}",
        f"(?:{left}|b){repeat}{right}",
    ]
    return rng.choice([*forms, f"(?{rng.choice('=!')}{left}){right}", f"^{left}$"])


def test_no_string_contradicts_a_verdict_on_patterns():
    rng = random.Random(2)
    texts = ["".join(text) for size in range(5) for text in itertools.product("ab1 \n", repeat=size)]
    verdicts = Counter()
    for _ in range(ROUNDS):
        writer = {"type": "string", "pattern": any_pattern(rng, 3), "minLength": rng.randrange(3)}
        reader = {"pattern": any_pattern(rng, 2), "maxLength": rng.choice([3, 10**9, 10**9])}
        writer["maxLength"] = rng.choice([3, 50])
        verdicts[judged(writer, reader, texts)] += 1
    assert min(verdicts["compatible"], verdicts["incompatible"]) > ROUNDS / 5
    assert verdicts["undecided"] < ROUNDS / 100
