"""Finds whether a release can read the saved state and queued work that it would get. It runs none of its code."""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from msgspec.structs import replace

from backstay.core.checks import Check
from backstay.core.record import Record
from backstay.core.release import InFlight, Release, Spec
from backstay.core.runs import RunStatus
from backstay.core.snapshot import Stage
from backstay.core.stored import KINDS, NOUNS, PROVES_NOTHING, FormatCheck, RecordKind, format_of, stamp_of
from backstay.core.values import to_text
from backstay.core.wording import plural
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Context
from backstay.store import events, rehearsals, releases, snapshots
from backstay.store.transaction import Transaction

Readability = Literal["unreadable", "unread", "converted", "restarted"]
"""`unread` still awaits the reader or a bridge. `restarted` is a state that its bridge declined."""
Fate = Literal["read", "drained", "finished", "parked"]
"""Whether the release will be handed the record, and if not, why."""

_EXAMPLES = 3
COMPATIBILITY_GATE = "compatibility"
FRESH_SECONDS = 900
"""State outside Backstay changes unseen, so a check of it counts only this long."""
_CheckStatus = Literal["passed", "failed", "warning"]


class ExampleRecord(Record, frozen=True):
    """One record that a release does not simply read, and why."""

    kind: RecordKind
    run: str
    writer: str
    reason: str

    def __str__(self) -> str:
        return f"the {NOUNS[self.kind]} of run {self.run}, written by {self.writer}: {self.reason}"


class RecordGroup(Record, frozen=True):
    """Records that the release does not simply read."""

    verdict: Readability
    fate: Fate
    count: int
    examples: list[ExampleRecord]


class _Look(NamedTuple):
    began: float
    circumstances: object


class Survey:
    """The records that a release does not simply read.

    It can look again at some runs, so that only the latest writes need looking at under the lock.
    """

    def __init__(self, catalog: Catalog, target: Release, mode: InFlight, *, audit: bool = False) -> None:
        """An active target is handed only the work of the releases that it supersedes. An `audit` covers all."""
        self.target = target
        self._catalog = catalog
        self._mode = mode
        self._audit = audit
        self._found: dict[RecordKind, dict[str, tuple[Readability, Fate, str]]] = {kind: {} for kind in KINDS}
        self._examples: dict[tuple[Readability, Fate], list[ExampleRecord]] = {}
        self._looked: _Look | None = None

    def look_ahead(self, context: Context) -> "Survey":
        """Looks at every record without the lock, which leaves little for `refresh` to do."""
        began = settled_time(context)
        with context.read() as tx:
            self._looked = _Look(began, _circumstances(tx))
            return self.look(tx)

    def refresh(self, tx: Transaction) -> "Survey":
        """Looks again, and only at what was written since `look_ahead` if nothing else has changed."""
        if self._looked and self._looked.circumstances == _circumstances(tx):
            return self.look(tx, rehearsals.touched_since(tx, self._looked.began))
        return self.look(tx)

    def look(self, tx: Transaction, runs: Collection[str] | None = None) -> "Survey":
        """Looks at the records of these runs, or of all."""
        stages = {row.id: row.stage for row in releases.live(tx)}
        self._only_superseded = stages.pop(self.target.id, None) == Stage.ACTIVE and not self._audit
        self._superseded = set(stages)
        self._continues = rehearsals.has_continued(tx)
        if runs is None:
            self._found, self._examples = {kind: {} for kind in KINDS}, {}
        else:
            for found in self._found.values():
                for run in runs:
                    found.pop(run, None)
            for examples in self._examples.values():
                examples[:] = [example for example in examples if example.run not in runs]
        for kind in KINDS:
            self._look_at(tx, kind, runs)
        return self

    def _look_at(self, tx: Transaction, kind: RecordKind, runs: Collection[str] | None) -> None:
        target, found = self.target.id, self._found[kind]
        declared = FormatCheck(target, format_of(self.target.spec, kind))
        needs_body = writers_to_check(tx, self._catalog, declared, kind)
        if not needs_body:
            return
        bridged = {bridge.version for bridge in rehearsals.bridges_in_use(tx, target) if bridge.kind == kind}
        rehearsed = rehearsals.rehearsed(tx, target)
        read_until = (rehearsed.read_until if rehearsed else 0.0) if declared.format.reader else float("inf")
        for row in rehearsals.walk(tx, kind, target, bodies=any(needs_body.values()), runs=runs):
            run, bound_to, status, writer, version, revision, at, body, stamp, said, bridge, reason = row
            if writer not in needs_body or (fate := self._fate(kind, bound_to, status)) is None:
                continue
            verdict: Readability
            if stamp is None or stamp != stamp_of(writer, revision, at):
                said = bridge = None
                body = (body or rehearsals.body(tx, kind, run)) if needs_body[writer] else None
                reason = declared.problem(version, body)
            if said == "converted":
                verdict, reason = "converted", f"bridge {bridge} converts it"
            elif said == "declined" and kind == "state":
                verdict = "restarted"
            elif reason and bridge is None and version in bridged:
                verdict, reason = "unread", f"{reason}; its bridge has not been run on it"
            elif reason:
                verdict = "unreadable"
            elif at >= read_until:
                verdict, reason = "unread", f"the reader of {target} has not been run on it"
            else:
                continue
            found[run] = (verdict, fate, status)
            if len(examples := self._examples.setdefault((verdict, fate), [])) < _EXAMPLES:
                examples.append(ExampleRecord(kind, run, writer, reason))

    def _fate(self, kind: RecordKind, bound_to: str, status: str) -> Fate | None:
        superseded = bound_to in self._superseded
        if self._only_superseded and not superseded:
            return None
        if status == "FINISHED":
            # Any run may be continued. But a drain itself leaves finished runs behind, and done work is in no queue.
            is_given_up = kind == "queue" or (self._mode == "drain" and not self._audit)
            return "finished" if is_given_up and not self._continues else "read"
        if status == "PARKED":
            return "parked"
        if superseded and self._mode == "cancel":
            return None
        return "drained" if superseded and self._mode == "drain" and status != RunStatus.REPLAN_REQUIRED else "read"

    def groups(self) -> list[RecordGroup]:
        """Returns what it found, counted by verdict and fate."""
        counts = Counter(entry[:2] for found in self._found.values() for entry in found.values())
        return [RecordGroup(*key, count, self._examples.get(key, [])) for key, count in sorted(counts.items())]

    def could_drain(self) -> bool:
        """Returns whether a run that stands in the way is one that its present release would still finish."""
        return any(
            fate == "read" and status not in ("FINISHED", "REPLAN_REQUIRED")
            for found in self._found.values()
            for _, fate, status in found.values()
        )

    def runs(self, verdicts: Collection[Readability], *, finished: bool | None = None) -> set[str]:
        """Returns the runs with such a record that the release would be handed: all, the finished or the unfinished."""
        return {
            run
            for found in self._found.values()
            for run, (verdict, fate, status) in found.items()
            if verdict in verdicts and fate == "read" and finished in (None, status == "FINISHED")
        }


