"""The mixes of two releases: which were evaluated, which can't work, and which nobody has tried."""

from typing import Any, Literal

from backstay.control.known_good import check_evals, eval_results
from backstay.control.mixes.hazards import prompt_hazards
from backstay.core.change_sets import Changes, as_bits, members
from backstay.core.mixes import Conflict, changed_components, is_named, structural_conflicts
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.engine.catalog import Catalog
from backstay.engine.operations import Context, Role, operation
from backstay.store import releases
from backstay.store.transaction import Transaction

MOST_LISTED = 4096

MixVerdict = Literal["passed", "failed", "incompatible", "untested"]


class ReleasePair(Record, frozen=True):
    """Two releases. In a set of changes, bit `i` says that component `i` is the second's."""

    first: str
    second: str
    components: list[str]
    """Those that differ."""
    conflicts: list[Conflict]
    hazards: list[Conflict]
    """Like conflicts, but short of proof."""

    def sides(self, conflict: Conflict, components: list[str]) -> tuple[int, int]:
        """The components that the conflict needs from the second release, and from the first."""
        one, other = as_bits(conflict.first_components, components), as_bits(conflict.second_components, components)
        return (one, other) if conflict.first == self.second else (other, one)

    def changes(self, components: list[str], *, avoid_hazards: bool = False) -> Changes:
        ties = self.conflicts + self.hazards if avoid_hazards else self.conflicts
        return Changes(len(components), [self.sides(tie, components) for tie in ties])

    def sources(self, changes: int, components: list[str]) -> dict[str, str]:
        return {name: self.second if changes >> index & 1 else self.first for index, name in enumerate(components)}


class Mix(Record, frozen=True):
    components: dict[str, str]
    """Each component that differs, and the release that it comes from."""
    verdict: MixVerdict
    release: str | None
    """The stored release that is this mix."""
    reason: str | None = None
    """The eval's result, the conflict, or a hazard."""
    witness: Any = None


class Matrix(ReleasePair, frozen=True):
    independent: list[str]
    """They differ too, but are left out of the mixes."""
    total: int
    passed: int
    failed: int
    incompatible: int | None
    """None if the conflicts are too tangled to count."""
    mixes: list[Mix]
    """All of them, or past `MOST_LISTED` only those that are stored releases."""


@operation(Role.VIEWER)
def matrix(context: Context, first: str, second: str) -> Matrix:
    """Every combination of the components in which two releases differ, with what is known of it."""
    with context.read() as tx:
        pair, stored = pair_of(tx, context.catalog, first, second)
        contracts = [context.catalog.release(tx, name).spec.contract for name in (first, second)]
        independent = _independent(pair, [name for contract in contracts for name in contract.independent])
        components = [name for name in pair.components if name not in independent]
        known = _known(tx, context.catalog, pair, stored, components)
    conflicts, hazards = (
        [(*pair.sides(one, components), one) for one in ones] for ones in (pair.conflicts, pair.hazards)
    )

    def first_met(changes: int, among: list[tuple[int, int, Conflict]]) -> Conflict | None:
        return next((one for taken, kept, one in among if _meets(changes, taken, kept)), None)

    def row(changes: int) -> Mix:
        found = known.get(changes)
        if found and found.verdict != "untested":
            return found
        conflict = first_met(changes, conflicts)
        cause = conflict or first_met(changes, hazards)
        verdict: MixVerdict = "incompatible" if conflict else "untested"
        sources = pair.sources(changes, components)
        reason, witness = (cause.reason, cause.witness) if cause else (None, None)
        return Mix(sources, verdict, found.release if found else None, reason, witness)

    total = 1 << len(components)
    evaluated = {changes: found.verdict for changes, found in known.items() if found.verdict != "untested"}
    closed = pair.changes(components).count_closed()
    overruled = sum(first_met(changes, conflicts) is not None for changes in evaluated)
    passed = sum(verdict == "passed" for verdict in evaluated.values())
    return Matrix(
        pair.first,
        pair.second,
        components,
        pair.conflicts,
        pair.hazards,
        independent,
        total,
        passed,
        len(evaluated) - passed,
        None if closed is None else total - closed - overruled,
        [row(changes) for changes in (range(total) if total <= MOST_LISTED else sorted(known))],
    )


def pair_of(tx: Transaction, catalog: Catalog, first: str, second: str) -> tuple[ReleasePair, dict[int, Release]]:
    """With the stored releases that are mixes of the two, by their changes."""
    ours, theirs = catalog.release(tx, first), catalog.release(tx, second)
    components = changed_components(ours.spec, theirs.spec)
    conflicts = [*structural_conflicts(ours.id, ours.spec, theirs.id, theirs.spec)]
    hazards = [*prompt_hazards(tx, ours, theirs), *prompt_hazards(tx, theirs, ours)]
    pair = ReleasePair(ours.id, theirs.id, components, conflicts, hazards)
    return pair, _stored_mixes(tx, catalog, pair)


def _meets(changes: int, taken: int, kept: int) -> bool:
    return bool(changes & taken and ~changes & kept)


def _independent(pair: ReleasePair, declared: list[str]) -> list[str]:
    """A declaration doesn't hide a conflict, nor a call that a tool rejects."""
    ties = pair.conflicts + [hazard for hazard in pair.hazards if hazard.witness is not None]
    bound = {name for one in ties for name in (*one.first_components, *one.second_components)}
    return [name for name in pair.components if is_named(name, declared) and name not in bound]


def _stored_mixes(tx: Transaction, catalog: Catalog, pair: ReleasePair) -> dict[int, Release]:
    """The releases whose every component is that of one of the two."""
    ours, theirs = (catalog.release(tx, name).spec.component_digests() for name in (pair.first, pair.second))
    found = {}
    for row in releases.every(tx):
        release = catalog.release(tx, row.id)
        digests = release.spec.component_digests()
        if all(digests.get(name) in (ours.get(name), theirs.get(name)) for name in digests | ours | theirs):
            taken = [name for name in pair.components if digests.get(name) == theirs.get(name)]
            found[as_bits(taken, pair.components)] = release
    return found


def _known(
    tx: Transaction, catalog: Catalog, pair: ReleasePair, stored: dict[int, Release], components: list[str]
) -> dict[int, Mix]:
    """Stored mixes that differ only in independent components share a row, and a pass of any is its pass."""
    thresholds = catalog.snapshot(tx).policy.evals
    rank = ["untested", "failed", "passed"].index
    known: dict[int, Mix] = {}
    for every, release in stored.items():
        changes = as_bits((pair.components[index] for index in members(every)), components)
        found = Mix(pair.sources(changes, components), "untested", release.id)
        if eval_results(tx, release.digest):
            check = check_evals(tx, release, thresholds)
            found = Mix(found.components, "failed" if check.blocks else "passed", release.id, check.detail)
        known[changes] = max(known.get(changes, found), found, key=lambda one: rank(one.verdict))
    return known
