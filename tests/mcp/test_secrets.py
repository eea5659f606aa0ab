"""The gateway passes on none of the secrets that it or its server was given."""

import pytest

from tests.support.gateway import RawClient

IN_ENVIRONMENT, IN_FILE, IN_COMMAND, DECLARED, ISSUED = (f"e5Hn2Vc7Bx4Zr9Lk1Wq{number}" for number in range(5))


@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
def test_a_servers_answers_reach_the_client_and_the_ledger_without_secrets(notes, project, monkeypatch):
    monkeypatch.setenv("NOTES_TOKEN", IN_ENVIRONMENT)
    monkeypatch.setenv("NOTES", DECLARED)
    project.write(".env", f"NOTES_API_KEY='{IN_FILE}'")
    notes.ship(credentials={"NOTES": []})
    client = RawClient(project, *notes.command, "--api-key", IN_COMMAND)
    own = " ".join((IN_ENVIRONMENT, IN_FILE, IN_COMMAND, DECLARED))
    marks = "[redacted NOTES_TOKEN] [redacted NOTES_API_KEY] [redacted command_line] [redacted NOTES]"

    answer = client.call("add", text=f"{own} ?page_token={ISSUED}")
    error = client.call("add", text=f"{own} Bearer {ISSUED[::-1]}", then="error")

    assert answer["structuredContent"]["text"] == f"{marks} ?page_token={ISSUED}"
    assert error["structuredContent"]["text"] == f"{marks} Bearer [redacted authorization]"
    assert own in notes.received()[0]["params"]["arguments"]["text"]
    exported = project.cli("ledger", "export").stdout
    assert [each for each in (*own.split(), ISSUED) if each in exported] == [ISSUED]
