"""Runs a release's readers, checks and bridges on copies of real records, on the operator's side.

What it finds is kept beside the records, which it never changes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from backstay.control.state_compat.survey import (
    RecordGroup,
    audit,
    has_outside_checks,
    record_checks,
    rehearsal_checks,
    settled_time,
    writers_to_check,
)
from backstay.core.checks import Check
from backstay.core.errors import BackstayError, InvalidInput, StoreUnavailable
from backstay.core.record import Record
from backstay.core.snapshot import Stage
from backstay.core.stored import (
    KINDS,
    PROVES_NOTHING,
    Bridge,
    FormatCheck,
    Reading,
    RecordKind,
    RecordToRead,
    StoredRecord,
    format_of,
    stamp_of,
)
from backstay.core.values import MIB, decode, storable, to_text
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.releases import get_bundle
from backstay.store import events, rehearsals, releases
from backstay.store.transaction import Transaction

if TYPE_CHECKING:
    from backstay.evidence.rehearsal.readers import ReaderProcess

_PAGE_RECORDS = 4000
_PAGE_BYTES = 4 * MIB
_LATEST_CALLS = 1000
StateFolders = Mapping[str, Path | None]
"""By check, where this machine has the state outside Backstay. None is the operator's word that there is none."""


class RecordPage(Record, frozen=True):
    """Some copies of stored records."""

    records: list[RecordToRead]
    after: str | None
    """Pass it back for the next page, if there is one."""


@operation(Role.CI)
def records_page(
    context: Context, release: str, kind: RecordKind, after: str, since: float, has_bridge: bool
) -> RecordPage:
    """Copies of the records that other releases wrote, by run id: all, or those of runs touched since a time.

    Only a bridge needs to know which of them the schema rejects.
    """
    with context.read() as tx:
        target = context.catalog.release(tx, release)
        declared = FormatCheck(target.id, format_of(target.spec, kind))
        needs_body = writers_to_check(tx, context.catalog, declared, kind)
        after = storable(after)
        among = {run for run in rehearsals.touched_since(tx, since) if run > after} if since else None
        records: list[RecordToRead] = []
        size = 0
        for row in rehearsals.walk(tx, kind, target.id, bodies=True, after=after, runs=among):
            run, _, _, writer, version, revision, at, body, earlier, *_ = row
            if writer not in needs_body:
                continue
            body = body or rehearsals.body(tx, kind, run)
            record = StoredRecord(kind, run, writer, version, stamp_of(writer, revision, at), body)
            problem = declared.problem(version, body if has_bridge and needs_body[writer] else None)
            records.append(RecordToRead(record, problem, earlier is not None))
            if (size := size + len(body)) > _PAGE_BYTES or len(records) == _PAGE_RECORDS:
                return RecordPage(records, run)
        return RecordPage(records, None)


@operation(Role.CI)
def plans_page(context: Context, release: str, tool: str, after: str = "") -> RecordPage:
    """The arguments of a release's plans that were never sent, in runs that are unfinished."""
    with context.read() as tx:
        source = context.catalog.release(tx, release).id
        plans = {plan: run for plan, run, _ in rehearsals.unsent_plans(tx, source, storable(tool)) if plan > after}
        return _call_records(tx, source, plans)


@operation(Role.CI)
def recorded_calls(context: Context, release: str) -> dict[str, list[RecordToRead]]:
    """By tool, the arguments of a release's latest calls."""
    with context.read() as tx:
        source = context.catalog.release(tx, release).id
        latest = rehearsals.latest_calls(tx, source, _LATEST_CALLS)
        tool_of = {intent_id: tool for intent_id, _, tool in latest}
        calls: dict[str, list[RecordToRead]] = {}
        for pending in _call_records(tx, source, {intent_id: run for intent_id, run, _ in latest}).records:
            calls.setdefault(tool_of[pending.record.kind], []).append(pending)
        return calls


