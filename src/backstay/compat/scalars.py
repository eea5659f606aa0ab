"""Builds a number or a string that agrees with a set of facts."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import count
from typing import Any, Protocol

from backstay.compat.automaton import Automaton
from backstay.compat.budget import StepBudget
from backstay.compat.logic import Above, Goal, MultipleOf, Node, Scalars, TextRule, Unknown, exact, size_range
from backstay.compat.patterns import Unsupported, parse

NO_VALUE: Any = object()
MAX_WITNESS_LENGTH = 1_100_000
_MOST_DECIMALS = 330
"""Past the smallest double."""
_MOST_STRINGS_TRIED = 16
_FILLERS = "x0X- é"

Facts = Mapping[Node, bool]


class Finder(Protocol):
    """`search.Search`, as the builders that it calls see it."""

    budget: StepBudget
    gaps: list[str]

    def find(self, goal: Goal) -> Any: ...


def find_number(facts: Facts, search: Finder) -> Any:
    bounds = [(exact(node.bound), wanted) for node, wanted in facts.items() if isinstance(node, Above)]
    low = max((bound for bound, wanted in bounds if wanted), default=None)
    high = min((bound for bound, wanted in bounds if not wanted), default=None)
    steps = [(node.step, wanted) for node, wanted in facts.items() if isinstance(node, MultipleOf)]
    if needed := [step for step, wanted in steps if wanted]:
        common = math.lcm(*(s.numerator for s in needed)), math.gcd(*(s.denominator for s in needed))
        grids: Iterator[Fraction] = iter([Fraction(*common)])
    elif low is not None and high is not None and low >= high:
        return _written(low) if _agrees(_written(low), facts) else NO_VALUE
    else:
        grids = (Fraction(1, parts * 10**digits) for digits in range(_MOST_DECIMALS) for parts in (1, 2))
    if (unused := _count_excluded(facts)) and _agrees(unused, facts):
        return unused
    complete = bool(needed)
    for grid in grids:
        if any(grid % step == 0 for step, wanted in steps if not wanted):
            continue
        for number in _multiples(grid, low, high):
            search.budget.spend(4)
            if exact(value := _written(number)) != number:
                complete = False
                break
            if _agrees(value, facts):
                return value
    if not complete:
        search.gaps.append("a number that may tell the schemas apart has more digits than a double holds")
    return NO_VALUE


def _multiples(step: Fraction, low: Fraction | None, high: Fraction | None) -> Iterator[Fraction]:
    """The multiples of `step` from `low` to `high`, nearest to zero first."""
    first = -math.inf if low is None else math.ceil(low / step)
    last = math.inf if high is None else math.floor(high / step)
    start = int(min(max(0, first), last))
    for distance in count():
        inside = [n for n in dict.fromkeys((start + distance, start - distance)) if first <= n <= last]
        if not inside:
            return
        yield from (n * step for n in inside)


def _written(number: Fraction) -> float:
    """As JSON would hold it."""
    return int(number) if number.denominator == 1 or abs(number) > 2**53 else float(number)


def find_string(facts: Facts, search: Finder) -> Any:
    shortest, longest = size_range(facts)
    rules = [(node.keywords, wanted) for node, wanted in facts.items() if isinstance(node, TextRule)]
    if shortest > longest or any((rule, not wanted) in rules for rule, wanted in rules):
        return NO_VALUE
    length = min(shortest, MAX_WITNESS_LENGTH)
    for character in _FILLERS:
        search.budget.spend(len(facts) // 4 + length // 1000)
        if _agrees(simple := character * max(length, 1), facts):
            return simple
    if _agrees(unused := f"x{_count_excluded(facts)}".ljust(length, "x"), facts):
        return unused
    automaton, unread = Automaton(search.budget), []
    for rule, wanted in rules:
        if "pattern" not in rule:
            unread.append(f"{' with '.join(rule)} can't be compared")
            continue
        try:
            automaton.require(parse(rule["pattern"]), wanted)
        except Unsupported as error:
            unread.append(f"the pattern {rule['pattern']!r} uses {error}")
    for node in facts:
        if isinstance(node, Scalars):
            automaton.exclude(value for value in node.values.values() if isinstance(value, str))
    # The automaton admits too much if a rule is unread, so then a few of its strings are tried.
    for _ in range(_MOST_STRINGS_TRIED):
        if (found := automaton.shortest(length, longest)) is None:
            return NO_VALUE
        if length < shortest:
            search.gaps.append(f"a witness would be longer than {MAX_WITNESS_LENGTH:,} characters")
            return NO_VALUE
        if _agrees(found, facts):
            return found
        automaton.exclude([found])
    search.gaps.append(unread[0] if unread else "the validator reads a pattern in a way of its own")
    return NO_VALUE


def _count_excluded(facts: Facts) -> int:
    """Numbers the values when many distinct ones are asked for in turn, which saves a search for each."""
    return sum(len(node.values) for node in facts if isinstance(node, Scalars))


def _agrees(value: Any, facts: Facts) -> bool:
    return all(isinstance(node, Unknown) or node.holds(value) == wanted for node, wanted in facts.items())
