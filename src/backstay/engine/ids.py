"""Ids that a caller makes for itself, so that a commit whose answer was lost can be found again."""

import itertools
import os
import time

_SEQUENCE_MASK = 2**40 - 1


def _start_sequence() -> None:
    global _sequence
    _sequence = itertools.count(int.from_bytes(os.urandom(5)))


def new_id() -> str:
    """Ordered by time, which keeps the ledger's indexes growing at one end."""
    return f"{time.time_ns() // 1_000_000:011x}{next(_sequence) & _SEQUENCE_MASK:010x}"


_sequence: "itertools.count[int]"
_start_sequence()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_sequence)
