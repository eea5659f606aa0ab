"""0.2.0 identified a call by its arguments as they were spelt. Its effects still hold and replay their equals."""

from decimal import Decimal
from uuid import uuid4

import pytest

from backstay.client import open_backend
from backstay.runtime.remote_calls import begin_call
from tests.store.test_released_formats import write_store
from tests.support.project import AGENT, failure

DIGEST = "sha256:7f5286f4535d1c8de103dd2f274806df012847079db1eb2cceffc171ea5c98be"
SENT_TWICE = {"amount": "1.50", "currency": "usd"}
UNKNOWN = {"amount": "2.50", "order": None}
KEYED = {"amount": "3.50", "order": "6F9619FF-8B86-4011-B42D-00C04FC964FF", "at": "2027-01-02T10:00:00+01:00"}


@pytest.fixture
def agent(project, tmp_path, monkeypatch):
    write_store(2, project.database_url, monkeypatch, "format_2_spellings.sql")
    project.describe()
    project.cli("release", "checkout", "r1", tmp_path / "r1")
    project.root = tmp_path / "r1"
    return project.connect()


def test_its_effects_are_replayed_and_held(agent, project, provider):
    with agent.run("interrupted") as run:
        assert [run.call("pay", SENT_TWICE) for _ in range(2)] == [{"job": "job-1"}, {"job": "job-2"}]
    with agent.run("unknown") as run:
        assert failure(run, "pay", UNKNOWN).outcome == "UNKNOWN"
        assert failure(run, "pay", {"amount": "2.5"}).outcome == "BLOCKED"
    with agent.run("new") as run:
        assert failure(run, "pay", UNKNOWN | {"amount": Decimal("2.50")}).held_by[0].run == "unknown"
        assert run.plan("pay", UNKNOWN).dispatch().outcome == "BLOCKED"
        assert run.call("once", KEYED) == {"job": "job-4"}
        assert run.call("once", {"amount": "3.50"}) == {"job": "job-5"}
        assert "other arguments" in failure(run, "once", KEYED | {"amount": "9.50"}).reason
    with agent.run("keyed", again="continue") as run:
        assert run.plan("once", KEYED).dispatch().receipt == {"job": "job-4"}

    assert provider.requests == []
    assert project.json("ledger", "verify")["ok"]


def test_they_hold_a_caller_in_another_language(agent, project):
    backend = open_backend(AGENT, project.database_url)
    held, replayed = (
        backend.call(begin_call, str(uuid4()), "new", *call) for call in [("pay", UNKNOWN), ("once", KEYED)]
    )
    backend.close()

    assert (held.outcome, replayed.send, replayed.receipt) == ("BLOCKED", False, {"job": "job-4"})


def test_its_approvals_and_rejections_stand(agent, project, provider):
    with agent.run("asked") as run:
        assert "rejected it: too much" in failure(run, "ask", {"amount": "5.50"}).reason
        run.call("ask", {"amount": "4.50"})

    assert [request["args"] for request in provider.requests] == [{"amount": "4.50"}]
    assert project.json("ledger", "verify")["ok"]


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_its_release_has_the_same_digest(agent, project):
    assert project.json("release", "create", "--reason", "again")["digest"] == DIGEST
