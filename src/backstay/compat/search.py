"""Finds a value that meets a set of constraints, or shows that there is none.

The search holds a set of facts (simple constraints that are true or false) and a list of open choices. It
builds a value from the facts alone, and branches only on a choice that this value gets wrong.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from backstay.compat.logic import CONTAINERS, KIND_OF, Goal, Kinds, Node, Not, Scalars, StepBudget, Tagged, Unknown
from backstay.compat.witnesses import NO_VALUE, find_array, find_number, find_object, find_string

_KINDS = ("string", "number", "boolean", "null", "object", "array")
_FEW_VALUES: dict[str, list[Any]] = {"null": [None], "boolean": [False, True]}


class _Branch(NamedTuple):
    facts: dict[Node, bool]
    choices: list[tuple[Node, bool]]
    assumed: dict[Node, bool]


class WitnessSearch:
    """One search, which remembers the answer for each goal that it has met."""

    def __init__(self, budget: StepBudget) -> None:
        self.budget = budget
        # Why NO_VALUE may not be a proof, and why a value may not be a real one.
        self.gaps: list[str] = []
        self.guesses: list[str] = []
        self._known: dict[frozenset[Node], Any] = {}
        self._empty: list[frozenset[Node]] = []
        self._consulted: set[frozenset[Node]] = set()

    def find(self, goal: Goal) -> Any:
        """Returns a small value that meets every node of the goal, or NO_VALUE."""
        self.budget.spend()
        key = frozenset(goal)
        if key in self._known:
            self._consulted.add(key)
            return self._known[key]
        if any(~node in key for node in goal):
            return NO_VALUE
        # A smallest value for a goal holds no value for the same goal, so inside itself a goal is empty.
        self._known[key] = NO_VALUE
        self._consulted.discard(key)
        known_empty = len(self._empty)
        kinds = Node.kinds.intersection(*(node.kinds for node in goal))
        for kind in filter(kinds.__contains__, _KINDS):
            if (value := self._find_kind(goal, kind)) is not NO_VALUE:
                if key in self._consulted:
                    for stale in self._empty[known_empty:]:
                        del self._known[stale]
                    del self._empty[known_empty:]
                self._known[key] = value
                return value
        self._empty.append(key)
        return NO_VALUE

    def _find_kind(self, goal: Goal, kind: str) -> Any:
        stack = [self._branches(_Branch({}, [], {}), [goal], kind)]
        while stack:
            if (branch := next(stack[-1], None)) is None:
                stack.pop()
                continue
            facts, choices, _ = branch
            if (values := _listed_values(facts, kind)) is not None:
                checks = [check for check in (*facts.items(), *choices) if not isinstance(check[0], Unknown)]
                self.budget.spend(len(values) // 4)
                value = next((v for v in values if all(n.holds(v) == w for n, w in checks)), NO_VALUE)
                if value is NO_VALUE:
                    continue
                return self._guess(value, facts)
            # Until a writer's choices are made it is unknown which keys it emits, so any key may be.
            undeclared = [choice for choice in choices if choice[0].emits] if kind in CONTAINERS else []
            if (value := self._build(facts, kind, loose=bool(undeclared))) is NO_VALUE:
                continue
            self.budget.spend(len(choices))
            wrong = (choice for choice in (*undeclared, *choices) if choice[0].holds(value) != choice[1])
            if (choice := next(wrong, undeclared[0] if undeclared else None)) is None:
                return self._guess(value, facts)
            choices.remove(choice)
            node, wanted = choice
            options = node.ways_out(value) if isinstance(node, Tagged) and not wanted else node.options(wanted)
            stack.append(self._branches(branch, ((option,) for option in options or ()), kind))
        return NO_VALUE

    def _guess(self, value: Any, facts: dict[Node, bool]) -> Any:
        self.guesses += [node.reason for node in facts if isinstance(node, Unknown)]
        return value

    def _build(self, facts: dict[Node, bool], kind: str, loose: bool) -> Any:
        self.budget.spend(len(facts))
        if kind in CONTAINERS:
            return (find_object if kind == "object" else find_array)(facts, self, loose)
        return (find_string if kind == "string" else find_number)(facts, self)

    def _branches(self, parent: _Branch, options: Iterable[Goal], kind: str) -> Iterator[_Branch]:
        for option in options:
            self.budget.spend(1 + len(parent.assumed) // 64)
            branch = _Branch(parent.facts.copy(), parent.choices.copy(), parent.assumed.copy())
            if self._assume(branch, option, kind):
                yield branch

    def _assume(self, branch: _Branch, nodes: Iterable[Node], kind: str) -> bool:
        """Adds the nodes to the branch, and says whether it is still free of plain contradictions."""
        for node in nodes:
            self.budget.spend()
            wanted = not isinstance(node, Not)
            if isinstance(node, Not):
                node = node.node
            if isinstance(node, Kinds):
                possible = (kind in node.kinds) == wanted
            elif kind not in node.kinds:
                possible = not wanted
            elif node.kind not in (None, kind):
                possible = wanted
            elif kind in CONTAINERS and isinstance(node, Scalars):
                possible = not wanted
            elif node in branch.assumed:
                possible = branch.assumed[node] == wanted
            else:
                possible = self._assume_new(branch, node, wanted, kind)
            if not possible:
                return False
        return True

    def _assume_new(self, branch: _Branch, node: Node, wanted: bool, kind: str) -> bool:
        if branch.assumed.setdefault(node.plain, wanted) != wanted:
            return False
        branch.assumed[node] = wanted
        if (parts := node.parts(wanted)) is not None:
            return self._assume(branch, parts, kind)
        if node.options(wanted) is None:
            branch.facts[node] = wanted
        else:
            branch.choices.append((node, wanted))
        return True


def _listed_values(facts: dict[Node, bool], kind: str) -> list[Any] | None:
    """Returns every candidate, where they can be listed."""
    lists = [node.values for node, wanted in facts.items() if wanted and isinstance(node, Scalars)]
    if not lists:
        return _FEW_VALUES.get(kind)
    return [value for value in min(lists, key=len).values() if KIND_OF[type(value)] == kind]
