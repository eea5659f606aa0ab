"""Health by release: what is counted, and that it is counted once."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

import backstay
from backstay.client import open_backend
from backstay.control.health import counting
from backstay.control.health.report import health
from tests.support.project import AGENT, cases, failure, schema, wait_until


def by_release(project, *args):
    return {each["release"]: each for each in project.json("health", *args)["releases"]}


def calls(tool):
    return [tool[name] for name in ("succeeded", "failed", "blocked", "unknown", "writes")]


def test_each_call_is_counted_once_by_how_it_first_ended(project, provider):
    project.ship()
    agent = project.connect()
    provider.script += ["ok", "refuse", "lose"]
    with agent.run("night") as run:
        run.call("launch", cases("c-1"))
        assert calls(by_release(project)["r1"]["total"]) == [1, 0, 0, 0, 1]
        assert failure(run, "launch", cases("c-2")).outcome == "FAILED"
        assert failure(run, "launch", {"wrong": 1}).outcome == "BLOCKED"
        assert failure(run, "launch", cases("c-3")).outcome == "UNKNOWN"
    with suppress(RuntimeError), agent.run("broken"):
        raise RuntimeError
    agent.submit("not-begun")
    before = by_release(project)["r1"]
    assert calls(before["tools"]["launch"]) == [1, 1, 1, 1, 2]
    assert (before["runs"], before["turns"], before["failed_runs"]) == (2, 2, 1)
    assert before["writes_per_run"] == {"launch": 1.0}
    assert 0 < before["median_turn_seconds"] <= before["p95_turn_seconds"]

    project.cli("reconcile")
    project.cli("compensate", "--release", "r1", "--yes")
    assert by_release(project)["r1"] == before
    [series] = project.json("health")["timeline"]["series"]
    assert (series["tool"], sum(series["writes"]), sum(series["blocked"])) == ("launch", 2, 1)
    printed = project.cli("health").stdout
    assert all(text in printed for text in ("R1 ACTIVE", "1 (25.0%)", "█", "  r1 launch"))


def test_a_chat_that_moves_counts_each_turn_under_its_own_release(project):
    project.ship("one")
    agent = project.connect()
    with suppress(RuntimeError), agent.run("chat", message=1) as run:
        run.call("launch", cases("c-1"))
        raise RuntimeError
    project.ship("two")
    for message in (2, 3):
        with agent.run("chat", message=message) as run:
            run.call("launch", cases(f"c-{message}"))

    found = by_release(project)
    counts = {
        name: [each["runs"], each["turns"], each["failed_runs"], each["total"]["writes"]]
        for name, each in found.items()
    }
    assert counts == {"r2": [1, 2, 0, 2], "r1": [1, 1, 1, 1]}
    assert list(by_release(project, "r1")) == ["r1"]


def test_budgeted_amounts_are_summed(project, provider):
    project.write("pay.py", "def pay(case_ids, cents): return cents")
    project.ship(launch={"python": "pay:pay", "schema": schema({"case_ids": {}, "cents": {"type": "number"}})})
    project.set_policy(budgets=[{"tool": "launch", "sum": "cents", "max": 100, "per": "agent"}])
    with project.connect().run("night") as run:
        run.call("launch", cases("c-1") | {"cents": 40})
        run.call("launch", cases("c-2") | {"cents": 50.5})
        failure(run, "launch", cases("c-3") | {"cents": 30})
    assert by_release(project)["r1"]["amounts"] == {"launch.cents": 90.5}


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
def test_counters_that_race_with_each_other_and_with_turns_miss_nothing(project, monkeypatch):
    monkeypatch.setattr(counting, "_EVENTS_PER_PAGE", 7)
    monkeypatch.setattr(counting, "_RUNS_PER_PAGE", 3)
    project.ship()
    agent = project.connect()

    def chat(number):
        for message in range(4):
            with agent.run(f"chat-{number}", message=message) as run:
                run.call("launch", cases(f"c-{number}-{message}"))
            backend.call(health)

    with closing(open_backend(AGENT, project.database_url)) as backend, ThreadPoolExecutor(4) as pool:
        list(pool.map(chat, range(8)))
    found = by_release(project)["r1"]
    assert (found["runs"], found["turns"], found["total"]["writes"], found["writes_per_run"]) == (
        8,
        32,
        32,
        {"launch": 4},
    )


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
def test_old_counts_merge_into_wider_slices_and_a_period_leaves_them_out(project):
    project.ship()
    agent = project.connect()
    for number in range(3):
        with agent.run(f"old-{number}") as run:
            run.call("launch", cases(f"c-{number}"))
        project.cli("health")
        project.sql("UPDATE health_totals SET at = at - :shift", shift=10 * 86400)
    with agent.run("new") as run:
        run.call("launch", cases("c-new"))

    assert [by_release(project, *period)["r1"]["total"]["writes"] for period in ([], ["--last", "1h"])] == [4, 1]
    assert [at % 86400 for (at,) in project.sql("SELECT DISTINCT at FROM health_totals ORDER BY at")][:3] == [0] * 3
    timeline = project.json("health", "--last", "40d")["timeline"]
    assert (timeline["width"], [count for count in timeline["series"][0]["writes"] if count]) == (86400, [1] * 4)
    for period in ("soon", "0s", "-1h", "", "9999w"):
        project.cli("health", "--last", period, status=2)


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_a_worker_keeps_the_totals_up_with_nothing_else_running(project):
    project.ship()
    with project.connect(lease=0.6).run("night") as run:
        run.call("launch", cases("c-1"))
    wait_until(lambda: project.sql("SELECT 1 FROM run_health"))


def test_tokens_cost_and_a_later_score_are_recorded(project):
    project.ship()
    agent = project.connect()
    with agent.run("chat", message=1) as run:
        run.report_usage(1000, 100)
        run.report_usage(1000, 0, cached_tokens=1000)
        run.score(0.1)
    assert by_release(project)["r1"]["cost"] == pytest.approx(0.003 + 0.0015 + 0.0003)
    with agent.run("chat", message=2) as run:
        run.report_usage(5, 5, model="a-model-with-no-price")
        run.report_usage(0, 0, cost=1)
        for tokens in (-1, 1.5, "9", None, 10**20):
            with pytest.raises(backstay.InvalidInput, match="input_tokens"):
                run.report_usage(tokens, 0)
    with agent.run("other"):
        pass
    agent.score("chat", 1)
    project.cli("runs", "score", "other", "0.5")

    found = by_release(project)["r1"]
    assert (found["input_tokens"], found["output_tokens"], found["cost"]) == (2005, 105, pytest.approx(1.0048))
    assert (found["scored_runs"], found["mean_score"]) == (2, 0.75)
    for words in (("other", "5"), ("other", "nan"), ("nobody", "1")):
        project.cli("runs", "score", *words, status=2)
