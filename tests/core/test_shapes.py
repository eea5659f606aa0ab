"""Arguments, read by their schema."""

import pytest

from backstay.core.fence import refuse_arguments
from backstay.core.keys import context_fields, key_of
from backstay.core.policy import Policy
from backstay.core.release import Spec, Tool
from backstay.core.schemas import digest_of, is_digest_of, shape_of
from backstay.core.snapshot import ToolRules

DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string"}]}
TEXT, INTEGER, BOOLEAN = ({"type": name} for name in ("string", "integer", "boolean"))
MOMENT, ID = TEXT | {"format": "date-time"}, TEXT | {"format": "uuid"}
ORDER = "6f9619ff-8b86-4011-b42d-00c04fc964ff"


def of(**properties):
    return {"type": "object", "properties": properties}


def rules(schema, **policy):
    spec = Spec("shop", {"pay": Tool(schema=of(x=schema))})
    return ToolRules("pay", spec, Policy(**{kind: {"pay": of(x=rule)} for kind, rule in policy.items()}))


@pytest.mark.parametrize(
    ("schema", "given", "converted"),
    [
        (INTEGER, "500", 500),
        (INTEGER, " -1_000.0 ", -1000),
        (INTEGER, "18446744073709551617", 2**64 + 1),
        ({"type": "number"}, "2.5", 2.5),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": ["integer", "null"]}, "7", 7),
        (BOOLEAN, "False", False),
        (BOOLEAN, 1, True),
        ({"type": "array", "prefixItems": [TEXT], "items": INTEGER}, ["1", "2", "3"], ["1", 2, 3]),
        ({"type": "object", "additionalProperties": INTEGER}, {"a": "1"}, {"a": 1}),
        ({"$ref": "#/$defs/Node"}, {"n": "1", "next": {"n": "2"}}, {"n": 1, "next": {"n": 2}}),
    ],
)
def test_text_is_converted_to_what_the_schema_asks_for(schema, given, converted):
    root = of(x=schema) | {"$defs": {"Node": of(n=INTEGER, next={"$ref": "#/$defs/Node"})}}
    assert repr(shape_of(root).converted({"x": given})) == repr({"x": converted})


@pytest.mark.parametrize(
    ("schema", "given"),
    [
        *((INTEGER, given) for given in ("5.5", "1e3", "five", "", "9" * 5000, True, None)),
        *(({"type": "number"}, given) for given in ("nan", "inf", "1e399", "1e999999999")),
        (BOOLEAN, 2),
        (TEXT, 17),
        ({"type": ["integer", "string"]}, "007"),
        ({"type": "array"}, '["c-1"]'),
        ({}, "500"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_does_not_convert_is_left_alone(schema, given):
    args = {"x": given}
    assert shape_of(of(x=schema)).converted(args) is args


@pytest.mark.parametrize(
    ("schema", "equal", "other"),
    [
        (DECIMAL, ["5", "5.0", "5.00", 5, 5.0, "0.5E1"], "5.000000000000000000000000000000001"),
        (DECIMAL, ["0.10", 0.1], "0.1000000000000000055511151231257827"),
        (DECIMAL, ["1.0000000000000000001", "1.00000000000000000010"], "1"),
        (TEXT | {"format": "decimal"}, ["100", "100.00"], "1"),
        (TEXT, ["5.0"], "5.00"),
        ({"anyOf": [TEXT, {"type": "number"}]}, ["1.1"], "1.10"),
        (ID, [ORDER, ORDER.upper(), ORDER.replace("-", "")], "not one"),
        (MOMENT, ["2027-01-02T09:00:00Z", "2027-01-02 10:00:00.000+01:00"], "2027-01-02T09:00:00"),
        (MOMENT, ["2027-01-02T09:00:00.000000001Z"], "2027-01-02T09:00:00.000000002Z"),
        (of(n=DECIMAL | {"default": "1.0"}), [{}, {"n": 1}, {"n": "1.00"}], {"n": 2}),
        (of(n={"default": 1}), [{}, {"n": 1.0}], {"n": True}),
        ({"anyOf": [of(kind={"default": "cat"}), of(kind={"default": "dog"})]}, [{"kind": "cat"}], {}),
    ],
)
def test_equal_values_have_one_digest(schema, equal, other):
    root = of(x=schema)
    [digest] = {digest_of(shape_of(root).identity({"x": value})) for value in equal}
    assert all(is_digest_of(digest, {"x": value}, root) for value in equal)
    assert not is_digest_of(digest, {"x": other}, root)


@pytest.mark.parametrize(
    ("schema", "rule", "matching", "others"),
    [
        (DECIMAL, {"maximum": 500}, ["500.00", 20], ["9000.00", "9e3", "9_000", "500.000000000000000001"]),
        (TEXT, {"type": "number", "multipleOf": 0.01}, ["19.99"], ["19.999"]),
        (DECIMAL, {"enum": [5, "10.0"]}, ["5.00", "10.00", 10], ["6"]),
        (ID, {"not": {"const": ORDER}}, [ORDER.replace("6", "7")], [ORDER.upper()]),
        (TEXT, {"anyOf": [{"const": "all"}, {"type": "number", "maximum": 5}]}, ["all", "5"], ["6"]),
        (TEXT, {"pattern": "^00"}, ["007"], ["7"]),
        ({"items": of(n={"default": 9})}, {"items": of(n={"maximum": 5})}, [[{"n": "5"}]], [[{"n": 1}, {}]]),
    ],
)
def test_a_rule_judges_values_and_not_their_spelling(schema, rule, matching, others):
    for value in (*matching, *others):
        assert (refuse_arguments(rules(schema, arguments=rule), {"x": value}) is None) == (value in matching), value
        assert rules(schema, approval=rule).needs_approval({"x": value}) == (value in matching), value


@pytest.mark.parametrize("text", ["$9,000", "NaN", "Infinity", "1e999999999", ""])
def test_text_that_is_no_number_gets_past_no_bound(text):
    assert "is not a number" in str(refuse_arguments(rules(TEXT, arguments={"maximum": 500}), {"x": text}))
    assert rules(TEXT, approval={"type": "number", "minimum": 100}).needs_approval({"x": text})


def test_a_key_is_the_same_under_a_release_that_adds_an_optional_field():
    old = Tool(schema=of(to=of(city=TEXT)), key="{to}")
    new = Tool(schema=of(to=of(city=TEXT, zone=TEXT | {"default": "a"})), key="{to}")
    calls = [(old, {"city": "Oslo"}), (new, {"city": "Oslo"}), (new, {"city": "Oslo", "zone": "a"})]

    assert {key_of(tool, {"to": to}, "run", None)[0] for tool, to in calls} == {'{"city":"Oslo"}'}
    assert key_of(Tool(schema=new.schema, key="{to.zone}"), {"to": {}}, "run", None)[0] == "a"


def test_an_argument_called_context_is_what_a_key_names():
    tool = Tool(schema=of(context=of(id=TEXT)), key="{context.id}")

    assert context_fields(tool.key, tool.schema) == []
    assert key_of(tool, {"context": {"id": "c-1"}}, "run", None)[0] == "c-1"
