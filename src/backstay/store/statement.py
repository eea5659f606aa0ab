"""What a swap is: a compare-and-swap statement and its parameters.

Each dialect compiles the statements its own way, and fills in these:

- `{now}`: the store's clock.
- `{applied}`: whether the step before changed a row.
- `{from_swaps}`: a FROM clause that joins in many swaps' parameters, or nothing for a single swap.
- `{json_array}`: the function that makes one.
- `{charges}`: a table with a JSON `value` for each item of the parameter `:charges`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

PARAMETER = re.compile(r"(?<![:\w]):([a-z_]\w*)")

_PORTION_LENGTH = 2**20

ITS_INTENT = "agent = :agent AND id = :subject"
"""How a statement that goes `together` finds the row that it updates."""


@dataclass(frozen=True, eq=False)
class Statement:
    name: str
    sql: str
    then: tuple[str, ...] = ()
    """Further steps, each with `{applied}` in its WHERE. The swap takes effect if its last step changes a row."""
    answer: str | None = None
    """A query for a `{json_array}`, made if the swap takes effect."""
    together: bool = False
    """Many may be applied as a set. Each sets an intent's head, and appends its event."""

    @cached_property
    def spends(self) -> bool:
        """Whether it reads and adds to budgets' counters, which no other commit may change meanwhile."""
        return "{charges}" in self.sql

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(sorted(set(PARAMETER.findall(" ".join((self.sql, *self.then, self.answer or ""))))))

    @cached_property
    def values_of(self) -> Callable[[dict[str, Any]], tuple[Any, ...]]:
        """In the order of `parameters`."""
        return itemgetter(*self.parameters)


Swap = tuple[Statement, dict[str, Any]]

Answer = bool | list[Any]
"""Whether a swap took effect. If it did and its `answer` found a row, that row's array."""


def commit_in_portions(commit: Callable[[Sequence[Swap]], list[Answer]], swaps: Sequence[Swap]) -> list[Answer]:
    """Swaps that share a commit travel as one JSON text, which a database refuses if it is too long."""
    if len(swaps) == 1:
        return commit(swaps)
    answers: list[Answer] = []
    start = total = 0
    for position, (_, params) in enumerate(swaps):
        length = len(params.get("payload") or params.get("body") or "")
        total += length
        if total > _PORTION_LENGTH and position > start:
            answers += commit(swaps[start:position])
            start, total = position, length
    return answers + commit(swaps[start:])


def by_statement(swaps: Sequence[Swap]) -> dict[Statement, list[dict[str, Any]]]:
    """Each swap's parameters, with its `position`. Their callers are concurrent, so any order is a true one."""
    groups: dict[Statement, list[dict[str, Any]]] = {}
    for position, (statement, params) in enumerate(swaps):
        params["position"] = position
        groups.setdefault(statement, []).append(params)
    return groups
