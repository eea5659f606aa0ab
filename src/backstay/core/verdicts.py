"""Compares the health of two releases, by a test that may be looked at after every run, and gives one verdict.

A *measure* is how often a release fails in one way. Its test is Robbins's normal mixture. For normal data the
difference of two means, weighted by n1*n2/(n1+n2), is a Brownian motion in that weight however the runs are split, so
one boundary holds at every look. Our data are bounded, not normal: the z score is the root of a binomial likelihood
ratio, which stays near normal when failures are rare or the split is lopsided. So the error rates are approximate, and
benchmarks/canary.py measures them. Runs are taken to be independent, and both sides to see like work.

A *rate* is how much a release does: its calls, writes, amounts, tokens, cost and time. A rate has changed if it differs
markedly, and by more than chance explains. It gets the same test, on a Poisson deviance. That is scaled by how much
whole runs differ, since a run's calls come together.
"""

import math
from typing import Literal

from msgspec.structs import replace

from backstay.core.errors import InvalidInput
from backstay.core.health import Counts, add, named, per
from backstay.core.record import Record

HealthVerdict = Literal["better", "worse", "changed", "no worse", "inconclusive"]

# All the measures and all the steps of a ramp share these. With the 1% for rates, false alarms are 5% at most.
_FALSE_WORSE = 0.04
_FALSE_BETTER = 0.01
# Not shared out: "no worse" needs every measure, so it is wrong no more often than any one of them.
_FALSE_NO_WORSE = 0.05
# The mixture is keenest for a change of about 1/sqrt(12), or 0.3, standard deviations.
_PRIOR_RUNS = 12.0
# As much spread as eight coin flips, so that a streak of equal scores is not taken for certainty.
_PRIOR_SPREAD = 2.0

_Name = Literal["failed", "unknown", "failed_calls", "blocked_calls", "score"]
_LABELS = {
    "failed": "failed runs",
    "unknown": "runs with unknown effects",
    "failed_calls": "failed calls",
    "blocked_calls": "blocked calls",
    "score": "mean score",
}

_MARKED_FACTOR = 1.5
_FALSE_CHANGED = 0.01
# The test of rates looks for large changes, so it is keenest after few runs.
_RATE_PRIOR_RUNS = 3.0
# Runs are taken to vary by at least half their size, so that a few equal ones are not taken for certainty.
_LEAST_SPREAD = 0.25
_MARKED_SECONDS = 1.0
# A share of turns that could not lower a rate markedly, even if they had done nothing yet.
_MOST_UNDER_WAY = 0.1

_OPENINGS: dict[HealthVerdict, str] = {
    "worse": "worse on",
    "changed": "changed in",
    "inconclusive": "too early to tell on",
    "better": "better on",
    "no worse": "within the margin on",
}
"""In the order in which one verdict overrules another."""


class Margins(Record, frozen=True):
    """How much worse a canary may be and still count as no worse. At 1, a ramp doesn't wait for a measure."""

    failed: float = 0.05
    unknown: float = 0.03
    score: float = 0.05

    def __post_init__(self) -> None:
        if not all(0 < margin <= 1 for margin in (self.failed, self.unknown, self.score)):
            raise InvalidInput(f"each margin must be above 0 and at most 1: {self}")


class Measure(Record, frozen=True):
    """How often each side fails in one way. `canary` is the release that is judged, even if it is active."""

    name: _Name
    verdict: HealthVerdict
    canary: float | None
    """The share of runs, the mean share of a run's calls, or the mean score."""
    active: float | None
    canary_count: int
    active_count: int
    margin: float

    @property
    def label(self) -> str:
        """Its name for a person."""
        return _LABELS[self.name]

    def sides(self) -> list[str]:
        """Returns the canary's figure and the active release's, as text."""
        style = ".3f" if self.name == "score" else ".1%"
        unit = " runs" if "calls" in self.name else ""
        return [
            "none yet" if mean is None else f"{mean:{style}} {'in' if 'calls' in self.name else 'of'} {count}{unit}"
            for mean, count in ((self.canary, self.canary_count), (self.active, self.active_count))
        ]

    def describe(self) -> str:
        """Returns the measure of a canary in words."""
        return _describe(self, _DEFAULT.names)


class Rate(Record, frozen=True):
    """How much of something each side does. `canary` is the release that is judged, as in `Measure`."""

    name: str
    """`calls`, `writes`, `writes:TOOL`, `amount:TOOL.ARGUMENT`, `tokens`, `cost` or `seconds`."""
    canary: float
    active: float
    changed: bool

    @property
    def label(self) -> str:
        """Its name for a person."""
        kind, _, subject = self.name.partition(":")
        if kind == "amount":
            return f"{subject} a call"
        return f"{subject} {'dollars' if kind == 'cost' else kind} a turn".lstrip()

    def sides(self) -> list[str]:
        """Returns both values as text."""
        return [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (self.canary, self.active)]


