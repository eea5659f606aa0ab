"""A release is judged by what its calls do: as a canary, and after it was promoted straight to active."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import httpx
import pytest

import backstay
from backstay.client import open_backend
from backstay.control.health.actions import accept_health
from backstay.control.watch import watch_step
from backstay.core.errors import Refused
from tests.support.editions import stages, start_rollout
from tests.support.project import AGENT, cases
from tests.support.shipping import promote

WIDE_MARGINS = {"failed_margin": 0.5, "unknown_margin": 0.5}


def work(agent, provider, batch, count, *, calls=1, refused=False, tenant=None):
    """Like an agent, it goes on when a tool fails."""
    for number in range(count):
        with agent.run(f"{batch}-{number}", tenant=tenant) as run:
            for call in range(calls):
                provider.script += ["refuse"] * refused
                with suppress(backstay.OutcomeError):
                    run.call("launch", cases(f"{batch}-{number}-{call}"))


def kinds(project):
    return [kind for (kind,) in project.sql("SELECT kind FROM events WHERE subject = '' ORDER BY id")]


def problems(project):
    return [item["problem"] for item in project.json("status")["attention"]]


@pytest.fixture
def agent(project, provider):
    """r1 has had ordinary traffic, and r2 is ready."""
    project.ship("one")
    project.record_eval(project.create("two"))
    connected = project.connect()
    work(connected, provider, "usual", 20)
    return connected


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_a_canary_whose_calls_all_fail_is_revoked_though_no_run_raises(project, provider, agent):
    promote(project, "r2", "--tenant", "acme", "--ramp", "100")
    work(agent, provider, "old", 20)
    work(agent, provider, "new", 12, refused=True, tenant="acme")
    assert "can't be accepted" in project.json("accept", "r2", "--reason", "fine", status=1)["message"]

    steered = project.json("watch", "--once")["canary"]
    assert (steered["action"], "failed calls: 100.0% in 12 runs" in steered["detail"]) == ("revoked", True)


def test_more_writes_stop_a_ramp_until_a_person_accepts_them(project, provider, agent):
    project.set_policy(canary=WIDE_MARGINS)
    promote(project, "r2", "--tenant", "acme", "--ramp", "100")
    assert "nothing to accept" in project.json("accept", "r2", "--reason", "early", status=1)["message"]
    work(agent, provider, "old", 20)
    work(agent, provider, "new", 15, calls=4, tenant="acme")

    steered = project.json("watch", "--once")["canary"]
    assert (steered["action"], steered["verdict"]) == ("watching", "changed")
    assert "writes a turn: 4 on the canary, 1 on the active release" in problems(project)[0]

    # Quiet runs bring the mean down, and it still waits.
    work(agent, provider, "quiet", 45, calls=0, tenant="acme")
    assert project.json("watch", "--once")["canary"]["verdict"] == "changed"
    with (
        closing(open_backend(AGENT, project.database_url)) as backend,
        pytest.raises(Refused, match="more has changed"),
    ):
        backend.call(accept_health, "r2", "only the calls were shown", ("calls",))
    project.cli("accept", "r2", "--reason", "it now splits each job")
    assert project.json("watch", "--once")["canary"]["action"] == "promoted"
    assert problems(project) == []


def test_a_worse_active_release_alerts_once_by_default(project, provider, agent):
    promote(project, "r2")
    work(agent, provider, "new", 12, refused=True)
    assert "r2 is worse on failed calls: 100.0% in 12 runs on r2, 0.0% in 20 runs on r1" in problems(project)[0]
    assert [project.json("watch", "--once")["alert"]["action"] for _ in range(2)] == ["alerted"] * 2
    assert kinds(project)[-2:] == ["promoted", "health_verdict"]
    assert "failed calls" in project.cli("status").stdout
    report = project.cli("report", "r2").stdout
    assert all(text in report for text in ("## Health", "| failed calls | 12 (100.0%) | 0 |", "Judged r2"))

    project.cli("accept", "r2", "--reason", "the provider is down")
    assert (problems(project), project.json("watch", "--once")["alert"]) == ([], None)


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
def test_policy_rolls_a_worse_active_release_back_once(project, provider, agent):
    project.set_policy(health={"then": "rollback"})
    promote(project, "r2")
    work(agent, provider, "new", 12, refused=True)
    with closing(open_backend(AGENT, project.database_url)) as backend, ThreadPoolExecutor(3) as pool:
        list(pool.map(watch_step, [backend] * 3))

    status = project.json("status")
    assert (status["active"], status["halted"], status["active_verdict"]) == ("r1", False, None)
    assert (kinds(project).count("health_verdict"), kinds(project).count("rolled_back")) == (1, 1)


@pytest.mark.parametrize("store_kind", ["sqlite"])
@pytest.mark.parametrize("then", ["rollback", "halt"])
def test_policy_halts_if_it_says_so_or_no_rollback_is_safe_and_a_person_may_resume(project, provider, agent, then):
    project.set_policy(health={"then": then})
    promote(project, "r2")
    project.record_eval("r1", passing=then == "halt")
    work(agent, provider, "new", 12, refused=True)

    assert project.json("watch", "--once")["alert"]["action"] == "halted"
    status = project.json("status")
    assert (status["active"], status["halt_reason"].startswith("r2 was worse on failed calls")) == ("r2", True)
    project.cli("resume")
    project.cli("watch", "--once")
    assert not project.json("status")["halted"]


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_policy_acts_neither_on_a_change_nor_on_calls_that_a_halt_blocked(project, provider, agent):
    project.set_policy(health={"then": "rollback"})
    promote(project, "r2")
    work(agent, provider, "more", 15, calls=5)
    alert = project.json("watch", "--once")["alert"]
    assert (alert["verdict"], alert["action"]) == ("changed", "alerted")

    project.cli("halt", "--reason", "a test")
    work(agent, provider, "halted", 20)
    project.cli("resume")
    assert project.json("watch", "--once")["alert"]["verdict"] == "changed"
    assert project.json("health", "r2")["releases"][0]["total"]["blocked"] == 20


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_a_rollout_is_judged_and_rolled_back_to_the_outgoing_release(project, provider):
    old, new = start_rollout(project)
    project.set_policy(health={"then": "rollback"})
    work(old, provider, "old", 20)
    work(new, provider, "new", 12, refused=True)

    assert project.json("watch", "--once")["alert"]["action"] == "rolled back"
    assert (stages(project), old.ready(), new.ready()) == ({"r1": "active", "r2": "retired"}, True, False)


@pytest.mark.parametrize("store_kind", ["http"])
def test_metrics_have_the_health_of_live_releases(project, provider, agent, server):
    promote(project, "r2")
    work(agent, provider, "new", 12, refused=True)
    headers = {"authorization": f"Bearer {server.token('viewer')}"}
    lines = httpx.get(f"{server.url}/metrics", headers=headers).text.splitlines()
    assert 'backstay_calls_total{agent="eval-ops",outcome="failed",release="r2",tool="launch"} 12.0' in lines
    assert 'backstay_verdict{agent="eval-ops",release="r2",verdict="worse"} 1.0' in lines


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_failures_that_end_before_the_other_turns_do_not_make_a_new_release_worse(project, provider, agent):
    def fail(batch, count):
        for number in range(count):
            with suppress(RuntimeError), agent.run(f"{batch}-{number}"):
                raise RuntimeError

    fail("usual-failure", 2)
    promote(project, "r2")
    fail("quick", 12)
    with ExitStack() as slow:
        for number in range(100):
            slow.enter_context(agent.run(f"slow-{number}"))
        assert problems(project) == []
    fail("more", 200)
    assert "r2 is worse on failed runs" in problems(project)[0]
