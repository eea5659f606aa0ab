"""Removes data from the ledger: payloads on request, and whatever is older than the policy's `retention`.

A prune takes runs first, and leaves a mark that refuses their retries. Only then do their writes go, so it is safe to
stop at any point. Each batch is chosen, archived on the operator's side, and then checked again under the lock.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from backstay.control.budgets import sweep_counters
from backstay.control.exports import lines_of
from backstay.control.health.counting import count_new
from backstay.core.budgets import SPENT, counted_since, meters_of
from backstay.core.calls import PENDING, UNSETTLED, IntentRow, Outcome
from backstay.core.errors import InvalidInput, Refused, StoreUnavailable
from backstay.core.events import PAYLOADS_PRUNED, PRUNED, sum_of_hashes
from backstay.core.policy import Retention, seconds_in
from backstay.core.record import Record
from backstay.core.runs import RunStatus
from backstay.core.values import checked_name, checked_reason, to_text
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.effects import find_intent
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.runs import find_runs
from backstay.store import budgets, events, intents, ledger, pruning, releases, runs
from backstay.store.cas_statements import UNDELIVERED_SECONDS
from backstay.store.pruning import OldIntent, OldRun
from backstay.store.transaction import Transaction

_ERASED_AT_ONCE = 500
_MOST_ROWS = 400
_MOST_BYTES = 8 << 20
_Old = TypeVar("_Old", OldRun, OldIntent)
_GOES = ("reads", "writes", "payloads")


class Erasure(Record, frozen=True):
    """How much an erasure removed."""

    intents: int
    payloads: int
    runs: int
    evals: int = 0


@operation(Role.OPERATOR)
def erase(
    context: Context,
    reason: str,
    ids: tuple[str, ...] = (),
    runs: tuple[str, ...] = (),
    tenant: str | None = None,
    evals: tuple[str, ...] = (),
) -> Erasure:
    """Erase the arguments, receipts and errors of intents; and of whole runs, their state and payloads too.

    `evals` names releases whose eval results lose their cases, and keep their counts. All is checked first. The
    erasing is done in batches, so that a halt needn't wait for it.
    """
    reason = checked_reason(reason)
    if not (ids or runs or tenant or evals):
        raise InvalidInput("say what to erase", hint="Give intent ids, --run ID, --tenant NAME or --evals R.")
    with context.read() as tx:
        whole = [*runs, *(ledger.runs_of_tenant(tx, checked_name(tenant, "a tenant")) if tenant else ())]
        _check_over(tx, whole)
        subjects = {find_intent(tx, intent_id).id for intent_id in ids} | set(ledger.intents_of_runs(tx, whole))
        every = subjects.union(ledger.compensations_of(tx, subjects))
        for batch in _in_batches(every):
            _settled(tx, batch)
    with context.write() as tx:
        results = sum(
            releases.erase_evidence_details(tx, find_release(tx, release).digest, "eval") for release in evals
        )
        events.record(tx, "erasure", intents=len(every), runs=len(whole), evals=results, reason=reason)
    for batch in _in_batches(whole):
        with context.write() as tx:
            _check_over(tx, batch)
            ledger.erase_run_data(tx, batch)
    payloads = _erase_intents(context, subjects, reason)
    # Looked up afresh: until an effect was erased, it could still be compensated.
    with context.read() as tx:
        compensations = ledger.compensations_of(tx, subjects)
    payloads += _erase_intents(context, compensations, reason)
    context.store.dialect.scrub()
    return Erasure(len(every), payloads, len(whole), results)


def _in_batches(ids: Iterable[str]) -> Iterator[list[str]]:
    ordered = sorted(ids)
    return (ordered[start : start + _ERASED_AT_ONCE] for start in range(0, len(ordered), _ERASED_AT_ONCE))


def _check_over(tx: Transaction, ids: list[str]) -> None:
    for run in find_runs(tx, ids):
        if run.status not in (RunStatus.FINISHED, RunStatus.CANCELLED):
            raise Refused(f"run {run.id} is {run.status}", hint=f"Let it finish, or `backstay runs cancel {run.id}`.")


def _settled(tx: Transaction, ids: list[str]) -> list[IntentRow]:
    rows = intents.among(tx, ids)
    for row in rows:
        if row.outcome in PENDING | UNSETTLED:
            raise Refused(
                f"{row.id} is {row.outcome}, and can't be settled without its arguments",
                hint=f"Settle it first; `backstay why {row.id}` says how.",
            )
    return rows


def _erase_intents(context: Context, ids: Iterable[str], reason: str) -> int:
    """Returns how many payloads went."""
    payloads = 0
    for batch in _in_batches(ids):
        with context.write() as tx:
            rows = _settled(tx, batch)
            lost = ledger.erase_payloads(tx, rows)
            intents.annotate(tx, ((row, {"reason": reason}) for row in rows if lost[row.id]), "erased")
        payloads += lost.total()
    return payloads


class PruneBatch(Record, frozen=True):
    """Some runs, or some intents, that may go."""

    kind: Literal["runs", "intents"] = "runs"
    after: str | None = ""
    """The last id that was looked at, or None if it is the last of its kind."""
    versions: dict[str, float | str] = {}
    """By id, what shows that it has not changed since: a run's last update, or an intent's head."""
    counts: dict[str, int] = {}
    archive: str = ""


class Pruned(Record, frozen=True):
    """What was removed, or would be."""

    retention: Retention
    runs: int
    reads: int
    writes: int
    payloads: int
    """Calls that stay, and lose their arguments and receipts."""
    kept: dict[str, int]
    """Calls that are old enough and stay whole, by why: `open`, `key`, `budget` or `rollback`."""


def prune(backend: Backend, archive: Path | None = None, *, dry_run: bool = False) -> Pruned:
    """Prunes in batches, from the operator's side. Nothing goes before it is in the archive, on disk."""
    retention, counts = backend.call(retention_in_force), Counter[str]()
    with ExitStack() as stack:
        file = stack.enter_context(_open_archive(archive)) if archive and not dry_run else None
        if not (dry_run or backend.call(count_for_health)):
            raise StoreUnavailable("the store can't be written, so nothing was pruned")
        for batch in _batches(backend, file is not None, dry_run):
            counts.update({why: count for why, count in batch.counts.items() if dry_run or why not in (*_GOES, "runs")})
            if batch.versions and not dry_run:
                if file:
                    _append(file, batch.archive)
                counts.update(backend.call(prune_batch, replace(batch, archive="")))
    if not dry_run:
        backend.call(reclaim_space)
    gone = [counts.pop(name, 0) for name in ("runs", *_GOES)]
    return Pruned(retention, gone[0], gone[1], gone[2], gone[3], dict(counts))


