"""What a swap is: a compare-and-swap statement and its parameters. Each dialect compiles the statements its own way."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

PARAMETER = re.compile(r"(?<![:\w]):([a-z_]\w*)")

ITS_INTENT = "agent = :agent AND id = :subject"
"""How a statement that goes `together` finds the row that it updates."""


@dataclass(frozen=True, eq=False)
class Statement:
    name: str
    sql: str
    then: tuple[str, ...] = ()
    """Further steps, each with `{applied}` in its WHERE: whether the step before it changed a row."""
    answer: str | None = None
    """A query for a `{json_array}`, made if the swap takes effect."""
    together: bool = False
    """Many may be applied as a set, joined in at `{from_swaps}`. Each sets an intent's head, and appends its event."""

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


def by_statement(swaps: Sequence[Swap]) -> dict[Statement, list[dict[str, Any]]]:
    """Each swap's parameters, with its `position`. Their callers are concurrent, so any order is a true one."""
    groups: dict[Statement, list[dict[str, Any]]] = {}
    for position, (statement, params) in enumerate(swaps):
        params["position"] = position
        groups.setdefault(statement, []).append(params)
    return groups
