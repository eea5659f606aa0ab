"""Compares how much two releases do: their calls, writes, amounts, tokens, cost and time.

A rate has changed if it differs markedly, and by more than chance explains. The test is that of `sequential.py`, on a
Poisson deviance. That is scaled by how much whole runs differ, since a run's calls come together.
"""

import math

from backstay.core.health import Counts, named, per
from backstay.core.record import Record
from backstay.core.sequential import is_beyond_chance

MARKED_FACTOR = 1.5
_FALSE_CHANGED = 0.01
# The test looks for large changes, so it is keenest after few runs.
_RATE_PRIOR_RUNS = 3.0
# Runs are taken to vary by at least half their size, so that a few equal ones are not taken for certainty.
_LEAST_SPREAD = 0.25
_MARKED_SECONDS = 1.0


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


def compare_rates(new: Counts, old: Counts, steps: int = 1) -> list[Rate]:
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
    is_marked = max(ours, theirs) >= MARKED_FACTOR * min(ours, theirs)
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
    return dispersion > 0 and is_beyond_chance(deviance / dispersion, first, second, error_rate, _RATE_PRIOR_RUNS)
