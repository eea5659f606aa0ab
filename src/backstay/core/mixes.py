"""How releases differ, and the mixes that can be made of their components.

For counting mixes and searching them for a regression, a set of changes is an integer whose bit `i` says that change
`i` is made. A set is *closed* if it has all that its changes need, and only a closed set can work.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping
from functools import reduce
from operator import or_
from typing import Any

from backstay.core.canonical import digest_bytes, digest_value
from backstay.core.record import Record
from backstay.core.release import Contract, EntryPoint, Prompt, Spec, Tool
from backstay.core.values import encode

GROUPS = ("models", "prompts", "tools")

_MOST_COUNTING_STEPS = 100_000

CauseSearch = Generator[int, bool, int]
"""Yields a set to try, is sent whether it fails, and returns the set that it found."""


def changed_components(before: Spec, after: Spec) -> list[str]:
    """Returns the components whose digests differ, or that only one of the two specs has."""
    old, new = before.components(), after.components()
    return [name for name in new | old if _differ(old.get(name), new.get(name))]


def _differ(one: object, other: object) -> bool:
    # Encoding is far quicker than a digest, and most components are spelt alike. `==` would take 1 for true.
    return encode(one) != encode(other) and digest_value(one) != digest_value(other)


def widenings(before: Spec, after: Spec) -> list[str]:
    """Describes each thing that the later release may do and the earlier could not."""
    found = []
    for name, tool in after.tools.items():
        if name not in before.tools:
            found.append(f"a new {tool.effect} tool, {name}")
        found += (f"{name} {change}" for change in _of_tool(before.tools.get(name), tool))
        has_own_timeout = name in before.tools and (tool.timeout or before.tools[name].timeout)
        if has_own_timeout and after.timeout_of(name) > before.timeout_of(name):
            found.append(f"{name} may take {after.timeout_of(name):g} s, up from {before.timeout_of(name):g} s")
    for limit in ("timeout", "retries", "queue"):
        old, new = getattr(before.limits, limit), getattr(after.limits, limit)
        if new > old:
            found.append(f"limits.{limit} rises from {old:g} to {new:g}")
    if before.environment.network not in (None, after.environment.network) and after.environment.network != "none":
        found.append(f"the network goes from {before.environment.network} to {after.environment.network or 'unstated'}")
    return found


def _of_tool(before: Tool | None, after: Tool) -> Iterator[str]:
    old = before or Tool(after.schema)
    yield from (f"reaches {host}" for host in after.destinations if host not in old.destinations)
    for credential, scopes in after.credentials.items():
        if credential not in old.credentials:
            yield f"uses {credential}" + (f" ({', '.join(scopes)})" if scopes else "")
        else:
            yield from (
                f"uses {credential} with {scope}" for scope in scopes if scope not in old.credentials[credential]
            )
    if before is None:
        return
    if before.effect != after.effect:
        yield "becomes a write" if after.effect == "write" else "becomes a read, which no halt stops"
    if before.approval and not after.approval:
        yield "no longer needs approval"
    if after.idempotent and not before.idempotent:
        yield "may now be resent"
    if before.key and not after.key:
        yield "loses its business key"
    if before.compensate and not after.compensate:
        yield "becomes irreversible"


class Conflict(Record, frozen=True):
    """Components of two releases that don't work together: no mix may take one from each list."""

    first: str
    first_components: list[str]
    second: str
    second_components: list[str]
    reason: str
    witness: Any = None
    """A call that the tool rejects, made from the schemas."""
    call: str | None = None
    """A recorded intent that the tool would reject."""


def mix(base: Spec, sources: Mapping[str, Spec]) -> Spec:
    """Returns `base` with each named component as its source has it. One that its source lacks is left out."""
    parts = base.components()
    for name, source in sources.items():
        group, _, member = name.partition(".")
        parts[name] = getattr(source, group).get(member) if member else getattr(source, name)
    fields: dict[str, Any] = {group: {} for group in GROUPS}
    for name, part in parts.items():
        group, _, member = name.partition(".")
        if not member:
            fields[name] = part
        elif part is not None:
            fields[group][member] = part
    return Spec(agent=base.agent, **fields)


def is_named(component: str, names: list[str]) -> bool:
    """Says whether the names include the component, or its group: `models`, `prompts` or `tools`."""
    return component in names or component.partition(".")[0] in names


def structural_conflicts(first: str, ours: Spec, second: str, theirs: Spec) -> Iterator[Conflict]:
    """Yields the components of two releases that can't share a folder or an environment."""
    our_claims, their_claims = _claims(ours), _claims(theirs)
    for thing in sorted(our_claims.keys() & their_claims.keys()):
        (our_version, we_claim), (their_version, they_claim) = our_claims[thing], their_claims[thing]
        if our_version != their_version and len({*we_claim, *they_claim}) > 1:
            reason = f"they need different versions of {thing}"
            yield Conflict(first, we_claim, second, they_claim, reason)
    for (owner, spec), (other, other_spec) in (((first, ours), (second, theirs)), ((second, theirs), (first, ours))):
        lacking = set(spec.contract.independent) - {*other_spec.components(), *GROUPS}
        for name in sorted(lacking):
            yield Conflict(owner, ["contract"], other, [name], f"{owner}'s contract names {name}, which {other} lacks")
        if not spec.model.id and (
            python := [f"tools.{name}" for name, tool in other_spec.tools.items() if tool.python]
        ):
            yield Conflict(owner, ["model"], other, python, f"a Python tool needs a model, and {owner} names none")


