"""`anyOf` and `oneOf`. Where a constant tells the branches apart, they are not compared in pairs."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from backstay.compat.logic import AllOf, AnyOf, Fields, Node, OneOf, Scalars, json_key

_FEW_BRANCHES = 8


class Branch(NamedTuple):
    node: Node
    # The scalars that it is limited to, if it is.
    values: list[Any] | None
    # If it admits only objects: the required keys that are limited to some scalars.
    tags: Mapping[str, list[Any]]


def union(branches: Sequence[Branch], exclusive: bool) -> Node:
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
        """How a value that meets the union could fail it: by breaking its branch, or with another tag."""
        branch = self.by_tag[json_key(value[self.name])]
        same_tag = Fields({self.name: Scalars(branch.tags[self.name])})
        yield AllOf((same_tag, ~branch.node))
        # A new node, because the search takes each node into account only once.
        yield AllOf((~same_tag, ~Tagged(self.nodes, self.name, self.by_tag)))
