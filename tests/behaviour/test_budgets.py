"""No release spends past a budget, however many workers it has."""

import asyncio
import json
import os
import random
import time
import uuid
from contextlib import closing
from decimal import Decimal
from unittest.mock import patch

import pytest

import backstay
from backstay.client import open_backend
from backstay.control import budgets
from backstay.runtime.dispatch import Dispatcher
from backstay.runtime.remote_calls import begin_call, end_call
from tests.support.project import AGENT, cases, failure, schema, wait_until
from tests.support.shipping import promote
from tests.support.versions import BOTH_STORES, ONE_STORE, active

INTEGER = {"type": "integer"}
ANY_AMOUNT = {"cents": {"type": ["number", "string", "null"]}, "n": INTEGER}


def ship(project, prompt="Refund.", arguments=ANY_AMOUNT, **launch):
    return project.ship(prompt, launch={"schema": schema(arguments, [])} | launch)


def calls(most, per="agent", **more):
    return {"tool": "launch", "calls": most, "per": per} | more


def total(most, per="agent", **more):
    return {"tool": "launch", "sum": "cents", "max": most, "per": per} | more


def spend(agent, cents=1, run=None, **options):
    """One call in a turn of its own."""
    with agent.run(run or str(uuid.uuid4()), again="continue", **options) as held:
        try:
            held.call("launch", {"cents": cents, "n": random.randrange(10**9)})
        except backstay.OutcomeError as error:
            return error.result
    return None


def codes(results):
    return [result and (result.code or result.outcome) for result in results]


def spent(project, position=0):
    return {each["owner"]: Decimal(each["spent"]) for each in project.json("status")["budgets"][position]["fullest"]}


def announced(project):
    lines = map(json.loads, project.cli("ledger", "export").stdout.splitlines())
    return [line["facts"] for line in lines if line["kind"] == "budget_exhausted"]


def test_a_flood_of_equal_writes_stops_by_default_and_distinct_ones_go_on(project, provider):
    project.ship()
    agent = project.connect()
    with agent.run("flood") as run:
        for _ in range(10):
            run.call("launch", cases("a"))
        refused = failure(run, "launch", cases("a"))
        for number in range(12):
            run.call("launch", cases(str(number)))
    with agent.run("flood", again="continue") as run:
        run.call("launch", cases("a"))

    assert (refused.outcome, refused.code) == ("BLOCKED", "repeats")
    assert len(provider.jobs) == 23
    project.set_policy(repeats=None)
    with agent.run("meant") as run:
        for _ in range(11):
            run.call("launch", cases("a"))


def test_a_blocked_call_says_what_was_spent_and_when_it_frees(project, provider):
    ship(project)
    project.set_policy(budgets=[total(1000, "tenant", window="1d"), calls(100)])
    agent = project.connect()

    results = [spend(agent, cents, tenant="acme") for cents in (600, 300, 200, 100, 1)]
    assert codes(results) == [None, None, "budget", None, "budget"]
    assert spend(agent, 1000, tenant="other") is None
    assert "1,000 cents of launch per tenant in 1 d: tenant acme has spent 900, and this call needs 200" in (
        results[2].reason
    )
    assert "in about 24 h" in results[2].reason
    assert "only a higher limit" in spend(agent, 1001, tenant="third").reason
    assert sum(job["args"]["cents"] for job in provider.jobs) == 2000
    assert spent(project) == {"tenant acme": 1000, "tenant other": 1000, "tenant third": 0}
    assert spent(project, 1) == {"the agent": 4}
    shown = project.cli("status").output
    assert "100%" in shown
    assert "had no room for 3 calls of tenant acme, tenant third" in shown
    assert [(each["owner"], each["spent"]) for each in announced(project)] == [
        ("tenant acme", "900"),
        ("tenant third", "0"),
    ]
    project.cli("ledger", "verify")