class ComparisonSettings(Record, frozen=True):
    """How two releases are to be compared."""

    margins: Margins = Margins()
    steps: int = 1
    """How many steps of a ramp share the chance of a false alarm."""
    least_gap: float = 0.0
    """How much worse a measure must be to count."""
    with_rates: bool = True
    noticed: frozenset[str] = frozenset()
    """The rates that were found to have changed, and stay so until a person accepts that."""
    accepted: dict[str, float] = {}
    """By measure or rate: the difference that a person has accepted."""
    names: tuple[str, str] = ("the canary", "the active release")
    under_way: int = 0
    """How many turns of the new side are still running, when the old side's have all ended."""


class Judgement(Record, frozen=True):
    """A verdict, and the figures behind it."""

    verdict: HealthVerdict
    reason: str
    measures: list[Measure]
    rates: list[Rate]


_DEFAULT = ComparisonSettings()


def judge(new: Counts, old: Counts, how: ComparisonSettings = _DEFAULT) -> Judgement:
    """Judges the new side. It is worse if any measure is, and no worse once each is shown to be within its margin."""
    # Failures tend to end first, and a turn under way has done only part of its work. So such a turn counts as one
    # that has not failed, and while there are many, doing less shows nothing.
    new = add(dict(new), {"ended": how.under_way})
    is_young = how.under_way > _MOST_UNDER_WAY * new.get("attempts", 0)
    measures = [
        replace(each, verdict="no worse") if each.verdict == "worse" and _is_accepted(each, how) else each
        for each in _compare_measures(new, old, how.margins, how.steps, how.least_gap)
    ]
    rates = []
    for rate in _compare_rates(new, old, how.steps) if how.with_rates else ():
        is_excused = _is_accepted(rate, how) or (is_young and difference(rate) < 0)
        rates.append(replace(rate, changed=rate.name in how.noticed or (rate.changed and not is_excused)))
    found: list[tuple[HealthVerdict, Measure | Rate]] = [(each.verdict, each) for each in measures]
    found += [("changed", each) for each in rates if each.changed]
    verdict = next(verdict for verdict in _OPENINGS if any(verdict == each for each, _ in found))
    deciding = "; ".join(_describe(figure, how.names) for each, figure in found if each == verdict)
    return Judgement(verdict, f"{_OPENINGS[verdict]} {deciding}", measures, rates)


def difference(figure: Measure | Rate) -> float:
    """Returns how far the judged release is above the other."""
    return (figure.canary or 0) - (figure.active or 0)


def with_failed_runs(counts: Counts, runs: int) -> Counts:
    """Returns the counts with so many more runs that failed before they could be counted."""
    return add(dict(counts), {"ended": runs, "failed": runs})


def _is_accepted(figure: Measure | Rate, how: ComparisonSettings) -> bool:
    """Says whether a person has accepted a difference in the same direction, and at least half as large."""
    accepted = how.accepted.get(figure.name)
    return bool(accepted and 0 <= difference(figure) / accepted <= 2)


def _describe(figure: Measure | Rate, names: tuple[str, str]) -> str:
    new, old = figure.sides()
    return f"{figure.label}: {new} on {names[0]}, {old} on {names[1]}"


class _Losses(Record, frozen=True):
    """Values in [0, 1] of which less is better."""

    count: int
    total: float
    dispersion: float = 1.0
    """Their variance, as a share of that of zeros and ones with the same mean."""

    @property
    def mean(self) -> float:
        return self.total / self.count


def _compare_measures(new: Counts, old: Counts, margins: Margins, steps: int, least_gap: float) -> list[Measure]:
    """Returns each measure that either side has. One is worse only if it is so by `least_gap` or more."""
    of_name: dict[_Name, float] = {"failed": margins.failed, "unknown": margins.unknown}
    if new.get("calls") or old.get("calls"):
        of_name |= {"failed_calls": margins.failed, "blocked_calls": margins.failed}
    if new.get("scored") or old.get("scored"):
        of_name["score"] = margins.score
    measures = []
    for name, margin in of_name.items():
        ours, theirs = _losses(name, new), _losses(name, old)
        verdict = _verdict(ours, theirs, margin, len(of_name) * steps, least_gap)
        shown = [None if not side.count else 1 - side.mean if name == "score" else side.mean for side in (ours, theirs)]
        measures.append(Measure(name, verdict, shown[0], shown[1], ours.count, theirs.count, margin))
    return measures


def _losses(name: _Name, side: Counts) -> _Losses:
    count = round(side.get("scored" if name == "score" else "runs" if "calls" in name else "ended", 0))
    total = min(max(side.get(name, 0), 0), count)
    if not count or name in ("failed", "unknown"):
        return _Losses(count, total)
    spread = max(0.0, side.get(f"{name}^2", 0) - total * total / count)
    widest = total - total * total / count
    dispersion = (spread + _PRIOR_SPREAD) / (widest + _PRIOR_SPREAD)
    return _Losses(count, count - total if name == "score" else total, dispersion)