def _call_records(tx: Transaction, release: str, run_of: dict[str, str]) -> RecordPage:
    """Returns one page of these intents' arguments. Those that were erased or redacted are left out."""
    records, size = [], 0
    for intent_id, run in run_of.items():
        given = events.of_subjects(tx, [intent_id])[intent_id][0].payload or {}
        if given.get("args") is not None and not given.get("redacted"):
            body = to_text((given.get("defaults") or {}) | given["args"])
            records.append(
                RecordToRead(StoredRecord(intent_id, run, release, 0, intent_id, body), "another release planned it")
            )
            if (size := size + len(body)) > _PAGE_BYTES or len(records) == _PAGE_RECORDS:
                return RecordPage(records, intent_id)
    return RecordPage(records, None)


def record_pages(
    backend: Backend, release: str, kind: RecordKind, since: float = 0, *, has_bridge: bool
) -> Iterator[list[RecordToRead]]:
    """Yields pages of the records of one kind that other releases wrote."""
    return _one_ahead(lambda after: backend.call(records_page, release, kind, after, since, has_bridge))


def plan_pages(backend: Backend, bridge: Bridge) -> Iterator[list[RecordToRead]]:
    """Yields pages of the unsent plans that a bridge of a tool's arguments is for."""
    return _one_ahead(lambda after: backend.call(plans_page, bridge.source, bridge.tool or "", after))


