"""Running a release's readers, checks and bridges on real records.

The code runs on the operator's side. What it finds is kept beside the records, which it never changes.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from backstay.control.takeover.records import plan_pages, record_pages
from backstay.control.takeover.survey import has_outside_checks, settled_time, writers_to_check
from backstay.core.checks import Check
from backstay.core.errors import BackstayError, InvalidInput, StoreUnavailable
from backstay.core.record import Record
from backstay.core.snapshot import Stage
from backstay.core.stored import KINDS, Bridge, Declared, Kind, Pending, Reading, format_of
from backstay.core.values import decode
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.releases import get_bundle
from backstay.store import rehearsals, releases
from backstay.store import rehearsals as bridges
from backstay.store.transaction import Transaction

if TYPE_CHECKING:
    from backstay.evidence.rehearsal.bench import Bench


StateFolders = Mapping[str, Path | None]
"""By check, where this machine has the state outside Backstay. None is the operator's word that there is none."""


class RehearsalNeeds(Record, frozen=True):
    release: str
    readers: list[Kind]
    """The kinds of record that another release wrote, and that this one has a reader for."""
    bridges: list[Bridge]
    outside: bool
    is_first: bool
    """No other release has ever been live."""


@operation(Role.VIEWER)
def rehearsal_needs(context: Context, release: str) -> RehearsalNeeds:
    """Which code has to run before a release can be judged."""
    with context.read() as tx:
        target = context.catalog.release(tx, release)
        readers = [
            kind
            for kind in KINDS
            if (format := format_of(target.spec, kind)).reader
            and writers_to_check(tx, context.catalog, Declared(target.id, format), kind)
        ]
        is_first = all(row.id == target.id or row.stage == Stage.CANDIDATE for row in releases.every(tx))
        return RehearsalNeeds(
            target.id, readers, bridges.bridges_in_use(tx, target.id), has_outside_checks(target.spec), is_first
        )


@operation(Role.CI)
def begin_reading(context: Context) -> float:
    """The time up to which pages that are asked for from now on hold every record."""
    return settled_time(context)


@operation(Role.CI)
def bridge_files(context: Context, bridge: str) -> dict[str, bytes]:
    """The code of a bridge that is in use, by path."""
    with context.read() as tx:
        found = find_bridge(tx, bridge)
        files = bridges.bridge_files(tx, found.id)
    if damage := found.damage(files):
        raise damage
    return files


def find_bridge(tx: Transaction, bridge_id: str) -> Bridge:
    for bridge in bridges.bridges_in_use(tx):
        if bridge.id == bridge_id:
            return bridge
    raise InvalidInput(f"{tx.agent} has no bridge {bridge_id}", hint="`backstay bridge list` shows them.")


@operation(Role.CI)
def record_readings(context: Context, release: str, readings: list[Reading]) -> None:
    """Keep what a release's reader and bridges made of some records. Each counts until its record changes."""
    with context.read() as tx:
        target = context.catalog.release(tx, release)
    declared: dict[str, Declared] = {kind: Declared(target.id, format_of(target.spec, kind)) for kind in KINDS}
    for reading in readings:
        converted = reading.verdict == "converted" and reading.kind in declared
        if converted and (problem := declared[reading.kind].mismatch(decode(reading.detail))):
            raise InvalidInput(f"the record that a bridge made for run {reading.run} is no good: {problem}")
    with context.write() as tx:
        # A bridge may have been removed, or a run erased, since its page was read.
        usable = {None, *(bridge.id for bridge in bridges.bridges_in_use(tx, target.id))}
        present = rehearsals.still_there(tx, readings)
        kept = [
            reading
            for reading in present
            if reading.bridge in usable and (reading.bridge or reading.verdict in ("read", "rejected"))
        ]
        rehearsals.keep_readings(tx, target.id, kept)


@operation(Role.CI)
def record_rehearsal(context: Context, release: str, read_until: float, checks: list[Check] | None) -> None:
    """Note how far a release's readers have got and, if they were run, what its checks said."""
    with context.write() as tx:
        release = context.catalog.release(tx, release).id
        known = rehearsals.rehearsed(tx, release) or rehearsals.Rehearsed(0, 0, [])
        checked = (known.checked_at, known.checks) if checks is None else (tx.now, checks)
        rehearsals.set_rehearsed(
            tx, release, rehearsals.Rehearsed(max(known.read_until, min(read_until, tx.now)), *checked)
        )


class Rehearser:
    """One rehearsal of one release."""

    def __init__(
        self, backend: Backend, release: str, root: Path | None = None, states: StateFolders | None = None
    ) -> None:
        self._backend = backend
        self._root = root
        self._states = states or {}
        self._exits = ExitStack()
        self._read_until = 0.0
        self.needs = backend.call(rehearsal_needs, release)
        self._has_met_records = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    @cached_property
    def bench(self) -> "Bench":
        from backstay.evidence.rehearsal.bench import Bench

        return self._exits.enter_context(Bench(self.needs.release, self._backend.call(get_bundle, self.needs.release)))

    @property
    def has_read(self) -> bool:
        """Whether readers or bridges got through all the records, so that only later writes are unread."""
        return self._read_until > 0

    def run(self) -> None:
        needs = self.needs
        if not (needs.readers or needs.bridges or needs.outside or self._states):
            return
        checks = []
        if needs.outside or self._states:
            from backstay.evidence.rehearsal.outside import run_checks

            checks += run_checks(self.bench, self._root, self._states, is_first=needs.is_first)
        if needs.readers or needs.bridges:
            checks += self._read()
        if self._has_met_records and self.has_read:
            checks += [check for kind in needs.readers for check in self.bench.check_can_fail(kind)]
        self._backend.call(record_rehearsal, needs.release, self._read_until, checks)

    def catch_up(self) -> None:
        """Reads what was written since the last pass."""
        if self.has_read:
            self.read_records()

    def read_records(self) -> None:
        self._read()
        self._backend.call(record_rehearsal, self.needs.release, self._read_until, None)

    def _pages(self) -> Iterator[tuple[list[Pending], list[Bridge]]]:
        """What is left to read, each page with the bridges that are for it."""
        backend, needs = self._backend, self.needs
        for bridge in needs.bridges:
            if bridge.tool:
                yield from ((page, [bridge]) for page in plan_pages(backend, bridge))
        for kind in KINDS:
            own = [bridge for bridge in needs.bridges if bridge.kind == kind]
            if own or kind in needs.readers:
                pages = record_pages(backend, needs.release, kind, self._read_until, has_bridge=bool(own))
                yield from ((page, own) for page in pages)

    def _read(self) -> list[Check]:
        backend = self._backend
        began = backend.call(begin_reading)
        try:
            for records, own in self._pages():
                for bridge in own:
                    if not self.bench.has(bridge):
                        self.bench.install(bridge, backend.call(bridge_files, bridge.id))
                if readings := self.bench.read(records, own):
                    backend.call(record_readings, self.needs.release, readings)
                self._has_met_records = True
        except StoreUnavailable:
            raise
        except BackstayError as error:
            # The records stay unread, which is what stands in the way.
            self._read_until = 0.0
            return [Check("reader", "warning", f"the records could not be rehearsed here: {error.message}", error.hint)]
        self._read_until = began
        return []