def _verdict(canary: _Losses, active: _Losses, margin: float, tests: int, least_gap: float) -> HealthVerdict:
    if canary.count and active.count:
        gap = canary.mean - active.mean
        if abs(gap) > least_gap and _rejects(canary, active, 0.0, (_FALSE_WORSE if gap > 0 else _FALSE_BETTER) / tests):
            return "worse" if gap > 0 else "better"
        if gap < margin < 1 and _rejects(canary, active, margin, _FALSE_NO_WORSE):
            return "no worse"
    return "no worse" if margin == 1 else "inconclusive"


def _rejects(canary: _Losses, active: _Losses, gap: float, error_rate: float) -> bool:
    """Says whether the data rule out that the canary's mean lies `gap` above the active release's."""
    base = _likeliest_base(canary, active, gap)
    deviance = (_deviance(canary, base + gap) + _deviance(active, base)) / max(canary.dispersion, active.dispersion)
    return _is_beyond_chance(deviance, canary.count, active.count, error_rate, _PRIOR_RUNS)


def _is_beyond_chance(deviance: float, first: float, second: float, error_rate: float, prior_runs: float) -> bool:
    """Says whether two sides with so many runs differ.

    However often it is asked, equal sides seem to differ in one direction with a chance of at most `error_rate`.
    """
    weight = first * second / (first + second)
    shrink = weight / (weight + prior_runs)
    z = math.sqrt(max(0.0, shrink * deviance))
    # The likelihood ratio, averaged over a half-normal prior on the side where the data lie.
    log_evidence = z * z / 2 + math.log(1 - shrink) / 2 + math.log(1 + math.erf(z / math.sqrt(2)))
    return log_evidence >= -math.log(error_rate)


def _likeliest_base(canary: _Losses, active: _Losses, gap: float) -> float:
    """Returns the active release's mean that best explains both sides if the canary's is `gap` above it."""
    if not gap:
        return (canary.total + active.total) / (canary.count + active.count)
    low, high = 0.0, 1 - gap
    for _ in range(30):
        base = (low + high) / 2
        raised = base + gap
        slope = (active.total - active.count * base) * raised * (1 - raised)
        slope += (canary.total - canary.count * raised) * base * (1 - base)
        low, high = (base, high) if slope > 0 else (low, base)
    return base


def _deviance(side: _Losses, mean: float) -> float:
    """Returns twice the log of how much likelier the side's own mean is than this one."""
    parts = ((side.total, side.count * mean), (side.count - side.total, side.count * (1 - mean)))
    return 2 * sum(seen * math.log(seen / expected) for seen, expected in parts if seen > 0 and expected > 0)


def _compare_rates(new: Counts, old: Counts, steps: int = 1) -> list[Rate]:
    """Returns the rates that both sides have. The chance of a false alarm is shared among them and a ramp's `steps`."""
    tools, amounts = (sorted(named(new, kind).keys() | named(old, kind).keys()) for kind in ("writes:", "amount:"))
    names = ["calls", "writes", *(f"writes:{tool}" for tool in tools if len(tools) > 1)]
    names += [*(f"amount:{name}" for name in amounts), "tokens", "cost", "seconds"]
    names = [name for name in names if new.get(per(name) or "") and old.get(per(name) or "")]
    names = [name for name in names if new.get(name, 0) + old.get(name, 0) > 0]
    return [_rate(name, new, old, _FALSE_CHANGED / (2 * len(names) * steps)) for name in names]


def _rate(name: str, new: Counts, old: Counts, error_rate: float) -> Rate:
    divisor = per(name) or ""
    ours, theirs = (max(side.get(name, 0), 0) / side[divisor] for side in (new, old))
    is_marked = max(ours, theirs) >= _MARKED_FACTOR * min(ours, theirs)
    if name == "seconds":
        is_marked &= ours - theirs >= _MARKED_SECONDS
    return Rate(name, ours, theirs, is_marked and _differs(name, divisor, (new, old), error_rate))


def _differs(name: str, divisor: str, sides: tuple[Counts, Counts], error_rate: float) -> bool:
    total = sum(side.get(name, 0) for side in sides)
    pooled = total / sum(side[divisor] for side in sides)
    deviance = residuals = least = 0.0
    for side in sides:
        if (seen := side.get(name, 0)) > 0:
            rate, squares = seen / side[divisor], side[f"{name}^2"]
            deviance += 2 * seen * math.log(rate / pooled)
            residuals += squares - 2 * rate * side[f"{name}*"] + rate * rate * side[f"{divisor}^2"]
            least = max(least, _LEAST_SPREAD * squares / seen)
    dispersion = max(residuals / total, least)
    first, second = (min(side["runs"], side[divisor]) for side in sides)
    return dispersion > 0 and _is_beyond_chance(deviance / dispersion, first, second, error_rate, _RATE_PRIOR_RUNS)
