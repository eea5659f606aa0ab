"""Running a release's readers, checks and bridges on real records.

The code runs on the operator's side. What it finds is kept beside the records, which it never changes.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from backstay.control.takeover.survey import doubted_writers, settled_time
from backstay.core.checks import Check
from backstay.core.errors import BackstayError, InvalidInput, StoreUnavailable
from backstay.core.record import Record
from backstay.core.release import Spec
from backstay.core.snapshot import Stage
from backstay.core.stored import KINDS, Bridge, Declared, Kind, Pending, Reading, Stored, format_of, stamp_of
from backstay.core.values import MIB, decode, storable, to_text
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.releases import get_bundle
from backstay.store import bridges, events, releases, stored
from backstay.store.transaction import Transaction

if TYPE_CHECKING:
    from backstay.evidence.rehearsal.bench import Bench

_PAGE_RECORDS = 4000
_PAGE_BYTES = 4 * MIB
_LATEST_CALLS = 1000

States = Mapping[str, Path | None]
"""By check, where this machine has the state outside Backstay. None is the operator's word that there is none."""


class Needs(Record, frozen=True):
    release: str
    readers: list[Kind]
    """The kinds of record that another release wrote, and that this one has a reader for."""
    bridges: list[Bridge]
    outside: bool
    is_first: bool
    """No other release has ever been live."""


class Page(Record, frozen=True):
    records: list[Pending]
    after: str | None
    """Pass it back for the next page, if there is one."""


def has_outside_checks(spec: Spec) -> bool:
    return bool(spec.contract.checks or spec.runtime.check)


@operation(Role.VIEWER)
def rehearsal_needs(context: Context, release: str) -> Needs:
    """Which code has to run before a release can be judged."""
    with context.read() as tx:
        target = context.catalog.release(tx, release)
        readers = [
            kind
            for kind in KINDS
            if (format := format_of(target.spec, kind)).reader
            and doubted_writers(tx, context.catalog, Declared(target.id, format), kind)
        ]
        is_first = all(row.id == target.id or row.stage == Stage.CANDIDATE for row in releases.every(tx))
        return Needs(target.id, readers, bridges.in_use(tx, target.id), has_outside_checks(target.spec), is_first)


@operation(Role.CI)
def begin_reading(context: Context) -> float:
    """The time up to which pages that are asked for from now on hold every record."""
    return settled_time(context)


@operation(Role.CI)
def records_page(context: Context, release: str, kind: Kind, after: str, since: float, has_bridge: bool) -> Page:
    """Copies of the records that other releases wrote, by run id: all, or those of runs touched since a time.

    Only a bridge needs to know which of them the schema rejects.
    """
    with context.read() as tx:
        target = context.catalog.release(tx, release)
        declared = Declared(target.id, format_of(target.spec, kind))
        needs_body = doubted_writers(tx, context.catalog, declared, kind)
        after = storable(after)
        among = {run for run in stored.touched_since(tx, since) if run > after} if since else None
        records: list[Pending] = []
        size = 0
        for row in stored.walk(tx, kind, target.id, bodies=True, after=after, runs=among):
            run, _, _, writer, version, revision, at, body, earlier, *_ = row
            if writer not in needs_body:
                continue
            body = body or stored.body(tx, kind, run)
            record = Stored(kind, run, writer, version, stamp_of(writer, revision, at), body)
            problem = declared.problem(version, body if has_bridge and needs_body[writer] else None)
            records.append(Pending(record, problem, earlier is not None))
            if (size := size + len(body)) > _PAGE_BYTES or len(records) == _PAGE_RECORDS:
                return Page(records, run)
        return Page(records, None)


@operation(Role.CI)
def plans_page(context: Context, release: str, tool: str, after: str = "") -> Page:
    """The arguments of a release's plans that were never sent, in runs that are unfinished."""
    with context.read() as tx:
        source = context.catalog.release(tx, release).id
        plans = {plan: run for plan, run, _ in stored.unsent_plans(tx, source, storable(tool)) if plan > after}
        return _call_records(tx, source, plans)


@operation(Role.CI)
def recorded_calls(context: Context, release: str) -> dict[str, list[Pending]]:
    """By tool, the arguments of a release's latest calls."""
    with context.read() as tx:
        source = context.catalog.release(tx, release).id
        latest = stored.latest_calls(tx, source, _LATEST_CALLS)
        tool_of = {intent_id: tool for intent_id, _, tool in latest}
        calls: dict[str, list[Pending]] = {}
        for pending in _call_records(tx, source, {intent_id: run for intent_id, run, _ in latest}).records:
            calls.setdefault(tool_of[pending.record.kind], []).append(pending)
        return calls