def settled_time(context: Context) -> float:
    """Returns a time that is later than that of every committed record, and earlier than that of any other."""
    with context.write() as tx:
        # SQLite's clock counts milliseconds, and a record of this same one would count as unread.
        time.sleep(0.002)
        return tx.now


def _circumstances(tx: Transaction) -> object:
    """Returns what can change the verdict on a record that nobody has touched."""
    return (
        [(row.id, row.stage) for row in releases.live(tx)],
        rehearsals.bridges_in_use(tx),
        rehearsals.has_continued(tx),
    )


def audit(tx: Transaction, catalog: Catalog, target: Release) -> Survey:
    """Surveys all that the release would be handed. If it is already active, the other live ones keep their work."""
    is_active = find_release(tx, target.id).stage == Stage.ACTIVE
    return Survey(catalog, target, "drain" if is_active else "replan", audit=True).look(tx)


def writers_to_check(tx: Transaction, catalog: Catalog, declared: FormatCheck, kind: str) -> dict[str, bool]:
    """Returns the releases whose records need looking at, each with whether their bodies are needed too."""
    return {
        writer.id: declared.needs_body(written)
        for writer in _ever_live(tx, catalog)
        if writer.id != declared.release and not declared.vouches_for(written := format_of(writer.spec, kind))
    }


def _ever_live(tx: Transaction, catalog: Catalog) -> Iterator[Release]:
    return (catalog.release(tx, row.id) for row in releases.every(tx) if row.stage != Stage.CANDIDATE)


def has_outside_checks(spec: Spec) -> bool:
    """Returns whether a release has checks of state that lives outside Backstay."""
    return bool(spec.contract.checks or spec.runtime.check)


def survey_forward(catalog: Catalog, release: Release) -> Survey:
    """Returns an empty survey for a promotion. A canary is held to what the release will need once it is active."""
    return Survey(catalog, release, release.spec.contract.in_flight)


def check_forward(tx: Transaction, catalog: Catalog, survey: Survey) -> list[Check]:
    """Returns the verdict of a promotion's compatibility gate."""
    release, groups = survey.target, survey.refresh(tx).groups()
    # Busy workers always save something after the rehearsal. Those records are read when their runs are entered.
    rehearsed = rehearsals.rehearsed(tx, release.id)
    lenient = bool(rehearsed and tx.now - rehearsed.read_until < FRESH_SECONDS)
    or_drains = ", or that has `in_flight: drain`" if survey.could_drain() else ""
    ways = [
        f"Set those runs aside: `backstay runs park --unreadable-by {release.id} --reason TEXT`.",
        f"Or make a release that reads them{or_drains}.",
    ]
    checks = record_checks(release, groups, ways, unread="warning" if lenient else "failed")
    # Unlike the target of a rollback, a candidate can still be mended.
    checks += [
        replace(check, status="failed") if PROVES_NOTHING in check.detail and check.name.startswith("check ") else check
        for check in rehearsal_checks(tx, release)
    ]
    if (active := _active(tx, catalog)) and active.id != release.id:
        fix = "A rollback will need a drain, a bridge, a restored snapshot or --park."
        checks += [Check("state", "warning", gap, fix) for gap in future_gaps(release, active)]
    named = [
        check if check.name == "state" else replace(check, detail=f"{check.name}: {check.detail}") for check in checks
    ]
    gaps = [check for check in named if check.status != "passed"]
    passed = Check(COMPATIBILITY_GATE, "passed", "\n".join(check.detail for check in named))
    # The ledger names what was waived, and that is never the whole gate.
    return [check if check.status == "waived" else replace(check, name=COMPATIBILITY_GATE) for check in gaps] or [
        passed
    ]


