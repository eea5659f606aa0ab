"""Compare a canary with the active release, by a test that may be looked at after every run.

The test is Robbins's normal mixture. For normal data the difference of two means, weighted by
n1*n2/(n1+n2), is a Brownian motion in that weight however the runs are split, so one boundary holds at
every look. Our data are bounded, not normal: the z score is the root of a binomial likelihood ratio, which
stays near normal when failures are rare or the split is lopsided. So the error rates are approximate, and
benchmarks/canary.py measures them. Runs are taken to be independent, and both sides to see like work.
"""

import math
from typing import Literal

from msgspec.structs import astuple

from backstay.core.errors import InvalidInput
from backstay.core.record import Record

Verdict = Literal["better", "worse", "no worse", "inconclusive"]

# Three measures share 5%. Most of it goes to "worse", the verdict that protects users.
_FALSE_WORSE = 0.0125
_FALSE_BETTER = 0.004
# Not shared out: "no worse" needs every measure, so it is wrong no more often than any one of them.
_FALSE_NO_WORSE = 0.05
# The mixture is keenest for a change of about 1/sqrt(12), or 0.3, standard deviations.
_PRIOR_RUNS = 12.0
# As much spread as eight coin flips, so that a streak of equal scores is not taken for certainty.
_PRIOR_SPREAD = 2.0


class Observed(Record, frozen=True):
    """What one side's ended runs add up to. A score lies in [0, 1], higher is better, and a run has one."""

    runs: int = 0
    failed: int = 0
    unknown: int = 0
    """Runs that had an effect of unknown outcome."""
    scores: int = 0
    score_sum: float = 0.0
    score_squares: float = 0.0

    def __post_init__(self) -> None:
        counts_fit = 0 <= self.failed <= self.runs and 0 <= self.unknown <= self.runs
        rounding = 1e-6 * self.scores
        if not (counts_fit and 0 <= self.score_squares <= self.score_sum + rounding <= self.scores + 2 * rounding):
            raise InvalidInput(f"no runs with scores in [0, 1] add up to {self}")

    def __add__(self, other: "Observed") -> "Observed":
        return Observed(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


class Margins(Record, frozen=True):
    """How much worse a canary may be and still count as no worse. At 1, a ramp doesn't wait for a measure."""

    failed: float = 0.05
    unknown: float = 0.03
    score: float = 0.05

    def __post_init__(self) -> None:
        if not all(0 < margin <= 1 for margin in (self.failed, self.unknown, self.score)):
            raise InvalidInput(f"each margin must be above 0 and at most 1: {self}")


class Measure(Record, frozen=True):
    name: Literal["failed", "unknown", "score"]
    verdict: Verdict
    canary: float | None
    """The share of runs, or the mean score."""
    active: float | None
    canary_count: int
    active_count: int
    margin: float

    @property
    def label(self) -> str:
        return {"failed": "failed runs", "unknown": "runs with unknown effects", "score": "mean score"}[self.name]

    def sides(self) -> list[str]:
        """The canary's, and the active release's."""
        style = ".3f" if self.name == "score" else ".1%"
        return [
            "none yet" if mean is None else f"{mean:{style}} of {count}"
            for mean, count in ((self.canary, self.canary_count), (self.active, self.active_count))
        ]

    def describe(self) -> str:
        canary, active = self.sides()
        return f"{self.label}: {canary} on the canary, {active} on the active release"


class Judgement(Record, frozen=True):
    verdict: Verdict
    reason: str
    measures: list[Measure]


class _Losses(Record, frozen=True):
    """Values in [0, 1] of which less is better."""

    count: int
    total: float
    dispersion: float = 1.0
    """Their variance, as a share of that of zeros and ones with the same mean."""

    @property
    def mean(self) -> float:
        return self.total / self.count


_DEFAULT_MARGINS = Margins()


def judge(canary: Observed, active: Observed, margins: Margins = _DEFAULT_MARGINS) -> Judgement:
    """Worse if any measure is. Otherwise every measure must be shown to be within its margin."""
    measures = [
        _measure("failed", _Losses(canary.runs, canary.failed), _Losses(active.runs, active.failed), margins),
        _measure("unknown", _Losses(canary.runs, canary.unknown), _Losses(active.runs, active.unknown), margins),
    ]
    if canary.scores or active.scores:
        measures.append(_measure("score", _score_losses(canary), _score_losses(active), margins))
    verdicts = {measure.verdict for measure in measures}
    verdict = next(verdict for verdict in _OPENINGS if verdict in verdicts)
    deciding = "; ".join(measure.describe() for measure in measures if measure.verdict == verdict)
    return Judgement(verdict, f"{_OPENINGS[verdict]} {deciding}", measures)


_OPENINGS: dict[Verdict, str] = {
    "worse": "worse on",
    "inconclusive": "too early to tell on",
    "better": "better on",
    "no worse": "within the margin on",
}
"""In the order in which one measure's verdict overrules another's."""


def _score_losses(side: Observed) -> _Losses:
    if not side.scores:
        return _Losses(0, 0.0)
    total = min(max(side.score_sum, 0.0), side.scores)
    spread = max(0.0, side.score_squares - total * total / side.scores)
    widest = total - total * total / side.scores
    return _Losses(side.scores, side.scores - total, (spread + _PRIOR_SPREAD) / (widest + _PRIOR_SPREAD))


def _measure(
    name: Literal["failed", "unknown", "score"], canary: _Losses, active: _Losses, margins: Margins
) -> Measure:
    def shown(side: _Losses) -> float | None:
        return None if not side.count else 1 - side.mean if name == "score" else side.mean

    margin: float = getattr(margins, name)
    verdict = _verdict(canary, active, margin)
    return Measure(name, verdict, shown(canary), shown(active), canary.count, active.count, margin)


def _verdict(canary: _Losses, active: _Losses, margin: float) -> Verdict:
    if canary.count and active.count:
        gap = canary.mean - active.mean
        if gap and _rejects(canary, active, 0.0, _FALSE_WORSE if gap > 0 else _FALSE_BETTER):
            return "worse" if gap > 0 else "better"
        if gap < margin < 1 and _rejects(canary, active, margin, _FALSE_NO_WORSE):
            return "no worse"
    return "no worse" if margin == 1 else "inconclusive"


def _rejects(canary: _Losses, active: _Losses, gap: float, error_rate: float) -> bool:
    """Whether the data rule out that the canary's mean lies `gap` above the active release's."""
    base = _likeliest_base(canary, active, gap)
    deviance = _deviance(canary, base + gap) + _deviance(active, base)
    weight = canary.count * active.count / (canary.count + active.count)
    shrink = weight / (weight + _PRIOR_RUNS)
    z = math.sqrt(max(0.0, shrink * deviance / max(canary.dispersion, active.dispersion)))
    # The likelihood ratio, averaged over a half-normal prior on the side where the data lie.
    log_evidence = z * z / 2 + math.log(1 - shrink) / 2 + math.log(1 + math.erf(z / math.sqrt(2)))
    return log_evidence >= -math.log(error_rate)


def _likeliest_base(canary: _Losses, active: _Losses, gap: float) -> float:
    """The active release's mean that best explains both sides, were the canary's `gap` above it."""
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
    """Twice the log of how much likelier the side's own mean is than this one."""
    parts = ((side.total, side.count * mean), (side.count - side.total, side.count * (1 - mean)))
    return 2 * sum(seen * math.log(seen / expected) for seen, expected in parts if seen > 0 and expected > 0)