@BOTH_STORES
@pytest.mark.parametrize(("per", "sent"), [("turn", 5), ("run", 4), ("tenant", 3), ("release", 2), ("agent", 1)])
def test_each_scope_has_its_own_counter(project, provider, per, sent):
    ship(project)
    project.set_policy(budgets=[calls(1, per)])
    agent = project.connect()
    for run, tenant in [("a", "x"), ("a", "x"), ("b", "x"), ("c", "y")]:
        spend(agent, run=run, tenant=tenant)
    ship(project, "Refund more.")
    spend(project.connect(), run="d", tenant="z")
    assert len(provider.jobs) == sent


def test_unknown_stays_spent_a_failure_is_given_back_and_a_replay_is_free(project, provider):
    ship(project, reconcile=None)
    project.set_policy(budgets=[total(100, window=3600)])
    agent = project.connect()
    provider.script.extend(["refuse", "lose"])
    assert codes([spend(agent, 100)]) == ["FAILED"]
    unknown = spend(agent, 70)
    assert codes([spend(agent, -500), spend(agent, 31)]) == [None, "budget"]

    project.cli("resolve", unknown.intent_id, "--as", "FAILED", "--reason", "the provider says so")
    for again in (None, "replay"):
        with agent.run("full", again=again) as run:
            run.call("launch", {"cents": 100})
    assert spent(project) == {"the agent": 100}


@BOTH_STORES
def test_spending_frees_as_it_leaves_the_window_and_is_not_given_back_twice(project, provider):
    ship(project, reconcile=None)
    project.set_policy(budgets=[calls(1, window=2)])
    agent = project.connect()
    provider.script.append("lose")
    began, unknown = time.time(), spend(agent)
    wait_until(lambda: spend(agent) is None)
    assert time.time() - began >= 2

    project.set_policy(budgets=[calls(1, window=2)], drain_timeout=5)
    project.sql("UPDATE budget_counters SET frees_at = frees_at + 600000 WHERE frees_at > 0")
    project.cli("resolve", unknown.intent_id, "--as", "FAILED", "--reason", "the provider says so")
    assert codes([spend(agent)]) == ["budget"]


@BOTH_STORES
def test_sums_are_exact_and_what_is_no_number_is_refused(project, provider):
    ship(project)
    project.set_policy(budgets=[total(0.6)])
    agent = project.connect()
    refused = [spend(agent, amount) for amount in (None, "lots", "NaN", "1e400", 10**30, "0.6000000000000000000001")]
    assert codes(refused) == ["budget"] * 6
    assert "must give cents as a number" in refused[0].reason
    assert codes(spend(agent, amount) for amount in (0.1, 0.2, "0.29", "1e-2", "1e-30")) == [None] * 4 + ["budget"]
    assert spent(project) == {"the agent": Decimal("0.6")}


@ONE_STORE
def test_a_sum_takes_defaults_and_each_item_of_a_list(project, provider):
    line = {"type": "object", "properties": {"cents": INTEGER | {"default": 40}}}
    ship(project, arguments={"lines": {"type": "array", "items": line}})
    project.set_policy(budgets=[total(100, sum="lines[].cents")])
    with project.connect().run("order") as run:
        run.call("launch", {"lines": [{"cents": 50}, {"cents": -50}, {}]})
        run.call("launch", {"lines": []})
        assert failure(run, "launch", {"lines": [{"cents": 11}]}).code == "budget"
    assert spent(project) == {"the agent": 90}


@pytest.mark.parametrize("page", [2000, 3])
@BOTH_STORES
def test_a_budget_that_is_set_or_changed_counts_what_was_spent_before(project, provider, monkeypatch, page):
    monkeypatch.setattr(budgets, "EVENTS_A_PAGE", page)
    ship(project, reconcile=None)
    agent = project.connect()
    provider.script.extend(["ok", "refuse", "lose"])
    unknown = [spend(agent, cents, run=f"run-{cents}") for cents in (500, 1, 200, 30)][2]
    project.sql("UPDATE intents SET first_sent_at = first_sent_at - 7200 WHERE run = 'run-30'")

    project.set_policy(budgets=[total(750, window="1h")])
    assert codes([spend(agent, 51), spend(agent, 50)]) == ["budget", None]
    project.cli("ledger", "erase", "--run", "run-500", "--reason", "asked to")
    project.set_policy(budgets=[total(10000, window="1d")])
    assert spent(project) == {"the agent": 780}
    project.cli("resolve", unknown.intent_id, "--as", "NOT_SENT", "--reason", "the provider says so")
    assert spent(project) == {"the agent": 580}

    project.set_policy(mode="enforce")
    assert not project.sql("SELECT 1 FROM budget_counters")
    spend(agent, 20)
    project.cli("policy", "set", "p1")
    assert spent(project) == {"the agent": 570}


