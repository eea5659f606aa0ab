"""The gateway converts arguments by the tool's schema, and gives the server what it judged."""

import json

import pytest

from tests.support.gateway import text

AMOUNT = {"anyOf": [{"type": "number"}, {"type": "string"}]}
PROPERTIES = {"text": {"type": "string"}, "then": {"type": "string"}, "copies": {"type": "integer", "default": 1}}
SCHEMA = {"type": "object", "properties": PROPERTIES | {"amount": AMOUNT}}


def start(notes, **settings):
    notes.serve(add={"inputSchema": SCHEMA})
    notes.ship(schema=SCHEMA, **settings)
    return notes.client()


def received(notes):
    return [message["params"]["arguments"] for message in notes.received()]


def test_the_policy_and_the_key_judge_converted_values(project, notes):
    client = start(notes, key="add:{amount}")
    project.set_policy(arguments={"add": {"properties": {"amount": {"maximum": 500}}}})

    assert "maximum of 500" in text(client.call("add", amount="9000.00"))
    assert "invalid arguments" in text(client.call("add", amount="5", copies="two"))
    assert text(client.call("add", amount="5.00", copies="1")) == "note 1"
    assert text(client.call("add", amount="5.0")).startswith("note 1")

    assert json.dumps(received(notes)) == json.dumps([{"amount": "5.00", "copies": 1}])


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_a_key_reads_the_context_in_the_requests_meta(project, notes):
    client = start(notes, key="add:{context.customer}")
    told = [text(client.call("add", {"backstay/context": {"customer": each}})) for each in ("ann", "bob", "ann")]

    assert [each[:6] for each in told] == ["note 1", "note 2", "note 1"]
    assert "context has no field customer" in text(client.call("add"))


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_an_approval_from_an_earlier_session_is_found_under_another_spelling(project, notes):
    client = start(notes, approval=True)
    client.call("add", amount="5.0")
    client.hang_up()
    project.cli("approve", project.effects()[0]["id"])

    assert text(notes.client().call("add", amount="5.00", copies=1)) == "note 1"
    assert project.outcomes() == ["SUCCEEDED"]