def _call_records(tx: Transaction, release: str, run_of: dict[str, str]) -> Page:
    """One page of these intents' arguments. Those that were erased or redacted are left out."""
    records, size = [], 0
    for intent_id, run in run_of.items():
        given = events.of_subjects(tx, [intent_id])[intent_id][0].payload or {}
        if given.get("args") is not None and not given.get("redacted"):
            body = to_text((given.get("defaults") or {}) | given["args"])
            records.append(Pending(Stored(intent_id, run, release, 0, intent_id, body), "another release planned it"))
            if (size := size + len(body)) > _PAGE_BYTES or len(records) == _PAGE_RECORDS:
                return Page(records, intent_id)
    return Page(records, None)


@operation(Role.CI)
def bridge_files(context: Context, bridge: str) -> dict[str, bytes]:
    """The code of a bridge that is in use, by path."""
    with context.read() as tx:
        return bridges.files(tx, find_bridge(tx, bridge).id)


def find_bridge(tx: Transaction, bridge_id: str) -> Bridge:
    for bridge in bridges.in_use(tx):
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
        usable = {None, *(bridge.id for bridge in bridges.in_use(tx, target.id))}
        present = stored.still_there(tx, readings)
        kept = [
            reading
            for reading in present
            if reading.bridge in usable and (reading.bridge or reading.verdict in ("read", "rejected"))
        ]
        stored.keep_readings(tx, target.id, kept)


@operation(Role.CI)
def record_rehearsal(context: Context, release: str, read_until: float, checks: list[Check] | None) -> None:
    """Note how far a release's readers have got and, if they were run, what its checks said."""
    with context.write() as tx:
        release = context.catalog.release(tx, release).id
        known = stored.rehearsed(tx, release) or stored.Rehearsed(0, 0, [])
        checked = (known.checked_at, known.checks) if checks is None else (tx.now, checks)
        stored.set_rehearsed(tx, release, stored.Rehearsed(max(known.read_until, min(read_until, tx.now)), *checked))


def pages(backend: Backend, release: str, source: Kind | list[Bridge], since: float = 0) -> Iterator[list[Pending]]:
    """The records of one kind, or those that some bridges of one kind are for. It fetches one page ahead."""
    from concurrent.futures import ThreadPoolExecutor

    def fetch(after: str) -> Page:
        if isinstance(source, str):
            return backend.call(records_page, release, source, after, since, False)
        bridge = source[0]
        if bridge.kind == "tool":
            return backend.call(plans_page, bridge.source, bridge.tool or "", after)
        return backend.call(records_page, release, bridge.kind, after, since, True)

    with ThreadPoolExecutor(1) as pool:
        page: Page | None = fetch("")
        while page:
            coming = pool.submit(fetch, page.after) if page.after else None
            if page.records:
                yield page.records
            page = coming.result() if coming else None


class Rehearser:
    """One rehearsal of one release."""

    def __init__(self, backend: Backend, release: str, root: Path | None = None, states: States | None = None) -> None:
        self._backend = backend
        self._root = root
        self._states = states or {}
        self._exits = ExitStack()
        self._read_until = 0.0
        self.needs = backend.call(rehearsal_needs, release)
        self.read = 0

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
        if self.read and self.has_read:
            checks += [check for kind in needs.readers for check in self.bench.control(kind)]
        self._backend.call(record_rehearsal, needs.release, self._read_until, checks)

    def catch_up(self) -> None:
        """Reads what was written since the last pass."""
        if self.has_read:
            self.read_records()

    def read_records(self) -> None:
        self._read()
        self._backend.call(record_rehearsal, self.needs.release, self._read_until, None)

    def _read(self) -> list[Check]:
        backend, needs = self._backend, self.needs
        began = backend.call(begin_reading)
        sources: list[Kind | list[Bridge]] = [[bridge] for bridge in needs.bridges if bridge.tool]
        for kind in KINDS:
            if (own := [bridge for bridge in needs.bridges if bridge.kind == kind]) or kind in needs.readers:
                sources.append(own or kind)
        try:
            for source in sources:
                own = [] if isinstance(source, str) else source
                for records in pages(backend, needs.release, source, self._read_until):
                    for bridge in own:
                        if not self.bench.has(bridge):
                            self.bench.install(bridge, backend.call(bridge_files, bridge.id))
                    if readings := self.bench.read(records, own):
                        backend.call(record_readings, needs.release, readings)
                    self.read += len(records)
        except StoreUnavailable:
            raise
        except BackstayError as error:
            # The records stay unread, which is what stands in the way.
            self._read_until = 0.0
            return [Check("reader", "warning", f"the records could not be rehearsed here: {error.message}")]
        self._read_until = began
        return []