@BOTH_STORES
def test_calls_made_while_a_budget_is_being_set_are_counted(project, provider, monkeypatch):
    ship(project)
    agent, count_history = project.connect(), budgets._count_history
    spend(agent, 5)

    def with_a_call_in_between(*args):
        found = count_history(*args)
        spend(agent, 7)
        return found

    monkeypatch.setattr(budgets, "EVENTS_A_PAGE", 2)
    monkeypatch.setattr(budgets, "_count_history", with_a_call_in_between)
    project.set_policy(budgets=[total(100)])
    assert spent(project) == {"the agent": 12}


def test_past_one_limit_a_person_approves_and_past_the_next_nobody_can(project, provider):
    ship(project)
    project.set_policy(budgets=[total(100, then="approval"), total(200)])
    agent = project.connect()
    with agent.run("plans") as run:
        first, second = run.plan("launch", {"cents": 90}), run.plan("launch", {"cents": 80})
        first.dispatch()
        waiting = second.dispatch()
        assert waiting.outcome == "AWAITING_APPROVAL"
        assert "the agent has spent 90" in waiting.reason
        project.cli("approve", waiting.intent_id)
        assert second.dispatch().outcome == "SUCCEEDED"

        asked = failure(run, "launch", {"cents": 30})
        assert (asked.outcome, failure(run, "launch", {"cents": 31}).code) == ("AWAITING_APPROVAL", "budget")
        project.cli("approve", asked.intent_id)
        run.call("launch", {"cents": 30})
    assert [job["args"]["cents"] for job in provider.jobs] == [90, 80, 30]
    assert spent(project) == {"the agent": 200}
    project.cli("ledger", "verify")


def test_a_plan_takes_nothing_until_it_is_dispatched(project, provider):
    ship(project)
    project.set_policy(budgets=[calls(1)])
    with project.connect().run("plans") as run:
        plans = [run.plan("launch", {"cents": cents}) for cents in (1, 2)]
        plans[1].dispatch()
        assert plans[0].dispatch().code == "budget"
    assert len(provider.jobs) == 1
    assert project.run_status("plans") == "FINISHED"


def test_a_budget_halts_once_and_goes_on_blocking_after_a_resume(project, provider):
    ship(project)
    project.set_policy(budgets=[calls(1, "tenant", then="halt")])
    agent = project.connect()
    assert codes(spend(agent, tenant=tenant) for tenant in "aab") == [None, "budget", "halted"]
    assert "tenant a exhausted the budget" in project.json("status")["halt_reason"]
    project.cli("resume")
    assert codes(spend(agent, tenant=tenant) for tenant in "ab") == ["budget", None]
    project.cli("ledger", "verify")


def test_a_budget_rolls_back_one_step_and_then_halts(project, provider):
    for prompt in ("First.", "Second.", "Flood."):
        ship(project, prompt)
    project.set_policy(budgets=[calls(2, "release", then="rollback"), calls(100)])
    agent = project.connect()
    assert codes(spend(agent) for _ in range(5)) == [None, None, "budget", None, None]
    status = project.json("status")
    assert (status["active"], status["halted"]) == ("r2", False)
    assert spent(project, 1) == {"the agent": 4}

    assert codes(spend(agent) for _ in range(2)) == ["budget", "halted"]
    status = project.json("status")
    assert status["active"] == "r2"
    assert "a second step is for a person" in status["halt_reason"]
    project.cli("ledger", "verify")


@ONE_STORE
def test_a_canary_that_exhausts_its_budget_is_revoked(project, provider):
    ship(project)
    canary = project.create("Flood.", launch={"schema": schema(ANY_AMOUNT, [])})
    project.record_eval(canary)
    promote(project, canary, "--tenant", "acme")
    project.set_policy(budgets=[calls(1, "release", then="rollback")])
    agent = project.connect()
    assert codes(spend(agent, tenant="acme") for _ in range(3)) == [None, "budget", None]
    assert project.json("status")["stages"] == {"r1": "active", "r2": "retired"}


