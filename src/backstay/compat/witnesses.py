"""Builds a number, a string, an object or an array that agrees with a set of facts.

Each function returns NO_VALUE if it finds none. A `loose` search reads the writer as a validator does, so it admits
keys that the writer may not emit.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import chain, combinations, count, product
from typing import Any, NamedTuple, Protocol

from backstay.compat import logic
from backstay.compat.logic import (
    Above,
    Contains,
    Emits,
    Entries,
    Fields,
    Goal,
    Items,
    MultipleOf,
    Node,
    Required,
    Scalars,
    StepBudget,
    TextRule,
    Unknown,
    exact,
    size_range,
)
from backstay.compat.patterns import Automaton, Unsupported, parse

NO_VALUE: Any = object()
_MAX_WITNESS_LENGTH = 1_100_000
_MOST_DECIMALS = 330
"""Past the smallest double."""
_MOST_STRINGS_TRIED = 16
_FILLERS = "x0X- é"

Facts = Mapping[Node, bool]


class Finder(Protocol):
    """`WitnessSearch`, as the builders that it calls see it."""

    budget: StepBudget
    gaps: list[str]

    def find(self, goal: Goal) -> Any: ...


def find_number(facts: Facts, search: Finder) -> Any:
    """Returns a short number near zero that agrees with the facts."""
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
    """Yields the multiples of `step` from `low` to `high`, nearest to zero first."""
    first = -math.inf if low is None else math.ceil(low / step)
    last = math.inf if high is None else math.floor(high / step)
    start = int(min(max(0, first), last))
    for distance in count():
        inside = [n for n in dict.fromkeys((start + distance, start - distance)) if first <= n <= last]
        if not inside:
            return
        yield from (n * step for n in inside)


def _written(number: Fraction) -> float:
    """Returns the number as JSON would hold it."""
    return int(number) if number.denominator == 1 or abs(number) > 2**53 else float(number)


def find_string(facts: Facts, search: Finder) -> Any:
    """Returns a short string that agrees with the facts."""
    shortest, longest = size_range(facts)
    rules = [(node.keywords, wanted) for node, wanted in facts.items() if isinstance(node, TextRule)]
    if shortest > longest or any((rule, not wanted) in rules for rule, wanted in rules):
        return NO_VALUE
    length = min(shortest, _MAX_WITNESS_LENGTH)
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
            search.gaps.append(f"a witness would be longer than {_MAX_WITNESS_LENGTH:,} characters")
            return NO_VALUE
        if _agrees(found, facts):
            return found
        automaton.exclude([found])
    search.gaps.append(unread[0] if unread else "the validator reads a pattern in a way of its own")
    return NO_VALUE


def _count_excluded(facts: Facts) -> int:
    """Counts the excluded values. When many distinct ones are asked for in turn, that is likely to be a new one."""
    return sum(len(node.values) for node in facts if isinstance(node, Scalars))


def _agrees(value: Any, facts: Facts) -> bool:
    return all(isinstance(node, Unknown) or node.holds(value) == wanted for node, wanted in facts.items())


def find_object(facts: Facts, search: Finder, loose: bool) -> Any:
    """Returns a small object that agrees with the facts."""
    return _Object(facts, search, loose).build()


def find_array(facts: Facts, search: Finder, loose: bool) -> Any:
    """Returns a short array that agrees with the facts."""
    return _Array(facts, search, loose).build()


def _find(search: Finder, goal: Goal, loose: bool) -> Any:
    return search.find(tuple(node.plain for node in goal) if loose else goal)


class _Object:
    def __init__(self, facts: Facts, search: Finder, loose: bool) -> None:
        self.search, self.loose = search, loose
        self.least, self.most = logic.size_range(facts)
        self.required: list[Required] = []
        self.fields: list[Fields] = []
        self.entries: list[Entries] = []
        self.absent: set[str] = set()
        self.demands: dict[str, Goal] = {}  # Keys that must be present, with more asked of their values.
        self.to_break: list[Entries] = []
        parts: list[Emits] = []
        for node, wanted in facts.items():
            match node:
                case Required() if wanted:
                    self.required.append(node)
                case Required():
                    self.absent.update(node.names)
                case Fields() if wanted:
                    self.fields.append(node)
                case Fields():
                    [(name, field)] = node.nodes.items()
                    self.demands[name] = (*self.demands.get(name, ()), ~field)
                case Entries():
                    (self.entries if wanted else self.to_break).append(node)
                case Emits():
                    parts.append(node)
        closed = not loose and any(part.closes for part in parts) and not any(part.opens for part in parts)
        self.closed_by = parts if closed else []

    def build(self) -> Any:
        if self.least > self.most or any(name in node.names for node in self.required for name in self.absent):
            return NO_VALUE
        present: dict[str, Goal] = {}
        for name in chain(self.demands, *(node.names for node in self.required)):
            present[name] = self.demands.get(name, ())
            if self._value(name, present[name]) is NO_VALUE:
                return NO_VALUE
        return self._break(present, self.to_break)

    def _value(self, name: str, demands: Goal = ()) -> Any:
        self.search.budget.spend()
        if name in self.absent or not self._emitted(name):
            return NO_VALUE
        goal = [node.nodes[name] for node in self.fields if name in node.nodes]
        goal += [node.node for node in self.entries if node.keys.holds(name)]
        return _find(self.search, (*goal, *demands), self.loose)

    def _emitted(self, name: str) -> bool:
        return not self.closed_by or any(
            name in part.names or any(pattern.holds(name) for pattern in part.patterns) for part in self.closed_by
        )

    def _break(self, present: dict[str, Goal], to_break: list[Entries]) -> Any:
        """Gives each of these constraints an entry that breaks it, trying every kind of key."""
        if len(present) > self.most:
            return NO_VALUE
        if not to_break:
            return self._fill(present)
        rule = to_break[0]
        named = self._named(present)
        fresh = (name for name, _ in self._fresh((rule.keys, logic.other_keys(named, ()))))
        for name in chain(filter(rule.keys.holds, named), fresh):
            demands = (*present.get(name, ()), ~rule.node)
            if self._value(name, demands) is NO_VALUE:
                continue
            if (value := self._break({**present, name: demands}, to_break[1:])) is not NO_VALUE:
                return value
        return NO_VALUE

    def _fill(self, present: dict[str, Goal]) -> Any:
        value = {name: self._value(name, demands) for name, demands in present.items()}
        spare = self._spare(present)
        while len(value) < self.least:
            if (name := next(spare, None)) is None:
                return NO_VALUE
            value[name] = self._value(name)
        return value

    def _spare(self, present: dict[str, Goal]) -> Iterator[str]:
        """Yields every further key that can have a value."""
        named = self._named(present)
        yield from (name for name in named if name not in present and self._value(name) is not NO_VALUE)
        for name, region in self._fresh((logic.other_keys(named, ()),)):
            used = []
            while name is not NO_VALUE and self._value(name) is not NO_VALUE:
                yield name
                used.append(name)
                self.search.budget.spend(len(used) // 4)
                name = self.search.find((*region, ~logic.Scalars(used)))

    def _named(self, present: dict[str, Goal]) -> list[str]:
        declared = sorted(name for part in self.closed_by for name in part.names)
        names = chain(present, *(node.nodes for node in self.fields), declared, sorted(self.absent))
        named = list(dict.fromkeys(names))
        self.search.budget.spend(len(named) // 4)
        return named

    def _fresh(self, keys: Goal) -> Iterator[tuple[str, Goal]]:
        """Yields one key from each region of `keys` that the constraints tell apart, with its region."""
        tests = [node.keys for node in (*self.entries, *self.to_break)]
        if self.closed_by:
            if not (patterns := [pattern for part in self.closed_by for pattern in part.patterns]):
                return
            keys = (*keys, logic.AnyOf(patterns))
        regions: list[tuple[Goal, int]] = [((logic.ONLY["string"], *keys), 0)]
        while regions:
            region, decided = regions.pop()
            if (name := self.search.find(region)) is NO_VALUE:
                continue
            if decided == len(tests):
                yield name, region
            else:
                regions += [((*region, test), decided + 1) for test in (~tests[decided], tests[decided])]


class _Tally(NamedTuple):
    """From `start` on, at least (or at most) `bound` items meet `node`."""

    node: Node
    bound: int
    at_least: bool
    start: int = 0


class _Array:
    def __init__(self, facts: Facts, search: Finder, loose: bool) -> None:
        self.search, self.loose = search, loose
        self.least, self.most = logic.size_range(facts)
        self.items: list[Items] = []
        self.tallies: list[_Tally] = []
        self.unique: set[bool] = set()  # True: the items must all differ. False: two must be equal.
        for node, wanted in facts.items():
            match node:
                case Items() if wanted:
                    self.items.append(node)
                case Items(stop=None):
                    self.tallies.append(_Tally(~node.node, 1, True, node.start))
                case Items():
                    self.items.append(Items(~node.node, node.start, node.stop))
                    self.least = max(self.least, node.start + 1)
                case Contains():
                    self.tallies.append(_Tally(node.node, node.count - (not wanted), wanted))
                case logic.Unique():
                    self.unique.add(wanted)
        # From this index on, all positions are alike.
        self.tail = max([0, *(n.stop or n.start for n in self.items), *(t.start for t in self.tallies)])

    def build(self) -> Any:
        if self.unique == {True, False} or self.least > self.most or any(t.bound < 0 for t in self.tallies):
            return NO_VALUE
        if (goals := self._goals(max(self.least, 2 if False in self.unique else 0))) is None:
            return NO_VALUE
        if not self.unique:
            return [self._find(goal) for goal in goals]
        value = self._distinct(goals) if True in self.unique else self._repeating(len(goals))
        if value is NO_VALUE and (self.tallies or (self.tail and True in self.unique)):
            self.search.gaps.append("uniqueItems can't be compared together with these rules for items")
        return value

    def _find(self, goal: Goal) -> Any:
        return _find(self.search, goal, self.loose)

    def _goals(self, least: int) -> list[Goal] | None:
        """Returns what each item must meet in a shortest array, found breadth first over the tallies' counts."""
        queue: deque[tuple[int, tuple[int, ...], Any]] = deque([(0, (0,) * len(self.tallies), None)])
        seen = set()
        while queue:
            length, counts, trail = queue.popleft()
            done = all(n >= t.bound for t, n in zip(self.tallies, counts, strict=True) if t.at_least)
            if done and least <= length <= self.most:
                goals = []
                while trail:
                    goal, trail = trail
                    goals.append(goal)
                return goals[::-1]
            if length >= self.most:
                continue
            self.search.budget.spend(1 + len(self.items) // 8)
            base = [n.node for n in self.items if n.start <= length and (n.stop is None or length < n.stop)]
            for moves in product(*(_moves(t, n, length) for t, n in zip(self.tallies, counts, strict=True))):
                self.search.budget.spend()
                goal = (*base, *(node for nodes, _ in moves for node in nodes))
                state = (min(length + 1, max(least, self.tail)), tuple(count for _, count in moves))
                if state not in seen and self._find(goal) is not NO_VALUE:
                    seen.add(state)
                    queue.append((length + 1, state[1], (goal, trail)))
        return None

    def _distinct(self, goals: list[Goal]) -> Any:
        values: list[Any] = []
        for goal in goals:
            self.search.budget.spend(len(values) // 4)
            values.append(self._find((*goal, ~logic.one_of_values(values)) if values else goal))
            if values[-1] is NO_VALUE:
                return NO_VALUE
        return values

    def _repeating(self, shortest: int) -> Any:
        for length in range(shortest, max(shortest, self.tail) + 3):
            goals = self._goals(length) or []
            for first, second in combinations(range(len(goals)), 2):
                if (twin := self._find(goals[first] + goals[second])) is not NO_VALUE:
                    return [twin if at in (first, second) else self._find(g) for at, g in enumerate(goals)]
        return NO_VALUE


def _moves(tally: _Tally, count: int, index: int) -> list[tuple[Goal, int]]:
    """Returns what the item at `index` may be asked for the tally's sake, each with the count that follows."""
    has_room = count < tally.bound and index >= tally.start
    if tally.at_least:
        return [((tally.node,), count + 1), ((), count)] if has_room else [((), count)]
    return [((~tally.node,), count), ((), count + 1)] if has_room else [((~tally.node,), count)]
