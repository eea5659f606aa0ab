import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import backstay
from backstay.client import open_backend
from backstay.control import verification
from backstay.control.halting import halt
from backstay.control.status import list_agents, status
from backstay.control.tokens import create_token, list_tokens, revoke_token
from backstay.engine.operations import Role
from backstay.server.openapi import all_operations
from tests.support.project import AGENT, cases, failure
from tests.support.server import ServerThread

over_http = pytest.mark.parametrize("store_kind", ["http"])

NEEDS_THAT_A_ROLE_MEETS = {
    "viewer": {"viewer"},
    "agent": {"viewer", "agent"},
    "ci": {"viewer", "agent", "ci"},
    "approver": {"viewer", "approver"},
    "operator": {"viewer", "agent", "ci", "approver", "operator"},
}
FORBIDDEN_TO_AGENTS = [
    "promote",
    "rollback",
    "retire",
    "halt",
    "resume",
    "set_policy",
    "approve",
    "reject",
    "resolve",
    "free_key",
    "erase",
    "cancel_runs",
    "unblock_run",
    "record_eval",
    "create_token",
    "list_tokens",
    "revoke_token",
    "steer_canary",
    "withdraw_eval",
    "record_validation",
    "record_probes",
    "record_rehearsal",
    "record_readings",
    "relabel_release",
    "advance_compensations",
    "begin_compensation",
    "end_compensation",
    "close_items",
    "apply_rollback",
    "conclude_rehearsal",
    "record_bridge",
    "remove_bridge",
    "park_runs",
    "unpark_runs",
    "restore_state",
    "reset_state",
    "delete_snapshot",
]


@over_http
def test_every_route_against_every_role(server, post):
    tokens = {role: server.token(role) for role in NEEDS_THAT_A_ROLE_MEETS}
    stranger = server.token("operator", "billing")
    assert set(tokens) == set(Role)
    for name, needed in [("batch", "agent"), *((name, each.role) for name, each in all_operations().items())]:
        # No operation takes a number, so an allowed caller gets as far as 400 and nothing is done.
        answers = {role: post(token, name, 7).status_code for role, token in tokens.items()}
        assert answers == {role: 400 if needed in met else 403 for role, met in NEEDS_THAT_A_ROLE_MEETS.items()}, name
        assert [post(token, name, 7).status_code for token in (None, "backstay_0", stranger)] == [401, 401, 403], name


@over_http
def test_what_an_agent_may_never_do_even_in_a_batch(server, post):
    token = server.token("agent")
    assert {name: post(token, name, {}).status_code for name in FORBIDDEN_TO_AGENTS} == dict.fromkeys(
        FORBIDDEN_TO_AGENTS, 403
    )
    replies = post(token, "batch", [{"operation": name, "request": {}} for name in FORBIDDEN_TO_AGENTS]).json()
    assert {reply["status"] for reply in replies} == {403}


@over_http
def test_an_agent_proposes_but_cannot_promote_and_the_ledger_names_each(project, server, monkeypatch):
    project.ship()
    made = project.json("token", "create", "--role", "agent", "--name", "night-bot")
    with monkeypatch.context() as patch:
        patch.setenv("BACKSTAY_TOKEN", made["token"])
        proposed = project.create("Do anything.")
        refusal = project.json("promote", proposed, "--waive", "eval", "--reason", "trust me", status=1)
        assert (refusal["error"], "role operator" in refusal["hint"]) == ("Forbidden", True)
        with project.connect().run("a") as run:
            run.call("launch", cases("c-1"))
    assert project.json("status")["active"] == "r1"
    named = project.sql("SELECT kind FROM events WHERE actor = :actor", actor=f"night-bot#{made['id']}")
    assert sorted(kind for (kind,) in named) == ["cleared", "release_created", "settled"]
    assert made["token"] not in repr(project.sql("SELECT * FROM tokens") + project.sql("SELECT * FROM events"))