@ONE_STORE
def test_with_no_safe_rollback_the_agent_stays_halted(project, provider):
    ship(project)
    project.record_eval("r1", passing=False)
    ship(project, "Flood.")
    project.set_policy(budgets=[calls(0, "release", then="rollback")])
    spend(project.connect())
    status = project.json("status")
    assert status["active"] == "r2"
    assert "r2 can't be rolled back safely" in status["halt_reason"]


@ONE_STORE
@pytest.mark.parametrize("operator_halts", [False, True])
def test_a_watcher_makes_the_rollback_of_a_worker_that_died_and_lifts_only_its_halt(project, provider, operator_halts):
    ship(project)
    ship(project, "Flood.")
    project.set_policy(budgets=[calls(0, "release", then="rollback")])
    with patch.object(Dispatcher, "_roll_back_for_budgets"):
        spend(project.connect())
    assert project.json("status")["halted"]
    if operator_halts:
        project.cli("halt", "--reason", "looking into it")
    project.cli("watch", "--once")
    assert (active(project), project.json("status")["halted"]) == ("r1", operator_halts)


@BOTH_STORES
def test_observe_mode_counts_and_announces_but_neither_blocks_nor_halts(project, provider):
    ship(project)
    project.set_policy(mode="observe", budgets=[total(1, then="halt")])
    agent = project.connect()
    assert codes(spend(agent, 10**20) for _ in range(12)) == [None] * 12
    assert [each["then"] for each in announced(project)] == ["observe"]
    assert "over the budget" in project.cli("why", project.effects()[0]["id"]).output
    project.set_policy(budgets=[total(1, then="halt")])
    assert codes([spend(agent)]) == ["budget"]


def begin_and_end(cents):
    with closing(open_backend(AGENT, os.environ["BACKSTAY_URL"], os.environ.get("BACKSTAY_TOKEN"))) as backend:
        begun = backend.call(begin_call, call_id := str(uuid.uuid4()), "chat", "launch", {"cents": cents})
        if begun.code is None:
            backend.call(end_call, call_id, "SUCCEEDED", begun.intent_id, {})
        return begun


def test_callers_in_other_languages_are_held_to_budgets_and_repeats(project, provider):
    ship(project)
    ship(project, "Flood.")
    project.set_policy(repeats=2, budgets=[total(10, "release", then="rollback")])
    assert [begin_and_end(3).code for _ in range(3)] == [None, None, "repeats"]
    project.sql("UPDATE intents SET created_at = created_at - 99, returned_at = returned_at - 99")
    assert begin_and_end(3).code is None
    assert "has spent 9, and this call needs 2" in begin_and_end(2).message
    assert active(project) == "r1"


def test_a_budget_per_turn_holds_a_caller_in_another_language_until_it_pauses(project):
    ship(project)
    project.set_policy(budgets=[calls(2, "turn")])
    for _ in range(2):
        assert [begin_and_end(cents).code for cents in range(4)] == [None, None, "budget", "budget"]
        project.sql("UPDATE runs SET updated_at = updated_at - 99")


@BOTH_STORES
def test_calls_that_share_a_commit_share_the_budget(project, provider):
    ship(project, python="cluster:launch_async")
    project.set_policy(budgets=[calls(7), total(1000, "run", window=60)])
    agent = project.connect()

    async def flood():
        async with agent.run("many") as run:
            await asyncio.gather(*(run.acall("launch", {"cents": n}) for n in range(30)), return_exceptions=True)

    asyncio.run(flood())
    assert len(provider.jobs) == 7


RACER = """
    import os, random
    print("ready")
    sys.stdin.readline()
    refused = 0
    while refused < 3:
        with agent.run(os.urandom(8).hex(), tenant=random.choice("ab")) as run:
            try:
                run.call("launch", {"cents": random.randint(1, 9), "n": random.randrange(10**9)})
            except backstay.OutcomeError as error:
                refused += error.result.code == "budget"
"""