def _claims(spec: Spec) -> dict[str, tuple[str, list[str]]]:
    """Returns, by file or package, the version that the release has and the components that hold it."""
    claims: dict[str, tuple[str, list[str]]] = {}
    for name, part in spec.components().items():
        for thing, version in _held_by(name, part).items():
            claims.setdefault(thing, (version, []))[1].append(name)
    return claims


def _held_by(name: str, part: Any) -> dict[str, str]:
    if isinstance(part, Prompt):
        return {part.path: digest_bytes(part.text.encode())}
    if isinstance(part, Tool):
        return part.code | _schema_files(part) | _packages(part.packages)
    if isinstance(part, EntryPoint):
        return part.code | _packages(part.packages)
    if isinstance(part, Contract):
        return part.code | _schema_files(part.state, part.queue)
    if name == "runtime":
        return _packages(part.packages)
    return dict(part) if name == "files" else {}


def _schema_files(*owners: Any) -> dict[str, str]:
    return {owner.schema_path: digest_value(owner.schema) for owner in owners if owner.schema_path}


def _packages(pins: list[str]) -> dict[str, str]:
    return {f"the package {pin.partition('==')[0]}": pin for pin in pins}


def as_bits(chosen: Iterable[str], every: list[str]) -> int:
    """Returns the set of the chosen changes, where `every` lists all changes in order."""
    names = set(chosen)
    return sum(1 << index for index, name in enumerate(every) if name in names)


def members(changes: int) -> Iterator[int]:
    """Yields the index of each change in a set."""
    while changes:
        lowest = changes & -changes
        yield lowest.bit_length() - 1
        changes ^= lowest


class _TooTangled(Exception):
    pass


class Changes:
    """The changes between two releases, and which of them need which."""

    def __init__(self, count: int, needs: Iterable[tuple[int, int]]) -> None:
        """Each of `needs` is two sets: any change of the first needs every change of the second."""
        self.all = (1 << count) - 1
        self._needs = [1 << index for index in range(count)]
        for dependants, needed in needs:
            for index in members(dependants):
                self._needs[index] |= needed
        for via in range(count):
            if (further := self._needs[via]) != 1 << via:
                self._needs = [found | further if found >> via & 1 else found for found in self._needs]
        self._needed_by = [0] * count
        for index, needed in enumerate(self._needs):
            for other in members(needed):
                self._needed_by[other] |= 1 << index

    def without(self, changes: int) -> int:
        """Returns the largest closed set that has none of these changes."""
        return self.all & ~reduce(or_, (self._needed_by[index] for index in members(changes)), 0)

    def count_closed(self) -> int | None:
        """Counts the closed sets without listing them. It returns None if that would take too long."""
        self._steps = 0
        try:
            return self._count(self.all)
        except (_TooTangled, RecursionError):
            return None

    def _count(self, undecided: int) -> int:
        total = 1
        while undecided:
            group = self._group(undecided)
            pivot = max(members(group), key=lambda index: (self._related(index) & group).bit_count())
            total *= self._count(group & ~self._needs[pivot]) + self._count(group & ~self._needed_by[pivot])
            undecided &= ~group
        return total

    def _related(self, index: int) -> int:
        return self._needs[index] | self._needed_by[index]

    def _group(self, among: int) -> int:
        """Returns the first of these changes, with those that needs connect it to."""
        group = added = among & -among
        while added:
            added = reduce(or_, map(self._related, members(added))) & among & ~group
            group |= added
        self._steps += group.bit_count()
        if self._steps > _MOST_COUNTING_STEPS:
            raise _TooTangled
        return group

    def find_cause(self, within: int | None = None) -> CauseSearch:
        """Searches for a smallest closed set that fails, given that the empty set passes and all (or `within`) fail.

        It assumes that adding changes to a set that fails doesn't mend it. It may yield a set twice.
        """
        failing = self.all if within is None else within
        cause = blamed = yield from self._minimal(failing)
        # A smaller cause would be missed if this one merely came first.
        while cause.bit_count() > 1 and (rest := failing & self.without(blamed)) and (yield rest):
            other = yield from self._minimal(rest)
            cause, blamed = min(cause, other, key=int.bit_count), blamed | other
        return cause

    def _minimal(self, failing: int) -> CauseSearch:
        """Bisects an order of the changes to find the last one that the failure needs, then repeats for the rest."""
        order = sorted({self._needs[index] for index in members(failing)}, key=lambda unit: (unit.bit_count(), unit))
        cause = 0
        while True:
            passes_with, fails_with = 0, len(order)
            while fails_with - passes_with > 1:
                middle = (passes_with + fails_with) // 2
                if (yield reduce(or_, order[:middle], cause)):
                    fails_with = middle
                else:
                    passes_with = middle
            cause |= order[fails_with - 1]
            order = [unit for unit in order[: fails_with - 1] if unit & ~cause]
            if not order or (yield cause):
                return cause
