import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backstay.core.errors import InvalidInput
from backstay.core.sequential import Margins, Observed, judge

simulation = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/canary.py")))
Behaviour = simulation.Behaviour


def scored(runs, score, failed=0):
    return Observed(runs, failed, 0, runs, runs * score, runs * score * score)


@pytest.mark.parametrize(
    ("canary", "active", "verdict", "reason"),
    [
        (Observed(), Observed(), "inconclusive", "none yet"),
        (Observed(500), Observed(), "inconclusive", "none yet on the active"),
        (Observed(1, 1), Observed(100_000, 10), "inconclusive", "too early"),
        (Observed(20), Observed(20), "inconclusive", "too early"),
        (
            Observed(400, 40),
            Observed(400, 8),
            "worse",
            "failed runs: 10.0% of 400 on the canary, 2.0% of 400",
        ),
        (Observed(400, 8), Observed(400, 40), "better", "better on failed runs"),
        (Observed(400, 8), Observed(400, 8), "no worse", "within the margin"),
        (Observed(400, 8, 40), Observed(400, 80), "worse", "unknown effects"),
        (scored(400, 0.7), scored(400, 0.8), "worse", "mean score: 0.700"),
        (scored(400, 0.8), scored(400, 0.7), "better", "mean score: 0.800"),
        (Observed(400), scored(400, 0.8, failed=80), "inconclusive", "mean score: none yet"),
    ],
)
def test_verdicts(canary, active, verdict, reason):
    judgement = judge(canary, active)
    assert judgement.verdict == verdict
    assert reason in judgement.reason


def test_a_margin_of_one_waits_for_nothing_but_still_catches_worse():
    assert judge(Observed(400), scored(400, 0.8), Margins(score=1)).verdict == "no worse"
    assert judge(scored(400, 0.2), scored(400, 0.8), Margins(score=1)).verdict == "worse"


def test_impossible_figures_are_refused():
    for make in (lambda: Observed(1, 2), lambda: scored(3, 4.0), lambda: Margins(failed=0)):
        with pytest.raises(InvalidInput):
            make()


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
