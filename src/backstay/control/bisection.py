"""Combinations of two releases' components: the matrix of what is known, and the search for a regression's cause."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Literal

import msgspec

from backstay.control.evals import check_evals, check_is_of, eval_results
from backstay.control.prompt_hazards import prompt_hazards
from backstay.control.releases import compose_release
from backstay.core.canonical import digest_value
from backstay.core.errors import InvalidInput, Refused
from backstay.core.evidence import EvalReport, Tally
from backstay.core.mixes import (
    CauseSearch,
    Changes,
    Conflict,
    as_bits,
    changed_components,
    is_named,
    members,
    structural_conflicts,
)
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.values import checked_name
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.store import releases
from backstay.store.transaction import Transaction

MOST_LISTED = 4096

MixVerdict = Literal["passed", "failed", "incompatible", "untested"]
_TRIAL_EVIDENCE = "trial"
"""Not "eval": a narrow or broken command must neither open a gate nor cost a release its known-good."""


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
        """Returns the components that the conflict needs from the second release, and from the first."""
        one, other = as_bits(conflict.first_components, components), as_bits(conflict.second_components, components)
        return (one, other) if conflict.first == self.second else (other, one)

    def changes(self, components: list[str], *, avoid_hazards: bool = False) -> Changes:
        """Returns the sets of changes to these components that have no conflict and, if asked, no hazard."""
        ties = self.conflicts + self.hazards if avoid_hazards else self.conflicts
        return Changes(len(components), [self.sides(tie, components) for tie in ties])

    def sources(self, changes: int, components: list[str]) -> dict[str, str]:
        """Returns the release that each component comes from in a set of changes."""
        return {name: self.second if changes >> index & 1 else self.first for index, name in enumerate(components)}


class Mix(Record, frozen=True):
    """One combination of two releases' components, with what is known of it."""

    components: dict[str, str]
    """Each component that differs, and the release that it comes from."""
    verdict: MixVerdict
    release: str | None
    """The stored release that is this mix."""
    reason: str | None = None
    """The eval's result, the conflict, or a hazard."""
    witness: Any = None


class Matrix(ReleasePair, frozen=True):
    """All the combinations of two releases' components."""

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
        pair, stored = _pair_of(tx, context.catalog, first, second)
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


def _pair_of(tx: Transaction, catalog: Catalog, first: str, second: str) -> tuple[ReleasePair, dict[int, Release]]:
    """Returns how two releases differ, and the stored releases that are mixes of them, by their changes."""
    ours, theirs = catalog.release(tx, first), catalog.release(tx, second)
    components = changed_components(ours.spec, theirs.spec)
    conflicts = [*structural_conflicts(ours.id, ours.spec, theirs.id, theirs.spec)]
    hazards = [*prompt_hazards(tx, ours, theirs), *prompt_hazards(tx, theirs, ours)]
    pair = ReleasePair(ours.id, theirs.id, components, conflicts, hazards)
    return pair, _stored_mixes(tx, catalog, pair)


def _meets(changes: int, taken: int, kept: int) -> bool:
    return bool(changes & taken and ~changes & kept)


def _independent(pair: ReleasePair, declared: list[str]) -> list[str]:
    """Returns the components that are declared independent, less any with a conflict or a call that a tool rejects."""
    ties = pair.conflicts + [hazard for hazard in pair.hazards if hazard.witness is not None]
    bound = {name for one in ties for name in (*one.first_components, *one.second_components)}
    return [name for name in pair.components if is_named(name, declared) and name not in bound]


def _stored_mixes(tx: Transaction, catalog: Catalog, pair: ReleasePair) -> dict[int, Release]:
    """Returns the releases whose every component is that of one of the two."""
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
    """Returns the rows of the stored mixes.

    Stored mixes that differ only in independent components share a row, and a pass of any is its pass.
    """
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


class BisectionTrial(Record, frozen=True):
    """The eval result of one mix."""

    release: str
    changes: list[str]
    """The components that it takes from the bad release."""
    suite: str
    shortfall: str | None
    """None if it passed."""
    source: Literal["ran", "recorded"]


class BisectionStart(Record, frozen=True):
    """What is known before a bisection runs anything."""

    pair: ReleasePair
    recorded: list[BisectionTrial]


class Bisection(Record, frozen=True):
    """The smallest set of changes that makes an eval fail."""

    good: str
    bad: str
    components: list[str]
    """All that differ."""
    cause: list[str]
    release: str
    """The good release with only the cause."""
    bound: list[Conflict]
    """Why some parts of the cause could not be told apart."""
    revert: list[str]
    """The cause, and whatever can't stay without it."""
    runs: int
    trials: list[BisectionTrial]


@operation(Role.VIEWER)
def start_bisection(context: Context, good: str, bad: str, command: str, suite: str | None = None) -> BisectionStart:
    """What differs, and the results that mixes already have of this command's digest or of this suite."""
    with context.read() as tx:
        pair, stored = _pair_of(tx, context.catalog, good, bad)
        thresholds = context.catalog.snapshot(tx).policy.evals
        recorded = [
            BisectionTrial(
                release.id,
                _names(pair, changes),
                result.name,
                msgspec.convert(result.summary, Tally).shortfall(thresholds),
                "recorded",
            )
            for changes, release in stored.items()
            for result in sorted(
                [
                    *eval_results(tx, release.digest).values(),
                    *releases.latest_evidence(tx, release.digest, _TRIAL_EVIDENCE),
                ],
                key=lambda result: result.id,
            )
            if result.name == suite or result.summary.get("command") == command
        ]
    return BisectionStart(pair, recorded)


