"""Constraints on a JSON value, to which the keywords of every draft reduce.

Each is a `Node`. The methods that its subclasses override are described there.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import jsonschema_rs

KIND_OF: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
CONTAINERS = ("array", "object")

_FEW_BRANCHES = 8


class Undecided(Exception):
    """The comparison can't go on. The message completes "Undecided, because ..."."""


class StepBudget:
    """The bound on one comparison's work. It counts steps, so an answer never depends on the machine's load."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int = 1) -> None:
        """Counts some steps, and raises `Undecided` once there are too many."""
        self._left -= steps
        if self._left < 0:
            raise Undecided("the comparison reached its step limit")


def json_key(value: Any) -> Hashable:
    """Returns a key that is equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return "object", frozenset((name, json_key(item)) for name, item in value.items())
    if isinstance(value, list):
        return "array", tuple(map(json_key, value))
    return KIND_OF[type(value)], value


def exact(number: float) -> Fraction:
    """Returns a number as the validator takes it: the decimal that was written, or a whole double's exact value."""
    return Fraction(int(number)) if number == int(number) else Fraction(repr(number))


class Node:
    """A constraint. One that has a `kind` is met by every value of another kind."""

    kind: str | None = None
    # No value of any other kind meets it.
    kinds = frozenset(KIND_OF.values())
    # Whether the node, at any depth, says which keys a writer emits.
    emits = False
    _negation: "Node | None" = None

    def holds(self, value: Any) -> bool:
        """Says whether a value of any kind meets the constraint."""
        return (self.kind is not None and KIND_OF[type(value)] != self.kind) or self.test(value)

    def test(self, value: Any) -> bool:
        """Says whether a value of the constraint's own kind meets it."""
        raise NotImplementedError

    def parts(self, wanted: bool) -> "Iterable[Node] | None":
        """Returns the nodes that must all hold for this one to be `wanted`, if it comes down to that."""
        return None

    def options(self, wanted: bool) -> "Iterable[Node] | None":
        """Returns the nodes of which one must hold for this one to be `wanted`, if it comes down to that."""
        return None

    @property
    def plain(self) -> "Node":
        """The constraint as a validator reads it, with no say on what a writer emits."""
        return self

    def __invert__(self) -> "Node":
        if self._negation is None:
            self._negation = Not(self.plain)
        return self._negation


Goal = tuple[Node, ...]


class Not(Node):
    """The value doesn't meet `node`. Write it as `~node`."""

    def __init__(self, node: Node) -> None:
        self.node = self._negation = node

    def holds(self, value: Any) -> bool:
        return not self.node.holds(value)


class Opposite(Node):
    """The negation of a node among values of its kind. Unlike `Not`, it is met by the other kinds."""

    def __init__(self, node: Node) -> None:
        self.node, self.kind = node, node.kind

    def test(self, value: Any) -> bool:
        return not self.node.test(value)

    def parts(self, wanted: bool) -> Iterable[Node]:
        return (~self.node if wanted else self.node,)


class Combination(Node):
    """A constraint that is made of several others."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = tuple(nodes)
        self.emits = any(node.emits for node in self.nodes)

    def negations(self) -> Iterator[Node]:
        """Yields the negation of each of its nodes."""
        return (~node for node in self.nodes)


class AllOf(Combination):
    """The value meets every one of the nodes."""

    def holds(self, value: Any) -> bool:
        return all(node.holds(value) for node in self.nodes)

    def parts(self, wanted: bool) -> Iterable[Node] | None:
        if wanted:
            return self.nodes
        return self.negations() if len(self.nodes) == 1 else None

    def options(self, wanted: bool) -> Iterable[Node] | None:
        return self.negations()


class AnyOf(Combination):
    """The value meets at least one of the nodes."""

    def holds(self, value: Any) -> bool:
        return any(node.holds(value) for node in self.nodes)

    def parts(self, wanted: bool) -> Iterable[Node] | None:
        return None if wanted else self.negations()

    def options(self, wanted: bool) -> Iterable[Node] | None:
        return self.nodes


class OneOf(Combination):
    """The value meets exactly one of the nodes."""

    def holds(self, value: Any) -> bool:
        return sum(node.holds(value) for node in self.nodes) == 1

    def options(self, wanted: bool) -> Iterable[Node] | None:
        return self._exactly_one() if wanted else self._none_or_several()

    def _exactly_one(self) -> Iterator[Node]:
        others = tuple(self.negations())
        for index, node in enumerate(self.nodes):
            yield AllOf((node, *others[:index], *others[index + 1 :]))

    def _none_or_several(self) -> Iterator[Node]:
        yield AllOf(self.negations())
        for index, node in enumerate(self.nodes[:-1]):
            yield AllOf((node, AnyOf(self.nodes[index + 1 :])))


@dataclass(eq=False)
class Kinds(Node):
    """The value has one of these JSON types."""

    kinds: frozenset[str] = Node.kinds

    def holds(self, value: Any) -> bool:
        return KIND_OF[type(value)] in self.kinds


NOTHING = Kinds(frozenset())
ONLY = {kind: Kinds(frozenset([kind])) for kind in KIND_OF.values()}


class Scalars(Node):
    """The value is one of these, none of which is an array or an object."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = {json_key(value): value for value in values}

    def holds(self, value: Any) -> bool:
        return (kind := KIND_OF[type(value)]) not in CONTAINERS and (kind, value) in self.values


