"""Small helpers for messages."""

from collections.abc import Sequence


def plural(count: int, noun: str) -> str:
    """Returns a count with its noun, such as `1 call` or `2,000 calls`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int, joint: str = ", ") -> str:
    """Returns a list in words, cut to `most` names, such as `a, b and 3 more`."""
    named = joint.join(names[:most])
    return f"{named} and {len(names) - most:,} more" if len(names) > most else named


def duration(seconds: float, *, roughly: bool = False) -> str:
    """Returns a duration such as `90 s`, in the largest unit that is exact or, if `roughly`, that fits twice."""
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length if roughly else seconds % length == 0:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:,.0f} s"
