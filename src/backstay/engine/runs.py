"""Enters and leaves runs."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from backstay.core.calls import PENDING, Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.release import Format, Release
from backstay.core.runs import Entered, RunEntry, RunExit, RunRow, RunStatus, Unchecked
from backstay.core.snapshot import LiveRelease, Snapshot
from backstay.core.stored import FormatCheck, Reading, StoredRecord, format_of, stamp_of
from backstay.core.values import checked_name, decode, to_text
from backstay.engine import routing
from backstay.engine.catalog import Catalog
from backstay.engine.operations import Context, Io, Role, hot_operation, operation
from backstay.engine.readers import unreadable
from backstay.engine.routing import check_may_join, release_for, release_to_leave
from backstay.engine.settlement import expire, withdraw
from backstay.store import events, intents, rehearsals, runs, snapshots
from backstay.store.cas_statements import LEAVE_RUN, NOTE_NEW_MESSAGE, OPEN_RUN
from backstay.store.transaction import Transaction


class CarriedCall(Record, frozen=True):
    """A stale plan whose arguments a bridge has converted for the run's new release."""

    intent_id: str
    tool: str
    args: dict[str, Any]


class RunRecords:
    """Checks that a release can read a run's saved state and payload, just before the release is given them.

    Making one changes nothing. It raises `Refused` if the release's contract rules a record out.
    """

    def __init__(self, tx: Transaction, catalog: Catalog, run: RunRow, release: Release) -> None:
        self.release = release
        self.for_the_reader: list[StoredRecord] = []
        self.rejected: list[tuple[StoredRecord, str]] = []
        """What the reader said in a rehearsal. A worker asks its own."""
        self._run = run
        self._bridged: dict[str, Reading] = {}
        for kind, writer, version, stamp in _headers(tx, run):
            declared = FormatCheck(release.id, format_of(release.spec, kind))
            if version in declared.format.reads and (
                writer == release.id or declared.vouches_for(format_of(catalog.release(tx, writer).spec, kind))
            ):
                continue
            reading = rehearsals.readings_of(tx, run.id, release.id).get(kind)
            reading = reading if reading and reading.stamp == stamp else None
            if reading and (reading.verdict == "converted" or (reading.verdict, kind) == ("declined", "state")):
                self._bridged[kind] = reading
                continue
            record = StoredRecord(kind, run.id, writer, version, stamp, rehearsals.body(tx, kind, run.id))
            if problem := declared.problem(version, record.body):
                raise unreadable(record, release.id, reading.detail if reading and reading.bridge else problem)
            if declared.format.reader:
                self.for_the_reader.append(record)
            if reading:
                self.rejected.append((record, reading.detail))

    def complete(self, tx: Transaction) -> Any:
        """Puts a bridge's state in place, and returns the payload. The stored payload stays as it was submitted."""
        run, release = self._run.id, self.release
        if state := self._bridged.get("state"):
            keeps = next(
                bridge.keeps for bridge in rehearsals.bridges_in_use(tx, release.id) if bridge.id == state.bridge
            )
            snapshots.add_to(tx, keeps or "", run)
            if state.verdict == "converted":
                runs.replace_state(tx, run, release.id, release.spec.contract.state.writes, state.detail)
            else:
                snapshots.remove_states(tx, [run])
            rehearsals.keep_readings(tx, release.id, [Reading("state", run, state.stamp, "read")])
        if payload := self._bridged.get("queue"):
            return decode(payload.detail)
        return None if self._run.payload_version is None else runs.payload(tx, run)


def _headers(tx: Transaction, run: RunRow) -> Iterator[tuple[str, str, int, str]]:
    """Yields the kind, the writer, the version and the stamp of each of a run's records."""
    if state := runs.state_header(tx, run.id):
        yield "state", state.release, state.version, stamp_of(state.release, state.revision, state.saved_at)
    if run.payload_release and run.payload_version is not None:
        yield "queue", run.payload_release, run.payload_version, stamp_of(run.payload_release, 0, run.created_at)


@hot_operation
async def enter(context: Context, io: Io, entry: RunEntry) -> Entered | Unchecked:
    """Become a run's holder, displacing any earlier one."""
    check_names(entry.run, entry.tenant)
    entered = await _open_without_lock(context, io, entry)
    if entered and entry.message and entry.message.digest:
        params = {"agent": context.agent, "run": entry.run, "body": entry.message.digest, "turn": entered.turn}
        if not await io.commit(context.store, (NOTE_NEW_MESSAGE, params)):
            entered = None  # The message is a redelivery, so this turn needs the effects of the first.
    return entered or await io.blocking(_enter_under_lock, context, entry)