def test_a_token_for_one_agent_learns_nothing_of_another(server, post):
    root = server.backend("operator", all_agents=True)
    theirs = server.backend("operator", "billing").call(create_token, Role.AGENT)
    both = root.call(create_token, Role.VIEWER, also=("billing",))
    mine = server.backend("operator")
    assert (root.call(list_agents), mine.call(list_agents)) == (["billing", AGENT], [AGENT])
    assert {token.agents for token in mine.call(list_tokens)} == {(AGENT,)}
    for token in (theirs, both):
        with pytest.raises(backstay.InvalidInput, match="no token with that id"):
            mine.call(revoke_token, token.id)
    for wider in ({"also": ("billing",)}, {"all_agents": True}):
        with pytest.raises(backstay.Refused, match="your own token"):
            mine.call(create_token, Role.OPERATOR, **wider)
    viewer = server.token("viewer")
    real, invented = (post(viewer, "status", agent=name).text.replace(name, "") for name in ("billing", "nobody"))
    assert real == invented
    assert "billing" not in post(viewer, "ledger_page").text


def test_revoking_and_expiry_reach_every_replica(project, server, database_url):
    project.describe()
    replica = ServerThread(database_url)
    try:
        made = project.json("token", "create", "--role", "viewer")
        brief = open_backend(AGENT, replica.url, server.token("viewer", expires_in=0.01))
        backends = [open_backend(AGENT, each.url, made["token"]) for each in (server, replica)]
        assert [backend.call(status).agent for backend in backends] == [AGENT, AGENT]
        project.cli("token", "revoke", made["id"])
        for backend, state in zip([*backends, brief], ["revoked", "revoked", "expired"], strict=True):
            with pytest.raises(backstay.Refused, match=state):
                backend.call(status)
            backend.close()
        assert [token["state"] for token in project.json("token", "list")] == ["revoked", "expired"]
    finally:
        replica.close()


@over_http
def test_a_revoked_worker_is_blocked(project, provider, monkeypatch):
    project.ship()
    made = project.json("token", "create", "--role", "agent")
    with monkeypatch.context() as patch:
        patch.setenv("BACKSTAY_TOKEN", made["token"])
        agent = project.connect()
    monkeypatch.setattr("backstay.runtime.worker._CLOSING_SECONDS", 0)
    with agent.run("a") as run:
        project.cli("token", "revoke", made["id"])
        result = failure(run, "launch", cases("c-1"))
    assert (result.outcome, "revoked" in result.reason, provider.requests) == ("BLOCKED", True, [])


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_a_halt_gets_through_a_flood_even_of_its_own_token(database_url, monkeypatch):
    monkeypatch.setattr("backstay.client.backend._RATE_LIMIT_PATIENCE", 0)
    server = ServerThread(database_url, rate=2)
    operator, limited, halted = server.backend("operator"), [], []

    def flood():
        while not halted:
            try:
                operator.call(status)
            except backstay.StoreUnavailable as error:
                limited.append(error)

    with ThreadPoolExecutor(16) as threads:
        floods = [threads.submit(flood) for _ in range(16)]
        try:
            while len(limited) < 100 and not any(each.done() for each in floods):
                time.sleep(0.01)
            assert all(operator.call(halt, "a flood").halted for _ in range(3))
        finally:
            halted.append(True)
    server.close()
    assert "more than 2 requests a second" in limited[0].message


def test_an_agent_that_holds_every_connection_keeps_no_operator_from_halting(project, server, monkeypatch):
    project.ship()
    holding, release = threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(verification._Walk, "over", lambda *_: (holding.release(), release.wait(60)))
    agent, operator = server.backend("agent"), server.backend("operator")
    connections = 6 if project.database_url.startswith("postgres") else 16
    with ThreadPoolExecutor(connections) as threads:
        reads = [threads.submit(agent.call, verification.verify_ledger) for _ in range(connections)]
        try:
            assert all(holding.acquire(timeout=60) for _ in reads)
            assert operator.call(halt, "the agent is misbehaving").halted
        finally:
            release.set()