def snapshot_if_format_changes(tx: Transaction, catalog: Catalog, release: Release) -> None:
    """Takes a snapshot before a release that changes the state version first goes live. Call it before any change."""
    active = _active(tx, catalog)
    if active is None or any(row.id == release.id for row in releases.live(tx)):
        return
    before, after = active.spec.contract.state.writes, release.spec.contract.state.writes
    if before != after:
        taken = snapshots.take(tx, "promotion", f"before {release.id} took the state from version {before} to {after}")
        events.record(tx, "state_snapshot", snapshot=taken.id, states=taken.states, reason=taken.reason)


def _active(tx: Transaction, catalog: Catalog) -> Release | None:
    return next((catalog.release(tx, row.id) for row in releases.live(tx) if row.stage == Stage.ACTIVE), None)


def future_gaps(writer: Release, reader: Release) -> Iterator[str]:
    """Yields what the writer may yet store that the reader's contract rules out."""
    for kind in KINDS:
        writes, reads = format_of(writer.spec, kind), format_of(reader.spec, kind)
        declared, record = FormatCheck(reader.id, reads), f"a {NOUNS[kind]} that {reader.id} can't read"
        if problem := declared.problem(writes.writes, None):
            yield f"{writer.id} writes {record}: {problem}"
        elif declared.needs_body(writes):
            from backstay.compat import check_schemas

            found = check_schemas(True if writes.schema is None else writes.schema, reads.schema)
            if found.verdict == "incompatible":
                yield f"{writer.id} may write {record}, such as {to_text(found.witness)[:200]}"
            elif found.verdict == "undecided":
                yield f"{writer.id} may write {record}. {found.reason}"


def rehearsal_checks(tx: Transaction, target: Release) -> list[Check]:
    """Returns what the release's own code said in its latest rehearsal."""
    rehearsed = rehearsals.rehearsed(tx, target.id)
    if rehearsed and tx.now - rehearsed.checked_at < FRESH_SECONDS:
        return rehearsed.checks
    if has_outside_checks(target.spec):
        detail = f"the checks of {target.id} have not been run in the last {FRESH_SECONDS // 60} minutes"
        return [Check("rehearsal", "failed", detail, f"Run `backstay rehearse {target.id}`.")]
    return []


def record_checks(
    target: Release,
    groups: list[RecordGroup],
    ways: list[str],
    *,
    unread: _CheckStatus,
    unreadable: _CheckStatus = "failed",
) -> list[Check]:
    """Returns a check for each group of records, with examples. `ways` are the fixes to offer, besides a bridge."""
    checks = []
    for group in groups:
        if group.fate == "parked" or (group.fate != "read" and group.verdict != "unreadable"):
            continue
        count = plural(group.count, "record")
        bridge = dict.fromkeys(
            f"Convert them: `backstay bridge add MODULE:FUNCTION --{example.kind} --from {example.writer} "
            f"--to {target.id}`."
            for example in group.examples
        )
        status: _CheckStatus
        if group.fate == "finished":
            status, fix = "warning", [*bridge]
            lead = f"{target.id} can't read {count} of finished runs, so it will refuse to continue them"
        elif group.fate == "drained":
            status, fix = "warning", [*bridge]
            lead = f"{target.id} can't read {count} of draining runs, so it will refuse any that outlasts the drain"
        elif group.verdict == "unreadable":
            status, lead, fix = unreadable, f"{target.id} can't read {count}", [*ways, *bridge]
        elif group.verdict == "unread" and unread == "failed":
            status, lead = unread, f"{count} not rehearsed"
            fix = [f"Run `backstay rehearse {target.id}` where its code loads.", *ways]
        elif group.verdict == "unread":
            status, lead, fix = unread, f"{count} not rehearsed yet; each is checked before it is handed over", []
        elif group.verdict == "restarted":
            status, lead, fix = "warning", f"a bridge declined {count}, so their runs start again with no state", []
        else:
            checks.append(Check("state", "passed", f"{count} converted by a bridge"))
            continue
        checks.append(Check("state", status, "\n".join([lead, *map(str, group.examples)]), "\n".join(fix) or None))
    return checks or [Check("state", "passed", f"{target.id} reads the saved state and queued work that it will get")]