@dataclass(eq=False)
class Unknown(Node):
    """A keyword that is not reasoned about. Leaving it out of a search only admits more values."""

    keyword: str
    kind: str | None = None

    @property
    def reason(self) -> str:
        """Why a comparison that depends on it is undecided."""
        return f"{self.keyword} can't be compared"

    def test(self, value: Any) -> bool:
        if self.kind in CONTAINERS:
            return True  # Only steers a search, whose result the validator checks.
        raise Undecided(self.reason)


@dataclass(eq=False)
class AtLeast(Node):
    """A string, array or object has at least this size."""

    size: int
    kind: str | None = None

    def test(self, value: Any) -> bool:
        return len(value) >= self.size


@dataclass(eq=False)
class Above(Node):
    """A number is above `bound` or, if `inclusive`, equal to it."""

    bound: float
    inclusive: bool
    kind = "number"

    def test(self, value: Any) -> bool:
        return bool(value >= self.bound if self.inclusive else value > self.bound)


@dataclass(eq=False)
class MultipleOf(Node):
    """A number is a whole multiple of `step`."""

    step: Fraction
    kind = "number"

    def test(self, value: Any) -> bool:
        return exact(value) % self.step == 0


class TextRule(Node):
    """Keywords that only the validator can test a string against: a pattern, or an encoding."""

    kind = "string"

    def __init__(self, **keywords: str) -> None:
        self.keywords = keywords

    @cached_property
    def _validator(self) -> jsonschema_rs.Validator:
        # Only draft 7 asserts an encoding, but it refuses patterns that later drafts take, such as one with a bare }.
        draft = jsonschema_rs.Draft202012Validator if "pattern" in self.keywords else jsonschema_rs.Draft7Validator
        return draft(self.keywords)

    def test(self, value: Any) -> bool:
        return self._validator.is_valid(value)


def matching(pattern: str) -> Node:
    """Returns the constraint that a string matches a pattern."""
    return TextRule(pattern=pattern)


class Items(Node):
    """Each item from `start` up to `stop` meets `node`."""

    kind = "array"

    def __init__(self, node: Node, start: int, stop: int | None = None) -> None:
        self.node, self.start, self.stop, self.emits = node, start, stop, node.emits

    def test(self, value: Any) -> bool:
        return all(map(self.node.holds, value[self.start : self.stop]))


class Contains(Node):
    """At least `count` items meet `node`."""

    kind = "array"

    def __init__(self, node: Node, count: int) -> None:
        self.node, self.count, self.emits = node, count, node.emits

    def test(self, value: Any) -> bool:
        return sum(map(self.node.holds, value)) >= self.count


class Unique(Node):
    """No two items of an array are equal."""

    kind = "array"

    def test(self, value: Any) -> bool:
        return len(set(map(json_key, value))) == len(value)


class Required(Node):
    """An object has all of these keys."""

    kind = "object"

    def __init__(self, names: Iterable[str]) -> None:
        self.names = dict.fromkeys(names)

    def test(self, value: Any) -> bool:
        return all(name in value for name in self.names)

    def options(self, wanted: bool) -> Iterable[Node] | None:
        return None if wanted or len(self.names) == 1 else (~Required([name]) for name in self.names)


class Fields(Node):
    """Each of these keys that is present has a value that meets its node."""

    kind = "object"

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self.nodes = nodes
        self.emits = any(node.emits for node in nodes.values())

    def test(self, value: Any) -> bool:
        return all(self.nodes[name].holds(item) for name, item in value.items() if name in self.nodes)

    def options(self, wanted: bool) -> Iterable[Node] | None:
        if wanted or len(self.nodes) == 1:
            return None
        return (~Fields({name: node}) for name, node in self.nodes.items())