def _batches(backend: Backend, with_archive: bool, dry_run: bool) -> Iterator[PruneBatch]:
    for batch in (PruneBatch("runs"), PruneBatch("intents")):
        while batch.after is not None:
            batch = backend.call(choose_batch, batch.kind, batch.after, with_archive, dry_run)
            yield batch


def _open_archive(path: Path) -> BinaryIO:
    try:
        file = open(path, "a+b", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        if size := file.seek(0, os.SEEK_END):
            file.seek(0)
            if file.read(2) != b'{"':
                file.close()
                raise InvalidInput(f"{path} exists, and is no archive", hint="Give --archive a new file.")
            # An earlier prune may have been stopped in mid-line. That batch was not removed, and comes again.
            file.seek(size - 1)
            file.write(b"" if file.read(1) == b"\n" else b"\n")
        if hasattr(os, "O_DIRECTORY"):
            folder = os.open(path.parent, os.O_DIRECTORY)
            os.fsync(folder)
            os.close(folder)
    except OSError as error:
        raise InvalidInput(f"the archive {path} can't be written: {error.strerror}") from None
    return file


def _append(file: BinaryIO, lines: str) -> None:
    try:
        rest = memoryview(lines.encode())
        while rest:
            rest = rest[file.write(rest) :]
        os.fsync(file.fileno())
    except OSError as error:
        hint = "All that was pruned so far is in it. Make room, and run the command again."
        raise Refused(f"the archive {file.name} can't be written: {error.strerror}", hint=hint) from None


class _RetentionRules:
    """The retention in force, as of one transaction."""

    def __init__(self, tx: Transaction, catalog: Catalog) -> None:
        policy = catalog.snapshot(tx).policy
        self.meters = meters_of(policy, budgets.meter_ids(tx))
        self._now = tx.now
        self._revoked = {row.id for row in releases.every(tx) if row.revoked}
        ages = (seconds_in(each) for each in (policy.retention.reads, policy.retention.payloads, policy.retention.runs))
        self.reads, self.payloads, self.runs = (0.0 if age is None else tx.now - age for age in ages)

    def fate(self, intent: OldIntent, *, as_if_runs_were_pruned: bool = False) -> str | None:
        """Returns one of `_GOES`, or why an intent that is old enough is kept, or None if it is not old enough."""
        is_over = intent.run_ended_at is not None
        run_is_old = intent.run_ended_at is not None and intent.run_ended_at < self.runs
        run_is_pruned = bool(intent.run_is_pruned) or (as_if_runs_were_pruned and run_is_old)
        if run_is_pruned or (not intent.is_write and intent.ended_at < self.reads):
            goes = "writes" if intent.is_write else "reads"
        elif intent.size and intent.ended_at < self.payloads:
            goes = "payloads"
        else:
            return "open" if run_is_old and intent.outcome in PENDING | UNSETTLED else None
        # A run that is unfinished may yet be retried, and needs its receipts.
        if self._is_open(intent) or (intent.is_write and not (is_over or run_is_pruned or intent.has_compensation)):
            return "open"
        stands = intent.is_write and intent.outcome == Outcome.SUCCEEDED
        if intent.has_compensation or (stands and intent.release in self._revoked and not intent.item):
            return "rollback"
        if intent.holds_key:
            return "key"
        return "budget" if self._is_counted(intent, run_is_pruned) else goes

    def _is_open(self, intent: OldIntent) -> bool:
        is_awaited = intent.is_undelivered and intent.ended_at > self._now - UNDELIVERED_SECONDS
        return bool(intent.outcome in PENDING | UNSETTLED or intent.conflict or intent.item == "open" or is_awaited)

    def _is_counted(self, intent: OldIntent, run_is_pruned: bool) -> bool:
        """Returns whether a budget may need to count this call again.

        A run's counter outlives its calls, so they need only stay as long as the run does.
        """
        ended = {"run": run_is_pruned, "turn": intent.run_ended_at is not None}
        return intent.outcome in SPENT and any(
            meter.covers(intent.tool)
            and intent.first_sent_at >= counted_since([meter], self._now)
            and not ended.get(meter.budget.per)
            for meter in self.meters
        )


@operation(Role.VIEWER)
def retention_in_force(context: Context) -> Retention:
    """The policy's retention. Refuses if it has none, since there is then nothing to prune."""
    with context.read() as tx:
        retention = context.catalog.snapshot(tx).policy.retention
    if retention == Retention():
        hint = "Add `retention: {reads: 7d, payloads: 90d, runs: 400d}` to it, and run `backstay policy set FILE`."
        raise Refused("the policy keeps everything", hint=hint)
    return retention


@operation(Role.OPERATOR)
def count_for_health(context: Context) -> bool:
    """Add every call to the totals of health, which outlive the calls. False if the store can't be written."""
    return count_new(context)


@operation(Role.OPERATOR)
def choose_batch(
    context: Context, kind: Literal["runs", "intents"], after: str, with_archive: bool = False, dry_run: bool = False
) -> PruneBatch:
    """The next runs or intents that may be pruned, with their lines for an archive. It changes nothing."""
    with context.read() as tx:
        rules = _RetentionRules(tx, context.catalog)
        if kind == "runs":
            old_runs = _within_size(pruning.old_runs(tx, rules.runs, after, _MOST_ROWS))
            archive = "".join(_run_line(tx, run.id) for run in old_runs) if with_archive else ""
            versions: dict[str, float | str] = {run.id: run.updated_at for run in old_runs}
            return PruneBatch(kind, old_runs[-1].id if old_runs else None, versions, {"runs": len(old_runs)}, archive)
        old = _within_size(pruning.old_intents(tx, max(rules.reads, rules.payloads, rules.runs), after, _MOST_ROWS))
        fates = {intent.id: rules.fate(intent, as_if_runs_were_pruned=dry_run) for intent in old}
        versions = {intent.id: intent.head for intent in old if fates[intent.id] in _GOES}
        archive = lines_of(tx.agent, ledger.of_subjects(tx, versions)) if with_archive else ""
        return PruneBatch(kind, old[-1].id if old else None, versions, Counter(filter(None, fates.values())), archive)


def _within_size(rows: list[_Old]) -> list[_Old]:
    size = 0
    for count, row in enumerate(rows, 1):
        if (size := size + row.size) > _MOST_BYTES:
            return rows[:count]
    return rows


def _run_line(tx: Transaction, run: str) -> str:
    state = runs.state(tx, run)
    data = {"state": state and Raw(state.body), "state_version": state and state.version}
    return to_text({"agent": tx.agent, "run": runs.get(tx, run), "payload": runs.payload(tx, run)} | data) + "\n"


@operation(Role.OPERATOR)
def prune_batch(context: Context, batch: PruneBatch) -> dict[str, int]:
    """Remove those of a batch that have not changed and may still go. Returns how many went, by kind."""
    if len(batch.versions) > _MOST_ROWS:
        raise InvalidInput(f"a batch has at most {_MOST_ROWS} runs or intents")
    with context.write() as tx:
        remove = _prune_runs if batch.kind == "runs" else _prune_intents
        counts = remove(tx, _RetentionRules(tx, context.catalog), batch.versions)
    context.store.let_others_write()
    return counts


def _prune_runs(tx: Transaction, rules: _RetentionRules, versions: dict[str, float | str]) -> dict[str, int]:
    old = [run for run in pruning.old_runs_among(tx, rules.runs, versions) if run.updated_at == versions[run.id]]
    pruning.prune_runs(tx, [run.id for run in old])
    for meter in (meter for meter in rules.meters if meter.budget.per == "turn"):
        pruning.drop_counters(tx, (meter.counter(f"{run.id}:{turn}") for run in old for turn in range(run.turn + 1)))
    return {"runs": len(old)}


def _prune_intents(tx: Transaction, rules: _RetentionRules, versions: dict[str, float | str]) -> dict[str, int]:
    fates = {old.id: rules.fate(old) for old in pruning.intents_among(tx, versions) if old.head == versions[old.id]}
    if whole := [intent for intent, fate in fates.items() if fate in ("reads", "writes")]:
        hashes = pruning.hashes_of(tx, whole)
        # Recorded first, so that the highest id stays in use and SQLite never gives one out again.
        events.record(tx, PRUNED, intents=len(whole), events=len(hashes), hashes=sum_of_hashes(hashes.values()))
        pruning.remove_intents(tx, whole, hashes)
    if emptied := [intent for intent, fate in fates.items() if fate == "payloads"]:
        # One event for all, since one for each would take more room than most payloads do.
        events.record(tx, PAYLOADS_PRUNED, intents=len(emptied), until=pruning.latest_payload(tx, emptied))
        ledger.erase_payloads(tx, intents.among(tx, emptied))
    return Counter(fate for fate in fates.values() if fate and fate in _GOES)


@operation(Role.OPERATOR)
def reclaim_space(context: Context) -> None:
    """Remove what budgets no longer count, and let the database reuse the room of all that was pruned."""
    sweep_counters(context)
    context.store.dialect.scrub()
