import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backstay.core.errors import InvalidInput
from backstay.core.health import add, contribution
from backstay.core.verdicts import ComparisonSettings, Margins, judge
from tests.replay import recordings

simulation = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/canary.py")))
Behaviour = simulation.Behaviour


def ended(runs=0, failed=0, unknown=0):
    return {"runs": runs, "ended": runs, "failed": failed, "unknown": unknown}


def scored(runs, score, failed=0):
    return ended(runs, failed) | {"scored": runs, "score": runs * score, "score^2": runs * score * score}


def alike(runs, **counts):
    return add({}, contribution({"turns": 1} | counts), runs)


@pytest.mark.parametrize(
    ("canary", "active", "verdict", "reason"),
    [
        (ended(), ended(), "inconclusive", "none yet"),
        (ended(500), ended(), "inconclusive", "none yet on the active"),
        (ended(1, 1), ended(100_000, 10), "inconclusive", "too early"),
        (ended(20), ended(20), "inconclusive", "too early"),
        (
            ended(400, 40),
            ended(400, 8),
            "worse",
            "failed runs: 10.0% of 400 on the canary, 2.0% of 400",
        ),
        (ended(400, 8), ended(400, 40), "better", "better on failed runs"),
        (ended(400, 8), ended(400, 8), "no worse", "within the margin"),
        (ended(400, 8, 40), ended(400, 80), "worse", "unknown effects"),
        (scored(400, 0.7), scored(400, 0.8), "worse", "mean score: 0.700"),
        (scored(400, 0.8), scored(400, 0.7), "better", "mean score: 0.800"),
        (ended(400), scored(400, 0.8, failed=80), "inconclusive", "mean score: none yet"),
        (alike(20, calls=3, failed_calls=3), alike(20, calls=3), "worse", "failed calls: 100.0% in 20 runs"),
        (alike(20, calls=3, blocked_calls=3), alike(20, calls=3), "worse", "blocked calls"),
        (alike(30, calls=4, writes=4), alike(30, calls=4, writes=1), "changed", "writes a turn: 4 on the canary, 1"),
        (alike(30, calls=4), alike(30, calls=4, writes=1), "changed", "writes a turn: 0 on"),
        (alike(9000, calls=4, writes=1.4), alike(9000, calls=4, writes=1), "no worse", "within"),
        (alike(50, priced=1, cost=0.3), alike(50, priced=1, cost=0.1), "changed", "dollars a turn"),
        (alike(400, priced=1, cost=0.3), alike(400), "no worse", "within"),
        (alike(400, timed=1, seconds=9), alike(400, timed=1, seconds=3), "changed", "seconds a turn"),
        (alike(400, timed=1, seconds=3), alike(400, timed=1, seconds=9), "no worse", "within"),
        (alike(400, timed=1, seconds=0.09), alike(400, timed=1, seconds=0.03), "no worse", "within"),
        # One slow start, and one run that holds all the errors, show little.
        (alike(1, timed=1, seconds=30), alike(1000, timed=1, seconds=1), "inconclusive", "too early"),
        (
            add(alike(9, calls=1), alike(1, calls=99, failed_calls=99)),
            alike(99, calls=9),
            "inconclusive",
            "early",
        ),
    ],
)
def test_verdicts(canary, active, verdict, reason):
    judgement = judge(canary, active)
    assert judgement.verdict == verdict
    assert reason in judgement.reason


def test_a_margin_of_one_waits_for_nothing_but_still_catches_worse():
    assert judge(ended(400), scored(400, 0.8), ComparisonSettings(Margins(score=1))).verdict == "no worse"
    assert judge(scored(400, 0.2), scored(400, 0.8), ComparisonSettings(Margins(score=1))).verdict == "worse"


def test_an_impossible_margin_is_refused():
    with pytest.raises(InvalidInput):
        Margins(failed=0)


SIDES = st.builds(
    lambda runs, failed, score: scored(runs, score, int(runs * failed)),
    st.integers(0, 10**9),
    st.floats(0, 1),
    st.floats(0, 1),
)


@settings(derandomize=True, deadline=None)
@given(SIDES, SIDES)
def test_what_is_better_one_way_is_worse_the_other(one, other):
    for forth, back in zip(judge(one, other).measures, judge(other, one).measures, strict=True):
        assert forth.verdict != "better" or back.verdict == "worse"


def test_equal_releases_seldom_raise_an_alarm():
    assert simulation.false_alarms(Behaviour(0.1, 0.02, "thumbs"), "50%", trials=60, runs=400) <= 0.05


def test_failures_rising_from_2_to_10_percent_are_caught_within_400_runs():
    decided = simulation.decisions(Behaviour(0.1), Behaviour(0.02), "50%", trials=80, runs=1000)
    assert simulation.share(decided, "worse", within=400) >= 0.9


def test_an_equal_release_gets_through_in_hundreds_of_runs():
    decided = simulation.decisions(Behaviour(0.02), Behaviour(0.02), "50%", trials=40, runs=1000)
    assert simulation.share(decided, "no worse", within=400) >= 0.9


def test_an_acceptance_covers_only_a_change_of_about_its_size():
    usual, how = alike(200, calls=50, writes=1), ComparisonSettings(accepted={"writes": 1.0})
    verdicts = [judge(alike(200, calls=50, writes=writes), usual, how).verdict for writes in (2, 2.5, 20, 0)]
    assert verdicts == ["no worse", "no worse", "changed", "changed"]


def test_between_two_periods_a_small_rise_in_failures_is_no_alarm():
    new, old = ended(10**6, 25_000), ended(10**6, 20_000)
    assert [judge(new, old, ComparisonSettings(least_gap=gap)).verdict for gap in (0, 0.03)] == ["worse", "no worse"]


def airline_chats():
    if not recordings.AIRLINE.exists():
        pytest.skip("the recorded chats are not here")
    tools, chats = recordings.airline()
    return [
        (
            len(turns),
            [(step.tool, tools[step.tool]["effect"] == "write", step.refused) for turn in turns for step in turn],
        )
        for turns in chats.values()
    ]


@pytest.mark.parametrize("source", [simulation.support_chats, airline_chats])
def test_a_ramp_on_chats_stops_failing_calls_and_doubled_writes_and_lets_an_equal_release_through(source):
    chats = source()
    usual = simulation.as_runs(chats)

    def stopped(canary, within=float("inf")):
        ramps = [simulation.ramp(canary, usual, [0.25, 0.5], seed, every=10) for seed in range(20)]
        return simulation.share(ramps, "worse", "changed", within=within)

    assert stopped(usual) <= 0.05
    assert stopped(simulation.as_runs(chats, simulation.all_failing), 40) >= 0.9
    assert stopped(simulation.as_runs(chats, simulation.doubled_writes), 200) >= 0.9


@pytest.mark.parametrize("at_once", [0, 30, 200])
@pytest.mark.parametrize("source", [simulation.support_chats, airline_chats])
def test_a_newly_active_release_raises_an_alarm_if_its_calls_fail_and_not_for_its_unfinished_turns(source, at_once):
    chats = simulation.as_jobs(source()) if at_once else source()
    usual = simulation.as_runs(chats)

    def alarms(new):
        options = {"baseline": 500, "at_once": at_once, "runs": 300, "every": 20}
        ended = [simulation.after_promotion(new, usual, seed, **options) for seed in range(20)]
        return simulation.share(ended, "worse", "changed")

    assert alarms(usual) <= 0.05
    assert alarms(simulation.as_runs(chats, simulation.all_failing)) >= 0.9
