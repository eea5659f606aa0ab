"""Planted secrets reach nothing that is stored or printed, and erased data is in no table."""

from contextlib import chdir, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

import backstay
from backstay.cli import main
from tests.support.project import AGENT, cases, schema

SECRET = "plant3d/k3y+é with-a-long-tail-0123456789"
TOKEN = "bst_plant3d-token"
PERSON = "customer.p3rson@example.com"

TOOLS = """
    import json, os
    from urllib.parse import quote, quote_plus

    def spilled():
        key = os.environ.get("API_KEY", "")
        return f"{key} {quote(key)} {quote_plus(key)} {json.dumps(key)} {os.environ.get('BACKSTAY_TOKEN')}"

    if os.environ.get("BREAK_IMPORT"):
        raise RuntimeError(spilled())

    def send(case_ids):
        if case_ids[0] == "crash":
            raise TimeoutError(f"{case_ids} {spilled()}")
        return {"echo": case_ids, "sent": spilled()}

    def find(effect):
        raise RuntimeError(f"{effect.args} {spilled()}")

    def undo(effect):
        raise TimeoutError(f"{effect.args} {spilled()}")

    def read(state):
        if "who" in state:
            raise ValueError(f"{state} {spilled()}")
"""
SEND = {"python": "tools:send", "reconcile": "tools:find", "compensate": "tools:undo", "key": "k:{case_ids}"}
SEND |= {"credentials": {"API_KEY": []}}
ASK = {"ask": {"python": "tools:send", "schema": schema(), "approval": True}}


def stored(project):
    """By table, every row; and for SQLite the files' own bytes."""
    if project.database_url.startswith("postgres"):
        sql = "SELECT table_name FROM information_schema.tables WHERE table_schema = current_schema()"
        found = {}
    else:
        sql = "SELECT name FROM sqlite_schema WHERE type = 'table'"
        found = {path.name: repr(path.read_bytes()) for path in Path(project.database_url).parent.iterdir()}
    return found | {table: repr(project.sql(f"SELECT * FROM {table}")) for (table,) in project.sql(sql)}


def holding(text, places):
    return [place for place, content in places.items() if text in content]


def printed(project, *commands):
    with chdir(project.root):
        return {line: CliRunner().invoke(main, line, catch_exceptions=False).output for line in commands}


def work(project, value):
    """A success, an unknown, a refusal and a rejection, each of which quotes the value."""
    with project.connect().run("night", tenant="acme") as run:
        run.call("launch", cases("ok", value))
        for tool, args in (("launch", {"case_ids": value}), ("ask", cases(value)), ("launch", cases("crash", value))):
            with suppress(backstay.OutcomeError):
                run.call(tool, args)
    return {effect["outcome"]: effect["id"] for effect in project.effects()}


def report(project, text):
    case = f'<testcase name="{text}"><failure message="{"." * 285}{text}"/></testcase>'
    return project.write("../planted.xml", f'<testsuite name="planted">{case}</testsuite>')


@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
@pytest.mark.parametrize("credentials", [{"API_KEY": []}, {}], ids=["declared", "undeclared"])
def test_secrets_are_in_no_table_and_no_output(project, monkeypatch, credentials):
    monkeypatch.setitem(SEND, "credentials", credentials)
    monkeypatch.setenv("API_KEY", SECRET)
    monkeypatch.setenv("BACKSTAY_TOKEN", TOKEN)
    project.write("tools.py", TOOLS)
    project.ship(launch=SEND, tools=ASK)
    ids = work(project, SECRET)
    project.create("two", launch=SEND, tools=ASK, contract={"state": {"reader": "tools:read"}})
    output = printed(
        project, "reconcile", "compensate --release r1 --yes", f"eval import r2 {report(project, SECRET)} --attest"
    )

    broken = "try: agent.run('x').__enter__()\nexcept backstay.Refused as error: print(error)"
    output["worker"] = project.spawn(broken, BREAK_IMPORT="1").communicate(timeout=60)[0]
    monkeypatch.setenv("BREAK_IMPORT", "1")
    output |= printed(project, "validate r1", "status --json", "effects --json", "ledger export", "report r1")
    output |= printed(project, "rehearse r2", *(f"why {effect}" for effect in ids.values()))

    everything = output | stored(project)
    assert not holding("plant3d", everything)
    assert {"worker", "validate r1", "reconcile", "events", "evidence"} <= {*holding("[redacted API", everything)}


