"""Exporting the ledger, and erasing payloads from it."""

from msgspec import Raw

from backstay.core.calls import PENDING, UNSETTLED
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.runs import RunStatus
from backstay.core.values import checked_name, checked_reason, encode
from backstay.engine.catalog import find_release
from backstay.engine.effects import find_intent
from backstay.engine.operations import Context, Role, operation
from backstay.engine.runs import find_run
from backstay.store import events, evidence, intents, ledger


class LedgerPage(Record, frozen=True):
    lines: str
    """One JSON object a line."""
    after: int
    """Pass it back for the next page. No event with a lower id can still appear."""
    more: bool


class _Line(Record, frozen=True):
    id: int
    agent: str
    subject: str
    kind: str
    at: int
    actor: str
    facts: Raw
    hash: str
    seal: str | None
    salt: str | None
    payload: Raw


class Erasure(Record, frozen=True):
    intents: int
    payloads: int
    runs: int
    evals: int = 0


@operation(Role.VIEWER)
def ledger_page(context: Context, after: int = 0) -> LedgerPage:
    """The events after an id, in order. Safe to tail, although ids can commit out of order."""
    last = context.store.last_settled_event(context.agent)
    with context.read() as tx:
        rows = ledger.page(tx, min(max(after, 0), last), last)
    lines = [
        encode(
            _Line(
                number,
                context.agent,
                subject,
                kind,
                at,
                actor,
                Raw(facts),
                digest,
                seal,
                salt,
                Raw(payload or "null"),
            )
        )
        for number, subject, kind, at, actor, facts, digest, seal, salt, payload in rows
    ]
    more = len(rows) == ledger.PAGE_SIZE
    return LedgerPage(b"\n".join([*lines, b""]).decode(), rows[-1][0] if more else max(last, after), more)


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

    `evals` names releases whose eval results lose their cases, and keep their counts.
    """
    reason = checked_reason(reason)
    if not (ids or runs or tenant or evals):
        raise InvalidInput("say what to erase", hint="Give intent ids, --run ID, --tenant NAME or --evals R.")
    with context.write() as tx:
        whole = [*runs, *(ledger.runs_of_tenant(tx, checked_name(tenant, "a tenant")) if tenant else ())]
        for run in whole:
            if (status := find_run(tx, run).status) not in (RunStatus.FINISHED, RunStatus.CANCELLED):
                raise Refused(f"run {run} is {status}", hint=f"Let it finish, or `backstay runs cancel {run}`.")
            ledger.erase_run_data(tx, run)
        subjects = {find_intent(tx, intent_id).id for intent_id in ids} | set(ledger.intents_of_runs(tx, whole))
        rows = intents.among(tx, subjects.union(ledger.compensations_of(tx, subjects)))
        payloads = 0
        for row in rows:
            if row.outcome in PENDING | UNSETTLED:
                raise Refused(
                    f"{row.id} is {row.outcome}, and can't be settled without its arguments",
                    hint=f"Settle it first; `backstay why {row.id}` says how.",
                )
            if erased := ledger.erase_payloads(tx, row.id):
                intents.advance(tx, row, "erased", facts={"reason": reason})
                payloads += erased
        results = sum(evidence.erase_details(tx, find_release(tx, release).digest, "eval") for release in evals)
        events.record(tx, "erasure", intents=len(rows), runs=len(whole), evals=results, reason=reason)
    context.store.dialect.scrub()
    return Erasure(len(rows), payloads, len(whole), results)