@BOTH_STORES
def test_eight_processes_that_race_for_a_budget_and_are_killed_never_pass_it(project, provider):
    ship(project)
    project.set_policy(budgets=[total(1200, window="1h"), calls(1000, "tenant"), calls(1, "run")])
    provider.script.extend(["ok", "ok", "ok", "refuse"] * 30)
    deaths = ["before_request", "after_request"]
    racers = [project.spawn(RACER, DIE_AT=at) for at in [*[""] * 8, *deaths]]
    for racer in racers:
        assert racer.stdout.readline() == "ready\n"
    for racer in racers:
        racer.stdin.write("go\n")
        racer.stdin.flush()
    for number, racer in enumerate(racers[:4], 1):
        wait_until(lambda number=number: len(provider.jobs) >= 30 * number, 120)
        racer.kill()
    assert [racer.wait(120) for racer in racers[4:8]] == [0] * 4
    for racer in racers:
        racer.wait(120)

    received = sum(job["args"]["cents"] for job in provider.jobs)
    standing = [each for each in project.effects() if each["outcome"] in ("SUCCEEDED", "SENDING", "UNKNOWN")]
    assert 1100 < received <= sum(each["args"]["cents"] for each in standing) == spent(project)["the agent"] <= 1200


@ONE_STORE
def test_a_probe_is_not_held_to_a_budget(project):
    project.write("jobs.py", "def launch(case_ids):\n    return {'job': 'started'}\n")
    project.create(launch={"python": "jobs:launch", "reconcile": None, "compensate": None})
    project.set_policy(budgets=[calls(0, then="halt")])
    project.write("probes.yaml", {"probes": {"launch": {"tool": "launch", "args": cases("c-1")}}})
    project.cli("probe", "r1", "--record")
    assert "decision: allowed" in (project.root / "probes.yaml").read_text()


@ONE_STORE
def test_a_bad_budget_is_refused_with_its_line(project):
    ship(project, arguments={"cents": INTEGER, "urgent": {"type": "boolean"}, "parts": {"type": "array"}})
    for budget, said in [
        ("tool: lanuch, calls: 3, per: run", "Did you mean launch?"),
        ("tool: 'send_*', calls: 3, per: run", "no release has a tool send_*"),
        ("tool: [], calls: 3, per: run", "expected a tool's name"),
        ("tool: launch, calls: 3", "per"),
        ("tool: launch, calls: 3, per: day", "tenant"),
        ("tool: launch, calls: -1, per: run", "must be from 0"),
        ("tool: launch, per: run", "needs either calls or sum"),
        ("tool: launch, calls: 3, sum: cents, max: 5, per: run", "needs either calls or sum"),
        ("tool: launch, calls: 3, max: 5, per: run", "goes with sum"),
        ("tool: launch, sum: cents, per: run", "needs max"),
        ("tool: launch, sum: cents, max: '5,000', per: run", "must be a number above 0"),
        ("tool: launch, sum: cent, max: 5, per: run", "Did you mean cents?"),
        ("tool: launch, sum: [cents, amount], max: 5, per: run", "no release has an argument amount"),
        ("tool: launch, sum: urgent, max: 5, per: run", "is no number"),
        ("tool: launch, sum: parts, max: 5, per: run", "Did you mean parts[]?"),
        ("tool: launch, calls: 3, per: run, window: 1 month", "Write seconds"),
        ("tool: launch, calls: 3, per: run, window: 0", "must be above 0"),
        ("tool: launch, calls: 3, per: run, windw: 60", "Did you mean window?"),
        ("tool: launch, calls: 3, per: run, then: stop", "halt"),
    ]:
        file = project.write(
            "../policy.yaml", f"budgets:\n  - {{tool: launch, calls: 9, per: run}}\n  - {{{budget}}}\n"
        )
        message = project.cli("policy", "set", file, status=2).output
        assert "line 3: budgets[1]" in message, message
        assert said in message, message
    for text in ("repeats: 0", "repeats:", "retention: {runs: soon}"):
        assert "line 1" in project.cli("policy", "set", project.write("../policy.yaml", text), status=2).output
    assert project.json("status")["policy"] == "p0"