def test_erased_data_is_in_no_table(project, monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    project.write("tools.py", TOOLS)
    project.ship(launch=SEND, tools=ASK)
    agent = project.connect()
    agent.submit("night", {"who": PERSON}, tenant="acme")
    with agent.run("other", tenant="acme") as run:
        run.save({"who": PERSON})
    ids = work(project, PERSON)
    project.create("two", launch=SEND, tools=ASK, contract={"state": {"reader": "tools:read"}})
    output = printed(
        project,
        "state snapshot",
        "reconcile",
        "promote r2",
        "rehearse r2",
        f"eval import r2 {report(project, PERSON)} --attest",
        f"reject {ids['AWAITING_APPROVAL']} --reason {PERSON}",
        f"resolve {ids['UNKNOWN']} --as SUCCEEDED --receipt '\"{PERSON}\"' --reason {PERSON}",
        f"free {ids['UNKNOWN']} --reason {PERSON}",
        f"compensate {ids['SUCCEEDED']} --yes",
    )
    undoing = project.effects("--outcome", "UNKNOWN")[0]["id"]
    project.cli("resolve", undoing, "--as", "FAILED", "--reason", PERSON)
    output |= printed(project, f"items close {ids['SUCCEEDED']} --reason {PERSON}", "runs cancel night")
    assert {"events", "states", "payloads", "snapshot_states", "evidence"} <= {*holding("p3rson", stored(project))}

    project.cli("ledger", "erase", "--tenant", "acme", "--evals", "r2", "--reason", "asked to")

    assert not holding("p3rson", stored(project) | printed(project, "ledger export", "report r1", "status"))
    assert project.json("ledger", "verify")["ok"]
    assert "erased" in project.cli("eval", "compare", "r1", "r2", status=1).stderr


@pytest.mark.parametrize("store_kind", ["postgres"], indirect=True)
def test_a_database_password_is_in_no_error(project, monkeypatch):
    good = urlsplit(project.database_url)
    host = good.netloc.rpartition("@")[2]
    for url in (
        f"postgresql://nobody:plant3d@{host}/absent?{good.query}",
        f"postgresql://nobody@{host}/absent?password=plant3d&nonsense=1",
        f"postgresql://nobody:plant3d%zz@{host}/absent",
        f"postgresql://nobody:plant3d x@{host}/absent",
        "postgresql://nobody:plant3d@[/absent",
        f"postgresql+psycopg://nobody:plant3d@{host}/absent",
        f" postgresql://nobody:plant3d@{host}/absent",
        f"postgresql:/nobody:plant3d@{host}/absent",
        "dbname=absent user=nobody password=plant3d",
    ):
        monkeypatch.setenv("BACKSTAY_URL", url)
        output = printed(project, f"status --agent {AGENT}", f"status --agent {AGENT} --json")
        assert not holding("plant3d", output), output
        assert all("error" in text for text in output.values()), url
        assert not list(project.root.rglob("*plant3d*"))


@pytest.mark.parametrize("store_kind", ["http"], indirect=True)
def test_a_token_is_in_no_error(project, server, monkeypatch):
    with_password = server.url.replace("://", "://nobody:plant3d@")
    for url, token in (
        (server.url, TOKEN),
        (server.url, f"{TOKEN}\nx"),
        (server.url, f"{TOKEN}é"),
        (with_password, "x"),
    ):
        monkeypatch.setenv("BACKSTAY_URL", url)
        monkeypatch.setenv("BACKSTAY_TOKEN", token)
        output = printed(project, f"status --agent {AGENT}", f"status --agent {AGENT} --json")
        assert not holding("plant3d", output), output
        assert all("error" in text for text in output.values()), output
