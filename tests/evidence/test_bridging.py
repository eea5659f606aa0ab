"""A bridge may derive a required value, and may not make one up."""

import uuid

import pytest

from backstay.core.release import Format
from backstay.core.stored import Bridge, FormatCheck, StoredRecord
from backstay.core.values import to_text
from backstay.evidence.rehearsal.bridging import BridgeRunner

RECORD = {"ids": ["c-1", "c-2"], "status": "open", "sha": None, "meta": {"ms": 1500, "retry": False}, "seen": []}
OTHERS = [RECORD, RECORD | {"status": "closed", "commit": "abc123"}]
SCHEMA = {"required": ["value"], "properties": {"kind": {"const": "job"}}}


def verdict(function):
    declared = FormatCheck("r1", Format(schema=SCHEMA))
    bridge = Bridge("b1", "", "convert:down", "state", None, "r2", 2, "r1")
    converter = BridgeRunner(bridge, function, declared, declared.mismatch, [to_text(other) for other in OTHERS])
    return converter.reading(StoredRecord("state", "night", "r2", 2, "", to_text(RECORD)))


@pytest.mark.parametrize(
    "derive",
    [
        lambda old: old["ids"],
        lambda old: len(old["ids"]),
        lambda old: len(old["seen"]),
        lambda old: old["seen"],
        lambda old: ",".join(old["ids"]),
        lambda old: old["meta"]["ms"] / 1000,
        lambda old: not old["meta"]["retry"],
        lambda old: old["status"] == "closed",
        lambda old: {"open": "todo"}[old["status"]],
        lambda old: [{"id": case} for case in old["ids"]],
        lambda old: old["sha"],
    ],
)
def test_a_derived_value_passes(derive):
    assert verdict(lambda old: {"value": derive(old), "kind": "job", "note": "optional"}).verdict == "converted"


@pytest.mark.parametrize(
    "invent",
    [
        lambda old: "latest",
        lambda old: old.get("commit", "latest"),
        lambda old: old["sha"] or "latest",
        lambda old: 0,
        lambda old: False,
        lambda old: [],
        lambda old: str(uuid.uuid4()),
    ],
)
def test_an_invented_value_fails(invent):
    reading = verdict(lambda old: {"value": invent(old), "ids": old["ids"]})
    assert (reading.verdict, "invents" in reading.detail) == ("rejected", True)


@pytest.mark.parametrize("broken", [lambda old: {}, lambda old: {"value": {1}}, lambda old: old["nothing"]])
def test_a_result_that_the_target_cannot_read_fails(broken):
    assert verdict(broken).verdict == "rejected"