@ONE_STORE
def test_a_release_that_renames_what_a_budget_counts_is_refused_until_the_budget_names_both(project, provider):
    ship(project, arguments={"cents": INTEGER, "n": INTEGER})
    project.set_policy(budgets=[total(100)])
    spend(project.connect(), 60)

    renamed = project.create("Renamed.", launch={"schema": schema({"amount": INTEGER}, ["amount"])})
    project.record_eval(renamed)
    with pytest.raises(AssertionError, match=r"name both: sum: \[cents, amount\]"):
        promote(project, renamed)
    project.set_policy(budgets=[total(100, sum=["cents", "amount"])])
    promote(project, renamed)
    with project.connect().run("after") as run:
        assert failure(run, "launch", {"amount": 41}).code == "budget"

    manifest = json.loads((project.root / "backstay.yaml").read_text())
    project.write("backstay.yaml", manifest | {"tools": {"launch_job": manifest["tools"]["launch"]}})
    third = project.json("release", "create", "--reason", "a test")["id"]
    project.record_eval(third)
    with pytest.raises(AssertionError, match=r"tool: \[launch, launch_job\]"):
        promote(project, third)


def test_a_dry_run_says_what_would_have_been_stopped_and_a_suggestion_stops_nothing(project, provider):
    ship(project)
    agent = project.connect()
    for cents in (5, 40, 40, 40, 900):
        spend(agent, cents, run=f"run-{cents}", tenant="acme")
    project.sql("UPDATE intents SET first_sent_at = first_sent_at - 8 * 86400 WHERE run = 'run-5'")
    policy = {"budgets": [total(125)], "arguments": {"launch": {"properties": {"cents": {"type": "number"}}}}}
    policy["arguments"]["launch"]["properties"]["cents"]["maximum"] = 500
    file = project.write("../policy.yaml", policy)

    trial = project.json("policy", "set", file, "--dry-run")
    assert trial["calls"] == 4
    assert [(each["rule"], each["calls"]) for each in trial["objections"]] == [("the arguments of launch", 1)]
    file = project.write("../policy.yaml", policy | {"budgets": [total(124)]})
    assert "would have stopped 2." in project.cli("policy", "set", file, "--dry-run").output
    assert project.json("status")["policy"] == "p0"

    draft = project.cli("policy", "suggest").stdout
    assert "{tool: launch, per: tenant, sum: cents, max: 3000, window: 1d}  # at most 1,020" in draft
    file = project.write("../policy.yaml", draft)
    assert project.json("policy", "set", file, "--dry-run")["objections"] == []
    project.cli("policy", "set", file)


def test_a_dry_run_a_suggestion_and_a_new_budget_end_a_turn_of_begin_call_where_the_fence_does(project):
    ship(project)
    assert [begin_and_end(cents).code for cents in (1, 1, 1, 1)] == [None] * 4
    times = ", ".join(f"{name} = {name} - 99" for name in ("created_at", "first_sent_at", "returned_at"))
    project.sql(f"UPDATE intents SET {times}")
    project.sql("UPDATE runs SET updated_at = updated_at - 99")
    assert [begin_and_end(cents).code for cents in (1, 2)] == [None] * 2

    def stopped(**policy):
        trial = project.json("policy", "set", project.write("../policy.yaml", policy), "--dry-run")
        return sum(each["calls"] for each in trial["objections"])

    assert (stopped(repeats=2), stopped(budgets=[calls(3, "turn")])) == (2, 1)
    assert "per: turn, calls: 8}  # at most 4" in project.cli("policy", "suggest").stdout
    project.set_policy(budgets=[calls(3, "turn")])
    assert [begin_and_end(cents).code for cents in (3, 4)] == [None, "budget"]


@ONE_STORE
def test_a_suggested_budget_per_tenant_has_room_for_the_runs_with_no_tenant(project):
    ship(project)
    agent = project.connect()
    spend(agent, 5, tenant="acme")
    spend(agent, 900)

    draft = project.write("../policy.yaml", project.cli("policy", "suggest").stdout)

    assert project.json("policy", "set", draft, "--dry-run")["objections"] == []