def _one_ahead(fetch: Callable[[str], RecordPage]) -> Iterator[list[RecordToRead]]:
    """Yields pages, and fetches the next while the caller works on this one."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        page: RecordPage | None = fetch("")
        while page:
            coming = pool.submit(fetch, page.after) if page.after else None
            if page.records:
                yield page.records
            page = coming.result() if coming else None


class RehearsalNeeds(Record, frozen=True):
    """Which of a release's code has to run before it can be judged."""

    release: str
    readers: list[RecordKind]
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
            and writers_to_check(tx, context.catalog, FormatCheck(target.id, format), kind)
        ]
        is_first = all(row.id == target.id or row.stage == Stage.CANDIDATE for row in releases.every(tx))
        return RehearsalNeeds(
            target.id, readers, rehearsals.bridges_in_use(tx, target.id), has_outside_checks(target.spec), is_first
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
        files = rehearsals.bridge_files(tx, found.id)
    if damage := found.damage(files):
        raise damage
    return files


def find_bridge(tx: Transaction, bridge_id: str) -> Bridge:
    """Returns a bridge that is in use, or raises `InvalidInput`."""
    for bridge in rehearsals.bridges_in_use(tx):
        if bridge.id == bridge_id:
            return bridge
    raise InvalidInput(f"{tx.agent} has no bridge {bridge_id}", hint="`backstay bridge list` shows them.")


@operation(Role.CI)
def record_readings(context: Context, release: str, readings: list[Reading]) -> None:
    """Keep what a release's reader and bridges made of some records. Each counts until its record changes."""
    with context.read() as tx:
        target = context.catalog.release(tx, release)
    declared: dict[str, FormatCheck] = {kind: FormatCheck(target.id, format_of(target.spec, kind)) for kind in KINDS}
    for reading in readings:
        converted = reading.verdict == "converted" and reading.kind in declared
        if converted and (problem := declared[reading.kind].mismatch(decode(reading.detail))):
            raise InvalidInput(f"the record that a bridge made for run {reading.run} is no good: {problem}")
    with context.write() as tx:
        # A bridge may have been removed, or a run erased, since its page was read.
        usable = {None, *(bridge.id for bridge in rehearsals.bridges_in_use(tx, target.id))}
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
    """Runs one rehearsal of one release. Its child process starts only if there is code to run."""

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
    def process(self) -> "ReaderProcess":
        """The child process that runs the release's code."""
        from backstay.evidence.rehearsal.readers import ReaderProcess

        return self._exits.enter_context(
            ReaderProcess(self.needs.release, self._backend.call(get_bundle, self.needs.release))
        )

    @property
    def has_read(self) -> bool:
        """Whether readers or bridges got through all the records, so that only later writes are unread."""
        return self._read_until > 0

    def run(self) -> None:
        """Runs the release's checks, readers and bridges, and records what they found."""
        needs = self.needs
        if not (needs.readers or needs.bridges or needs.outside or self._states):
            return
        checks = []
        if needs.outside or self._states:
            from backstay.evidence.rehearsal.state_checks import run_checks

            checks += run_checks(self.process, self._root, self._states, is_first=needs.is_first)
        if needs.readers or needs.bridges:
            checks += self._read()
        if self._has_met_records and self.has_read:
            checks += [check for kind in needs.readers for check in self.process.check_can_fail(kind)]
        self._backend.call(record_rehearsal, needs.release, self._read_until, checks)

    def catch_up(self) -> None:
        """Reads what was written since the last pass."""
        if self.has_read:
            self.read_records()

    def read_records(self) -> None:
        """Runs the readers and bridges on the records that they have not read, and records how far they got."""
        self._read()
        self._backend.call(record_rehearsal, self.needs.release, self._read_until, None)

    def _pages(self) -> Iterator[tuple[list[RecordToRead], list[Bridge]]]:
        """Yields what is left to read, each page with the bridges that are for it."""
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
                    if not self.process.has(bridge):
                        self.process.install(bridge, backend.call(bridge_files, bridge.id))
                if readings := self.process.read(records, own):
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


class Rehearsal(Record, frozen=True):
    """The result of `backstay rehearse`."""

    release: str
    passed: bool
    checks: list[Check]
    records: list[RecordGroup]


def rehearse(backend: Backend, release: str, root: Path | None = None, states: StateFolders | None = None) -> Rehearsal:
    """Tries a release on real records and recorded calls, with nothing sent, and records the result as evidence."""
    from backstay.evidence.rehearsal.calls import check_calls

    with Rehearser(backend, release, root, states) as rehearser:
        rehearser.run()
        rehearser.catch_up()
        target = rehearser.needs.release
        calls: dict[str, list[RecordToRead]] = {}
        for source in backend.call(releases_to_replay, target):
            for tool, records in backend.call(recorded_calls, source).items():
                calls.setdefault(tool, []).extend(records)
        checks = [Check("calls", "off", "none is recorded yet")]
        if calls:
            checks = check_calls(target, backend.call(get_bundle, target), calls)
        return backend.call(conclude_rehearsal, target, checks, rehearser.has_read)


@operation(Role.VIEWER)
def releases_to_replay(context: Context, release: str) -> list[str]:
    """Those whose calls a release is rehearsed on: the live ones, and itself."""
    with context.read() as tx:
        return list(dict.fromkeys([*(row.id for row in releases.live(tx)), context.catalog.release(tx, release).id]))


@operation(Role.CI)
def conclude_rehearsal(context: Context, release: str, calls: list[Check], has_read: bool) -> Rehearsal:
    """Judge a release by its latest rehearsal, and record that."""
    with context.read() as tx:
        target = context.catalog.release(tx, release)
        groups = audit(tx, context.catalog, target).groups()
        ways = [f"Set those runs aside: `backstay runs park --unreadable-by {target.id} --reason TEXT`."]
        checks = record_checks(target, groups, ways, unread="warning" if has_read else "failed")
        checks += [*rehearsal_checks(tx, target), *calls]
    # Names only: a detail may quote a user's record.
    failed = [check.name for check in checks if check.blocks or PROVES_NOTHING in check.detail]
    passed = not failed
    with context.write() as tx:
        releases.add_evidence(tx, target.digest, "rehearsal", "rehearsal", {"passed": passed, "failed": failed})
    return Rehearsal(target.id, passed, checks, groups)


def rehearse_forward(backend: Backend, release_id: str, states: StateFolders | None = None) -> None:
    """Rehearses a release before its promotion. It starts no process unless the release has code to rehearse."""
    with Rehearser(backend, release_id, states=states) as rehearser:
        rehearser.run()
        rehearser.catch_up()
