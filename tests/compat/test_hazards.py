import msgspec
import pytest

from backstay.compat import check_schemas, check_tools
from backstay.core.errors import InvalidInput

STRING = {"type": "string"}


def record(*required, **fields):
    return {"type": "object", "properties": fields, "required": list(required)}


def default(value):
    return {"default": value}


def formatted(name):
    return STRING | {"format": name}


def messages(**extra):
    definitions = {
        "Human": record("kind", kind={"const": "human"}, text=STRING, name=STRING),
        "AI": record("kind", kind={"const": "ai"}, text=STRING, **extra),
    }
    union = {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in definitions]}
    return record(log={"type": "array", "items": union}, next={"$ref": "#"}) | {"$defs": definitions}


CASES = {
    "renamed": (record(per_page=STRING), record(perPage=STRING), [("ignored_field", "$.per_page")]),
    "odd name": (record(**{"a.b": STRING}), record(), [("ignored_field", '$["a.b"]')]),
    "in a union": (messages(name=STRING), messages(), [("ignored_field", "$.log[*].name")]),
    "kept by a map": (record(a=STRING), record() | {"additionalProperties": STRING}, []),
    "read under a condition": (record(a=STRING), record() | {"if": True, "then": record(a=STRING)}, []),
    "moved into allOf": (record(a=STRING, b=STRING), {"allOf": [record(a=STRING), record(b=STRING)]}, []),
    "new field": (record(), record(env=default("prod")), [("default_added", "$.env")]),
    "optional field": (record(env={}), record(env=default("prod")), [("default_added", "$.env")]),
    "always sent": (record("env", env={}), record(env=default("prod")), []),
    "changed": (record(a=default(1)), record(a=default(True)), [("default_changed", "$.a")]),
    "dropped": (record(a=default(None)), record(a={}), [("default_changed", "$.a")]),
    "respelled": (record(a=default(1)), record(a=default(1.0)), []),
    "format appears": (STRING, formatted("uuid"), [("narrower_format", "$")]),
    "optional format": (
        {"anyOf": [formatted("date"), {"type": "null"}]},
        {"anyOf": [{"type": "null"}, formatted("date-time")]},
        [("narrower_format", "$")],
    ),
    "format widens": (formatted("uri"), formatted("uri-reference"), []),
    "format goes": (formatted("uri"), STRING, []),
}


@pytest.mark.parametrize(("writer", "reader", "expected"), CASES.values(), ids=CASES)
def test_hazards_are_reported_apart_from_the_verdict(writer, reader, expected):
    check = check_schemas(writer, reader)
    assert check.verdict == "compatible"
    assert [(hazard.kind, hazard.path) for hazard in check.hazards] == expected


def test_an_invented_value_is_named():
    [hazard] = msgspec.to_builtins(check_schemas(record(), record(env=default("prod"))))["hazards"]
    assert hazard["message"] == 'The reader would invent "prod" for $.env, which the writer doesn\'t list.'


def test_tools_are_checked_one_by_one():
    writer = {"kept": record(), "changed": record(), "gone": record()}
    check = check_tools(writer, {"kept": record(), "changed": record("a"), "new": record()})
    assert check.verdict == "incompatible"
    assert {name: tool.verdict for name, tool in check.tools.items()} == {
        "kept": "compatible",
        "changed": "incompatible",
    }
    assert [(hazard.kind, hazard.path) for hazard in check.hazards] == [("removed_tool", "gone")]


def test_a_tool_with_an_invalid_schema_is_named():
    with pytest.raises(InvalidInput, match="Tool send: The reader's schema"):
        check_tools({"send": {}}, {"send": {"type": "text"}})