@operation(Role.CI)
def record_trial(context: Context, release: str, report: EvalReport, command: str) -> str | None:
    """Keep a mix's result for later bisections, and for nothing else. Returns how it falls short, if it does."""
    tally = report.tally()
    summary = msgspec.structs.asdict(tally) | {"command": checked_name(command, "a command's digest")}
    with context.write() as tx:
        check_is_of(report, row := find_release(tx, release))
        releases.add_evidence(tx, row.digest, _TRIAL_EVIDENCE, checked_name(report.suite, "a suite's name"), summary)
        return tally.shortfall(context.catalog.snapshot(tx).policy.evals)


def bisect(
    backend: Backend,
    good: str,
    bad: str,
    command: Sequence[str],
    evaluate: Callable[[str], EvalReport],
    *,
    suite: str | None = None,
    reuse: bool = True,
) -> Iterator[BisectionTrial | Bisection]:
    """Yields each trial, and last the answer. `evaluate` runs the command on a release, as `run_suite` does.

    Each mix that it runs is stored as a candidate with its result, so a search that is stopped loses nothing.
    """
    digest = digest_value([*command, suite])
    start = backend.call(start_bisection, good, bad, digest, suite)
    pair = start.pair
    if not pair.components:
        raise InvalidInput(
            f"{pair.first} and {pair.second} are the same release", hint="Give the good one, then the bad."
        )
    changes = pair.changes(pair.components)
    trials = _TrialRunner(backend, pair, start.recorded if reuse else [], evaluate, digest)
    if not (yield from trials.fails(changes.all)):
        raise Refused(
            f"{pair.second} passes this eval, so it shows no regression",
            hint=f"Add a case that {pair.second} gets wrong. If the result is out of date, add --fresh.",
        )
    # A mix with a hazard may fail for that reason alone, so the search begins with the mixes that have none.
    cautious = pair.changes(pair.components, avoid_hazards=True)
    cause = yield from trials.follow(cautious.find_cause())
    if _ties(pair, pair.hazards, cause):
        part = yield from trials.follow(changes.find_cause(within=cause))
        rest = cause & changes.without(part)
        # If the rest fails as well, both may be failing only for want of each other.
        if part != cause and not (rest and (yield from trials.fails(rest))):
            cause = part
    # The good release is run only if nothing else has passed.
    if not trials.is_cleared(0) and (yield from trials.fails(0)):
        raise Refused(
            f"{pair.first} fails this eval too, so no change between them is the cause",
            hint="Take an earlier release. If the command is at fault, mend it and run this with --fresh.",
        )
    used = list(trials.used.values())
    yield Bisection(
        pair.first,
        pair.second,
        pair.components,
        _names(pair, cause),
        trials.used[cause].release,
        _ties(pair, pair.conflicts + pair.hazards, cause),
        _names(pair, changes.all & ~changes.without(cause)),
        sum(trial.source == "ran" for trial in used),
        used,
    )


def _ties(pair: ReleasePair, among: list[Conflict], changes: int) -> list[Conflict]:
    """Returns the conflicts that have both their sides among these changes."""
    return [one for one in among if all(side & changes for side in pair.sides(one, pair.components))]


class _TrialRunner:
    """Runs the mixes that a search asks for, and remembers their results."""

    def __init__(
        self,
        backend: Backend,
        pair: ReleasePair,
        recorded: list[BisectionTrial],
        evaluate: Callable[[str], EvalReport],
        command: str,
    ) -> None:
        self._backend = backend
        self._pair = pair
        self._evaluate = evaluate
        self._command = command
        self._known = {as_bits(trial.changes, pair.components): trial for trial in recorded}
        self.used: dict[int, BisectionTrial] = {}

    def is_cleared(self, changes: int) -> bool:
        """Returns whether a mix with all these changes and more has passed, and this one isn't known to fail."""
        if changes in self._known:
            return False
        return any(trial.shortfall is None and not changes & ~other for other, trial in self._known.items())

    def follow(self, search: CauseSearch) -> Generator[BisectionTrial, None, int]:
        try:
            candidate = next(search)
            while True:
                candidate = search.send(not self.is_cleared(candidate) and (yield from self.fails(candidate)))
        except StopIteration as end:
            return int(end.value)

    def fails(self, changes: int) -> Generator[BisectionTrial, None, bool]:
        if changes not in self._known:
            self._known[changes] = self._run(changes)
        if changes not in self.used:
            self.used[changes] = self._known[changes]
            yield self.used[changes]
        return self.used[changes].shortfall is not None

    def _run(self, changes: int) -> BisectionTrial:
        pair, names = self._pair, _names(self._pair, changes)
        reason = f"bisecting {pair.first} and {pair.second}"
        release = self._backend.call(compose_release, pair.first, dict.fromkeys(names, pair.second), reason).id
        report = self._evaluate(release)
        shortfall = self._backend.call(record_trial, release, report, self._command)
        return BisectionTrial(release, names, report.suite, shortfall, "ran")


def _names(pair: ReleasePair, changes: int) -> list[str]:
    return [pair.components[index] for index in members(changes)]