class Entries(Node):
    """Each key that meets `keys` has a value that meets `node`."""

    kind = "object"

    def __init__(self, keys: Node, node: Node) -> None:
        self.keys, self.node, self.emits = keys, node, node.emits

    def test(self, value: Any) -> bool:
        return all(self.node.holds(item) for name, item in value.items() if self.keys.holds(name))


@dataclass(eq=False)
class Emits(Node):
    """The keys that one part of a writer's schema names.

    An object has only the keys that its parts name, if one of them `closes` it and none `opens` it.
    """

    names: frozenset[str] = frozenset()
    patterns: tuple[Node, ...] = ()
    closes: bool = False
    opens: bool = False
    kind = "object"
    emits = True

    def test(self, value: Any) -> bool:
        return True


def other_keys(names: Iterable[str], patterns: Iterable[Node]) -> Node:
    """Returns the constraint that a key is none of these names, and matches none of these patterns."""
    return ~AnyOf((Scalars(names), *patterns))


def one_of_values(values: Iterable[Any], extra: Goal = ()) -> Node:
    """Returns `enum` as a constraint, with arrays and objects spelled out. Each object also meets `extra`."""
    scalars, spelled = [], []
    for value in values:
        shape: list[Node]
        if isinstance(value, dict):
            fields = {name: one_of_values([item], extra) for name, item in value.items()}
            shape = [Required(value), Fields(fields), *extra]
        elif isinstance(value, list):
            shape = [Items(one_of_values([item], extra), at, at + 1) for at, item in enumerate(value)]
            shape.append(AtLeast(len(value), "array"))
        else:
            scalars.append(value)
            continue
        kind = KIND_OF[type(value)]
        spelled.append(AllOf((ONLY[kind], *shape, at_most(len(value), kind))))
    return AnyOf((Scalars(scalars), *spelled)) if spelled else Scalars(scalars)


def at_most(size: int, kind: str) -> Node:
    """Returns the constraint that a string, array or object has at most this size."""
    return Opposite(AtLeast(size + 1, kind))


def size_range(facts: Mapping[Node, bool]) -> tuple[int, float]:
    """Returns the least and greatest size that the facts allow."""
    sizes = [(node.size, wanted) for node, wanted in facts.items() if isinstance(node, AtLeast)]
    return (
        max((size for size, wanted in sizes if wanted), default=0),
        min((size - 1 for size, wanted in sizes if not wanted), default=float("inf")),
    )


class Branch(NamedTuple):
    """One alternative of a union, with the constants that may tell it from the others."""

    node: Node
    # The scalars that it is limited to, if it is.
    values: list[Any] | None
    # If it admits only objects: the required keys that are limited to some scalars.
    tags: Mapping[str, list[Any]]


def union(branches: Sequence[Branch], exclusive: bool) -> Node:
    """Returns `anyOf` or, if `exclusive`, `oneOf`. Branches that a constant tells apart are not compared in pairs."""
    nodes = [branch.node for branch in branches]
    if all(branch.values is not None for branch in branches):
        met = [v for b in branches for v in Scalars(b.values or ()).values.values() if b.node.holds(v)]
        counts = Counter(map(json_key, met))
        return Scalars(value for value in met if not exclusive or counts[json_key(value)] == 1)
    for name in branches[0].tags:
        if all(name in branch.tags for branch in branches):
            by_tag = {json_key(value): branch for branch in branches for value in branch.tags[name]}
            if len(by_tag) == sum(len(branch.tags[name]) for branch in branches):
                return Tagged(nodes, name, by_tag) if len(nodes) > _FEW_BRANCHES else AnyOf(nodes)
    return OneOf(nodes) if exclusive else AnyOf(nodes)


class Tagged(Node):
    """A union of objects, in which the value of one key picks the only branch that can hold."""

    def __init__(self, nodes: Sequence[Node], name: str, by_tag: Mapping[Hashable, Branch]) -> None:
        self.nodes, self.name, self.by_tag = nodes, name, by_tag
        self.emits = nodes[0].emits

    def holds(self, value: Any) -> bool:
        tagged = isinstance(value, dict) and self.name in value
        branch = self.by_tag.get(json_key(value[self.name])) if tagged else None
        return branch is not None and branch.node.holds(value)

    def options(self, wanted: bool) -> Iterable[Node]:
        return self.nodes

    def ways_out(self, value: Any) -> Iterable[Node]:
        """Yields how a value that meets the union could fail it: by breaking its branch, or with another tag."""
        branch = self.by_tag[json_key(value[self.name])]
        same_tag = Fields({self.name: Scalars(branch.tags[self.name])})
        yield AllOf((same_tag, ~branch.node))
        # A new node, because the search takes each node into account only once.
        yield AllOf((~same_tag, ~Tagged(self.nodes, self.name, self.by_tag)))