async def _open_without_lock(context: Context, io: Io, entry: RunEntry) -> Entered | None:
    """Enters a run with one statement, if it is new or has nothing left open. Otherwise it returns None."""
    snapshot = context.catalog.cached
    if snapshot and snapshot.active and not (entry.is_repeat or entry.began_offline):
        release = snapshot.route(entry.run, entry.tenant, entry.place, entry.cannot_serve)
        if release.id in entry.serves:
            params = _opening(context, snapshot, release, entry)
            match await io.commit(context.store, (OPEN_RUN, params)):
                case True:
                    return Entered(release.id, snapshot.epoch, entry.tenant)
                case [tenant, turn, saves, ""]:
                    payload = await io.blocking(_long_payload, context, entry.run)
                    return Entered(release.id, snapshot.epoch, tenant, turn, saves, payload)
                case [tenant, turn, saves, body]:
                    return Entered(release.id, snapshot.epoch, tenant, turn, saves, body and decode(body))
    return None


def _opening(context: Context, snapshot: Snapshot, release: LiveRelease, entry: RunEntry) -> dict[str, Any]:
    """Returns the parameters of `OPEN_RUN`. A version that the release can't read is None, and matches nothing."""
    state, queue = release.spec.contract.state, release.spec.contract.queue
    other = release_to_leave(snapshot, release, entry)
    return {
        "agent": context.agent,
        "run": entry.run,
        "tenant": entry.tenant,
        "holder": entry.holder,
        "worker": entry.worker,
        "release": release.id,
        "epoch": snapshot.epoch,
        "continues": int(entry.again == "continue"),
        "version": state.writes if state.writes in state.reads else None,
        "payload_version": queue.writes if queue.writes in queue.reads else None,
        "other": other and other.id,
        "other_version": other and _if_readable(other.spec.contract.state, state),
        "other_payload_version": other and _if_readable(other.spec.contract.queue, queue),
        "takes_queued": int(other is not None and not other.keeps_its_runs),
    }


def _if_readable(written: Format, read: Format) -> int | None:
    """Returns the version that is written, if every such record can be read without a look at it."""
    return written.writes if FormatCheck("", read).vouches_for(written) else None


def _long_payload(context: Context, run: str) -> Any:
    with context.read() as tx:
        return runs.payload(tx, run)


def _enter_under_lock(context: Context, entry: RunEntry) -> Entered | Unchecked:
    with context.write() as tx:
        return enter_in(context, tx, entry)


def enter_in(context: Context, tx: Transaction, entry: RunEntry) -> Entered | Unchecked:
    """Enters a run inside a transaction that holds the agent's lock."""
    snapshot = context.catalog.snapshot(tx)
    if entry.is_repeat:
        runs.note_repeated_entry(tx, entry.holder)
    elif runs.was_entry_repeated(tx, entry.holder):
        # It would hand the run back to a holder that has not seen what later ones did.
        raise Refused(f"this request to enter run {entry.run} was overtaken by its own retry")
    run = runs.get(tx, entry.run)
    if run:
        _check_may_enter(run, entry)
    turn = routing.next_turn(tx, run, entry) if run else 0
    release = release_for(tx, snapshot, run, entry, turn)
    if entry.began_offline:
        check_may_join(tx, snapshot, run, release.id, entry.worker, entry.began_offline)
    if release.id not in entry.serves:
        return Unchecked(release.id)
    if run is None:
        runs.insert(tx, entry.run, entry.tenant, release.id, snapshot.epoch)
        runs.update(tx, entry.run, status=RunStatus.RUNNING, holder=entry.holder, worker=entry.worker)
        if entry.message and entry.message.digest:
            runs.note_message(tx, entry.run, entry.message.digest, turn)
        return Entered(release.id, snapshot.epoch, entry.tenant)
    records = RunRecords(tx, context.catalog, run, context.catalog.release(tx, release.id))
    if any(record.stamp not in entry.read for record in records.for_the_reader):
        return Unchecked(release.id, records.for_the_reader)
    entered = _take_over(tx, snapshot, run, records, entry, turn)
    return replace(entered, rekeyed=routing.rekeyed(tx, context.catalog, records.release, entered.earlier))


def _check_may_enter(run: RunRow, entry: RunEntry) -> None:
    if entry.tenant not in (None, run.tenant):
        raise Refused(f"run {run.id} belongs to another tenant", hint="Give each tenant's work its own run id.")
    if run.status == RunStatus.FINISHED and entry.again is None:
        raise Refused(
            f"run {run.id} is finished",
            hint='Pass again="replay" for a redelivery, again="continue" for its next turn, or use a new id.',
        )
    if run.status == RunStatus.CANCELLED:
        raise Refused(f"run {run.id} was cancelled", hint="Submit the work under a new run id.")
    if run.status == RunStatus.PARKED:
        raise Refused(f"run {run.id} is parked", hint=f"`backstay runs unpark {run.id}` brings it back.")


