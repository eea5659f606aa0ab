"""Erasing payloads from the ledger."""

from collections.abc import Iterable, Iterator

from backstay.core.calls import PENDING, UNSETTLED
from backstay.core.errors import InvalidInput, Refused
from backstay.core.intents import IntentRow
from backstay.core.record import Record
from backstay.core.runs import RunStatus
from backstay.core.values import checked_name, checked_reason
from backstay.engine.catalog import find_release
from backstay.engine.effects import find_intent
from backstay.engine.operations import Context, Role, operation
from backstay.engine.runs import find_runs
from backstay.store import events, intents, ledger, releases
from backstay.store.transaction import Transaction

_ERASED_AT_ONCE = 500


class Erasure(Record, frozen=True):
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
