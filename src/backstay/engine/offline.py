"""Records what workers did while the store was down."""

from typing import Any

from backstay.core.calls import Outcome
from backstay.core.errors import InvalidInput
from backstay.core.offline import OfflineBatch, OfflineRead, OfflineRecord, OfflineScore, OfflineTurn
from backstay.core.runs import RunRow, RunStatus
from backstay.core.snapshot import Snapshot
from backstay.core.values import to_text
from backstay.engine.operations import Context, Role, operation
from backstay.engine.run_state import check_score
from backstay.engine.runs import check_names
from backstay.store import events, intents, runs
from backstay.store.transaction import Transaction

_MAY_FINISH = (RunStatus.QUEUED, RunStatus.INTERRUPTED, RunStatus.REPLAN_REQUIRED)
_OUTCOMES_OF_A_READ = (Outcome.SUCCEEDED, Outcome.FAILED, Outcome.NOT_SENT)


@operation(Role.AGENT)
def record_offline(context: Context, batch: OfflineBatch) -> None:
    """Record the turns and reads that a worker made while it could not reach the store."""
    with context.write() as tx:
        if runs.was_entry_repeated(tx, batch.id):
            return
        runs.note_repeated_entry(tx, batch.id)
        for record in batch.records:
            _check(context, tx, record)
        known = {run.id: run for run in runs.among(tx, {record.run for record in batch.records})}
        _add_runs(tx, context.catalog.snapshot(tx), batch, known)
        for record in batch.records:
            if run := known.get(record.run):
                _update_run(tx, record, run)
        reads = [record for record in batch.records if isinstance(record, OfflineRead)]
        _add_reads(tx, reads, batch.worker, known)
        turns = [
            {"run": turn.run, "release": turn.release, "at": turn.at, "blocked": turn.blocked}
            for turn in batch.records
            if isinstance(turn, OfflineTurn)
        ]
        events.record(tx, "offline", worker=batch.worker, turns=turns, reads=len(reads), dropped=batch.dropped)


@operation(Role.AGENT)
def turn_of_offline_call(context: Context, run: str, tool: str, planned_at: float) -> int | None:
    """The turn that a call was made in, if it was planned before that turn had joined its run and has been made."""
    with context.read() as tx:
        return intents.turn_of_first_since(tx, run, tool, planned_at)


def _check(context: Context, tx: Transaction, record: OfflineRecord) -> None:
    check_names(record.run, record.tenant)
    tools = context.catalog.release(tx, record.release).spec.tools
    if isinstance(record, OfflineScore):
        check_score(record.score)
    elif isinstance(record, OfflineRead):
        tool = tools.get(record.tool)
        if tool is None or tool.effect != "read" or record.outcome not in _OUTCOMES_OF_A_READ:
            raise InvalidInput("only a read that has ended can be recorded afterwards")


def _add_runs(tx: Transaction, snapshot: Snapshot, batch: OfflineBatch, known: dict[str, RunRow]) -> None:
    """Adds the runs that are new to the store. Each is unfinished until a turn of it is known to have ended well."""
    rows: dict[str, dict[str, Any]] = {}
    for record in batch.records:
        if record.run in known:
            continue
        unfinished = RunStatus.INTERRUPTED if record.release in snapshot.live else RunStatus.REPLAN_REQUIRED
        new: dict[str, Any] = {
            "id": record.run,
            "tenant": record.tenant,
            "release": record.release,
            "epoch": record.epoch,
        }
        new |= {"worker": batch.worker, "at": min(record.at, tx.now), "status": unfinished}
        row = rows.setdefault(record.run, new | {"failed": False, "score": None})
        if isinstance(record, OfflineScore):
            row["score"] = record.score
        elif isinstance(record, OfflineTurn):
            row |= {"status": RunStatus.FINISHED if record.finished else unfinished}
            row["failed"] |= record.failed
    intents.insert_offline_runs(tx, rows.values())


def _update_run(tx: Transaction, record: OfflineRecord, run: RunRow) -> None:
    if run.release != record.release or record.tenant not in (None, run.tenant):
        return
    if isinstance(record, OfflineScore):
        runs.update(tx, run.id, score=record.score)
    elif isinstance(record, OfflineTurn) and record.failed:
        runs.update(tx, run.id, failed=True)
    elif isinstance(record, OfflineTurn) and record.finished and _may_finish(tx, run):
        runs.update(tx, run.id, status=RunStatus.FINISHED)


def _may_finish(tx: Transaction, run: RunRow) -> bool:
    """Says whether the run has nothing that a retry would have to see, since an offline turn never saw it."""
    is_idle = run.holder is None and run.status in _MAY_FINISH
    return is_idle and not intents.earlier(tx, run.id, run.turn) and not intents.open_ones(tx, run.id)


def _add_reads(tx: Transaction, reads: list[OfflineRead], worker: str, known: dict[str, RunRow]) -> None:
    rows, chains = [], []
    for read in reads:
        row: dict[str, Any] = {"run": read.run, "tool": read.tool, "release": read.release, "policy": read.policy}
        row |= {"epoch": read.epoch, "worker": worker}
        facts = to_text(row | {"outcome": Outcome.SENDING, "offline": True, "made_at": read.at})
        cleared = events.new_event(tx.agent, tx.actor, read.id, "", "cleared", facts, read.request)
        facts = to_text({"outcome": read.outcome})
        settled = events.new_event(tx.agent, tx.actor, read.id, cleared["hash"], "settled", facts, read.answer)
        chains += [cleared, settled]
        row |= {"id": read.id, "tenant": read.tenant, "digest": read.digest, "at": min(read.at, tx.now)}
        turn = known[read.run].turn if read.run in known else 0
        rows.append(row | {"turn": turn, "outcome": read.outcome, "head": settled["hash"]})
    intents.insert_offline_reads(tx, rows, chains)