def _take_over(
    tx: Transaction, snapshot: Snapshot, run: RunRow, records: RunRecords, entry: RunEntry, turn: int
) -> Entered:
    """Makes the caller the holder of a run that exists, and closes what the last holder left open."""
    release = records.release
    state = runs.state_header(tx, run.id)
    payload = records.complete(tx)

    for intent in intents.open_ones(tx, run.id):
        if intent.outcome == Outcome.SENDING:
            expire(tx, intent, "its run was entered again")
        elif intent.outcome in PENDING and intent.release != release.id:
            withdraw(tx, intent, Outcome.STALE, f"its run moved to {release.id}")
        elif intent.outcome in PENDING and intent.approval is None:
            withdraw(tx, intent, Outcome.NOT_SENT, "its holder never dispatched it")

    changes: dict[str, object] = {"status": RunStatus.RUNNING, "holder": entry.holder, "worker": entry.worker}
    if run.status == RunStatus.RUNNING and run.worker != entry.worker:
        changes["failed"] = True  # Its worker died or hung, which a retry must not hide from a canary's verdict.
    if release.id != run.release:
        if changes.get("failed"):
            runs.note_failed_turn(tx, run.id)
        changes |= {"release": release.id, "bound_epoch": snapshot.epoch, "failed": False, "score": None}
    if run.blocked_by == "drift" and (release.id, turn) != (run.release, run.turn):
        changes |= {"blocked": None, "blocked_by": None}
    if run.blocked_by == "restore" and not snapshots.effects_since(tx, [run.id], runs.restored_to(tx, run.id)):
        changes |= {"blocked": None, "blocked_by": None}
        events.record(tx, "run_unblocked", run=run.id, held_for=run.blocked, reason="none of those effects stands")
    runs.update(tx, run.id, turn=turn, **changes)

    earlier, replays = routing.begin_turn(tx, run, entry, turn)
    saves = max([state.revision if state else 0, *(effect.checkpoint for effect in earlier)])
    asked = intents.put_to_approval(tx, run.id, turn)
    return Entered(
        release.id, snapshot.epoch, run.tenant, turn, saves, payload, earlier, replays=replays, put_to_approval=asked
    )


@operation(Role.AGENT)
def carried_calls(context: Context, run: str) -> list[CarriedCall]:
    """A run's stale plans whose arguments a bridge has converted for its release, oldest first."""
    with context.read() as tx:
        release = find_run(tx, run).release
        readings = rehearsals.readings_of(tx, run, release)
        carried = [
            CarriedCall(intent_id, bridge.tool, decode(reading.detail))
            for bridge in rehearsals.bridges_in_use(tx, release)
            if bridge.tool
            for intent_id, _, outcome in rehearsals.unsent_plans(tx, bridge.source, bridge.tool, run)
            if outcome == Outcome.STALE and (reading := readings.get(intent_id)) and reading.verdict == "converted"
        ]
        return sorted(carried, key=lambda call: call.intent_id)


@hot_operation
async def leave(context: Context, io: Io, exit: RunExit) -> bool:
    """End a holder's block. The run is finished if nothing was raised, and nothing is pending, stale or unknown."""
    return bool(await io.commit(context.store, (LEAVE_RUN, {"agent": context.agent} | _leaving(exit))))


def leave_in(tx: Transaction, exit: RunExit) -> None:
    """Leaves a run inside a transaction."""
    tx.execute(LEAVE_RUN.sql, **_leaving(exit))


def _leaving(exit: RunExit) -> dict[str, Any]:
    return {
        "run": exit.run,
        "holder": exit.holder,
        "raised": int(exit.raised),
        "failed": int(exit.failed),
        "stale": int(exit.stale),
        "ending": to_text((exit.failed, exit.seconds, exit.usage))[1:],
    }


def check_names(run: str, tenant: str | None) -> None:
    """Refuses a run id or a tenant that can't be stored."""
    checked_name(run, "a run id")
    if tenant is not None:
        checked_name(tenant, "a tenant")


def find_run(tx: Transaction, run_id: str) -> RunRow:
    """Returns a run's row, or raises `InvalidInput`."""
    run = runs.get(tx, checked_name(run_id, "a run id"))
    if run is None:
        raise InvalidInput(f"{tx.agent} has no run {run_id}", hint="`backstay runs list` shows them.")
    return run


def find_runs(tx: Transaction, ids: list[str]) -> list[RunRow]:
    """Returns the rows of these runs in the same order, or raises `InvalidInput`."""
    found = {run.id: run for run in runs.among(tx, [checked_name(run_id, "a run id") for run_id in ids])}
    return [found.get(run_id) or find_run(tx, run_id) for run_id in ids]
