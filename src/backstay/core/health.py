"""The counts behind a release's health, and how one run adds to them.

Counts are sums under plain names, so that those of any runs or periods can be added. `NAME^2` is the sum of each run's
square, and `NAME*` the sum of its product with what it is measured per. The verdict needs both, to know how much runs
differ from each other.
"""

import math

from msgspec import Struct

from backstay.core.errors import InvalidInput
from backstay.core.record import Record

Counts = dict[str, float]

MINUTE, HOUR, DAY = 60, 3600, 86400
_LARGEST = 1e15
_BINS_PER_DOUBLING = 4
_PER = {"calls": "attempts", "writes": "attempts", "tokens": "metered", "cost": "priced", "seconds": "timed"}

_WITHOUT_SPREAD = frozenset({"runs", "ended", "turns", "failed", "unknown", "scored", "output"})


class Usage(Record, frozen=True, array_like=True):
    """What a turn's model calls used."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    """In US dollars, or None if no price is known."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            kind = int | float | None if name == "cost" else int
            if isinstance(value, bool) or not isinstance(value, kind) or not 0 <= (value or 0) < _LARGEST:
                raise InvalidInput(f"{name} must be a {'' if name == 'cost' else 'whole '}number from 0, not {value!r}")

    def __add__(self, other: "Usage") -> "Usage":
        cost = other.cost if self.cost is None else self.cost + (other.cost or 0)
        return Usage(self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens, cost)


class TurnEnd(Record, frozen=True, array_like=True):
    """How a turn ended. The run's row holds it until it is counted."""

    release: str
    epoch: int
    failed: bool
    seconds: float | None = None
    usage: Usage | None = None


class RunHealth(Struct):
    """What one run has done under one release."""

    epoch: int
    """When the run came to the release."""
    at: float
    counts: Counts = {}


def add(total: Counts, counts: Counts, times: int = 1) -> Counts:
    """Adds `counts` to `total`, and returns it."""
    for name, value in counts.items():
        total[name] = total.get(name, 0) + times * value
    return total


def named(counts: Counts, prefix: str) -> Counts:
    """Returns the plain sums whose names have this prefix, without it."""
    return {
        name.removeprefix(prefix): value
        for name, value in counts.items()
        if name.startswith(prefix) and not name.endswith(("^2", "*"))
    }


def per(name: str) -> str | None:
    """Returns the name of the count that this one is divided by to give a rate, if it has a rate."""
    kind, _, subject = name.partition(":")
    return f"given:{subject}" if kind == "amount" else _PER.get(kind)


def count_turn(counts: Counts, turn: TurnEnd) -> None:
    """Adds a turn to its run's counts."""
    add(counts, {"turns": 1})
    if turn.failed:
        counts["failed"] = 1
    if turn.seconds is not None:
        add(counts, {"timed": 1, "seconds": min(max(turn.seconds, 0), _LARGEST)})
    if usage := turn.usage:
        add(counts, {"metered": 1, "tokens": usage.input_tokens + usage.output_tokens, "output": usage.output_tokens})
        if usage.cost is not None:
            add(counts, {"priced": 1, "cost": usage.cost})


def contribution(run: Counts) -> Counts:
    """Returns what a run with these counts adds to its release's."""
    turns, calls, unknown = run.get("turns", 0), run.get("calls", 0), run.get("unknown", 0)
    has_ended = turns or unknown or run.get("failed")
    if not (has_ended or calls):
        return {}
    values = run | {"runs": 1, "attempts": max(turns, 1)}
    if has_ended:
        values["ended"] = 1
    if unknown:
        values["unknown"] = 1
    if "score" in run:
        values["scored"] = 1
    # Errors cluster in a few runs, so each run weighs the same however many calls it made.
    for name in ("failed_calls", "blocked_calls"):
        if name in run:
            values[name] = run[name] / calls
    moments = dict(values)
    for name, value in values.items():
        if name not in _WITHOUT_SPREAD:
            moments[f"{name}^2"] = value * value
            if divisor := per(name):
                moments[f"{name}*"] = value * values.get(divisor, 0)
    return moments


def duration_bin(seconds: float) -> str:
    """Returns the name under which turns of about this length are counted."""
    return f"took:{round(math.log2(min(max(seconds, 1e-4), _LARGEST)) * _BINS_PER_DOUBLING)}"


def duration_quantile(counts: Counts, quantile: float) -> float | None:
    """Returns the seconds within which this share of turns ended, to about 10%."""
    bins = sorted((int(name), count) for name, count in named(counts, "took:").items())
    left = quantile * sum(count for _, count in bins)
    for number, count in bins:
        if (left := left - count) <= 0:
            return float(2 ** (number / _BINS_PER_DOUBLING))
    return None


def slice_width(at: float, now: float) -> int:
    """Returns how finely the counts of that time are kept: by the minute for 2 hours, and by the hour for a week."""
    if at >= (now - 2 * HOUR) // HOUR * HOUR:
        return MINUTE
    return HOUR if at >= (now - 7 * DAY) // DAY * DAY else DAY


def slice_start(at: float, now: float) -> int:
    """Returns the start of the slice of time that holds `at`."""
    width = slice_width(at, now)
    return int(at // width) * width
