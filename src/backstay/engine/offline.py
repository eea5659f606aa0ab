"""Records what workers did while the store was down."""

from backstay.core.calls import Outcome
from backstay.core.errors import InvalidInput
from backstay.core.offline import OfflineBatch, OfflineRead, OfflineRecord, OfflineScore, OfflineTurn
from backstay.core.runs import RunRow, RunStatus
from backstay.core.snapshot import Snapshot
from backstay.core.values import to_text
from backstay.engine.operations import Context, Role, operation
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
        snapshot, turns = context.catalog.snapshot(tx), []
        for record in batch.records:
            spec = context.catalog.release(tx, record.release).spec
            run = _run_of(tx, snapshot, record)
            is_its_run = run.release == record.release and record.tenant in (None, run.tenant)
            if isinstance(record, OfflineRead):
                tool = spec.tools.get(record.tool)
                if tool is None or tool.effect != "read" or record.outcome not in _OUTCOMES_OF_A_READ:
                    raise InvalidInput("only a read that has ended can be recorded afterwards")
                _add_read(tx, record, batch.worker, run.turn)
            elif isinstance(record, OfflineScore):
                if is_its_run and 0 <= record.score <= 1:
                    runs.update(tx, run.id, score=record.score)
            else:
                turns.append({"run": run.id, "release": record.release, "at": record.at, "blocked": record.blocked})
                if is_its_run:
                    _end_turn(tx, record, run)
        reads = sum(isinstance(record, OfflineRead) for record in batch.records)
        events.record(tx, "offline", worker=batch.worker, turns=turns, reads=reads, dropped=batch.dropped)


@operation(Role.AGENT)
def turn_of_offline_call(context: Context, run: str, tool: str, planned_at: float) -> int | None:
    """The turn that a call was made in, if it was planned before that turn had joined its run and has been made."""
    with context.read() as tx:
        return intents.turn_of_first_since(tx, run, tool, planned_at)


def _run_of(tx: Transaction, snapshot: Snapshot, record: OfflineRecord) -> RunRow:
    """Return the record's run. One that is new to the store stays unfinished until its turn is known to have ended."""
    check_names(record.run, record.tenant)
    if run := runs.get(tx, record.run):
        return run
    runs.insert(tx, record.run, record.tenant, record.release, record.epoch)
    status = RunStatus.INTERRUPTED if record.release in snapshot.live else RunStatus.REPLAN_REQUIRED
    # With no worker, it would count as queued work.
    runs.update(tx, record.run, status=status, worker="")
    return _run_of(tx, snapshot, record)


def _end_turn(tx: Transaction, turn: OfflineTurn, run: RunRow) -> None:
    """Finish the run only if it has nothing that a retry would have to see, which this turn never saw."""
    if turn.failed:
        runs.update(tx, run.id, failed=True)
    is_idle = run.holder is None and run.status in _MAY_FINISH
    if turn.finished and is_idle and not intents.earlier(tx, run.id, run.turn) and not intents.open_ones(tx, run.id):
        runs.update(tx, run.id, status=RunStatus.FINISHED)


def _add_read(tx: Transaction, read: OfflineRead, worker: str, turn: int) -> None:
    authority = {
        "run": read.run,
        "tool": read.tool,
        "release": read.release,
        "policy": read.policy,
        "epoch": read.epoch,
        "worker": worker,
        "outcome": Outcome.SENDING,
    }
    facts = to_text(authority | {"offline": True, "made_at": read.at})
    event = events.new_event(tx.agent, tx.actor, read.id, "", "cleared", facts, read.request)
    params = (
        authority | event | {"tenant": read.tenant, "turn": turn, "digest": read.digest, "slot": None, "hold": None}
    )
    intents.insert(tx, params | {"keyed": 0, "is_write": 0, "checkpoint": 0, "attempts": 1, "timeout": 0.0})
    head = events.append(tx, read.id, event["hash"], "settled", {"outcome": read.outcome}, read.answer)
    times = dict.fromkeys(("created_at", "first_sent_at", "returned_at"), min(read.at, tx.now))
    intents.update(tx, read.id, outcome=read.outcome, head=head, **times)
