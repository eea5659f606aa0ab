"""Which saved state and queued work a release could read, were it to take over now. It runs none of its code."""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from backstay.core.record import Record
from backstay.core.release import InFlight, Release, Spec
from backstay.core.runs import RunStatus
from backstay.core.snapshot import Stage
from backstay.core.stored import KINDS, NOUNS, Declared, Kind, format_of, stamp_of
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Context
from backstay.store import rehearsals, releases
from backstay.store.transaction import Transaction

Readability = Literal["unreadable", "unread", "converted", "restarted"]
"""`unread` still awaits the reader or a bridge. `restarted` is a state that its bridge declined."""
Fate = Literal["read", "drained", "finished", "parked"]
"""Whether the release will be handed the record, and if not, why."""

_EXAMPLES = 3


class ExampleRecord(Record, frozen=True):
    kind: Kind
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
    """It can look again at some runs, so that only the latest writes need looking at under the lock."""

    def __init__(self, catalog: Catalog, target: Release, mode: InFlight, *, audit: bool = False) -> None:
        """An active target is handed only the work of the releases that it supersedes. An `audit` covers all."""
        self.target = target
        self._catalog = catalog
        self._mode = mode
        self._audit = audit
        self._found: dict[Kind, dict[str, tuple[Readability, Fate, str]]] = {kind: {} for kind in KINDS}
        self._examples: dict[tuple[Readability, Fate], list[ExampleRecord]] = {}
        self._looked: _Look | None = None

    def look_ahead(self, context: Context) -> "Survey":
        """The long look, taken without the lock, which leaves little for `refresh` to do."""
        began = settled_time(context)
        with context.read() as tx:
            self._looked = _Look(began, _circumstances(tx))
            return self.look(tx)

    def refresh(self, tx: Transaction) -> "Survey":
        """Looks again, and only at what was written since the long look if nothing else has changed."""
        if self._looked and self._looked.circumstances == _circumstances(tx):
            return self.look(tx, rehearsals.touched_since(tx, self._looked.began))
        return self.look(tx)

    def look(self, tx: Transaction, runs: Collection[str] | None = None) -> "Survey":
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

    def _look_at(self, tx: Transaction, kind: Kind, runs: Collection[str] | None) -> None:
        target, found = self.target.id, self._found[kind]
        declared = Declared(target, format_of(self.target.spec, kind))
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

    def _fate(self, kind: Kind, bound_to: str, status: str) -> Fate | None:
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
        counts = Counter(entry[:2] for found in self._found.values() for entry in found.values())
        return [RecordGroup(*key, count, self._examples.get(key, [])) for key, count in sorted(counts.items())]

    def could_drain(self) -> bool:
        """Whether a run that stands in the way is one that its present release would still finish."""
        return any(
            fate == "read" and status not in ("FINISHED", "REPLAN_REQUIRED")
            for found in self._found.values()
            for _, fate, status in found.values()
        )

    def runs(self, verdicts: Collection[Readability], *, finished: bool | None = None) -> set[str]:
        """Those with such a record that the release would be handed: all, or only the finished or the unfinished."""
        return {
            run
            for found in self._found.values()
            for run, (verdict, fate, status) in found.items()
            if verdict in verdicts and fate == "read" and finished in (None, status == "FINISHED")
        }


def settled_time(context: Context) -> float:
    """Every record with an earlier time has been committed, and every committed record has an earlier time."""
    with context.write() as tx:
        # SQLite's clock counts milliseconds, and a record of this same one would count as unread.
        time.sleep(0.002)
        return tx.now


def _circumstances(tx: Transaction) -> object:
    """A change in these can change the verdict on a record that nobody has touched."""
    return (
        [(row.id, row.stage) for row in releases.live(tx)],
        rehearsals.bridges_in_use(tx),
        rehearsals.has_continued(tx),
    )


def audit(tx: Transaction, catalog: Catalog, target: Release) -> Survey:
    """All that the release would be handed. If it is already active, the other live ones keep their work."""
    is_active = find_release(tx, target.id).stage == Stage.ACTIVE
    return Survey(catalog, target, "drain" if is_active else "replan", audit=True).look(tx)


def writers_to_check(tx: Transaction, catalog: Catalog, declared: Declared, kind: str) -> dict[str, bool]:
    """The releases whose records need looking at, and for each whether its versions alone won't do."""
    return {
        writer.id: declared.needs_body(written)
        for writer in _ever_live(tx, catalog)
        if writer.id != declared.release and not declared.vouches_for(written := format_of(writer.spec, kind))
    }


def _ever_live(tx: Transaction, catalog: Catalog) -> Iterator[Release]:
    return (catalog.release(tx, row.id) for row in releases.every(tx) if row.stage != Stage.CANDIDATE)


def has_outside_checks(spec: Spec) -> bool:
    return bool(spec.contract.checks or spec.runtime.check)
