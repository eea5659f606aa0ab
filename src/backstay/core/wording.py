"""Small helpers for messages."""

from collections.abc import Sequence


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int, joint: str = ", ") -> str:
    """Such as `a, b and 3 more`."""
    named = joint.join(names[:most])
    return f"{named} and {len(names) - most:,} more" if len(names) > most else named
