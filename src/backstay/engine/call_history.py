"""Reads what the store holds that bears on a call: equal calls, and what its budgets have left."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from backstay.core.budgets import Meter, Overrun
from backstay.core.calls import UNSETTLED, Call, Identity, IntentRow, Outcome, fingerprint_of
from backstay.core.errors import InvalidInput
from backstay.core.keys import key_of
from backstay.core.release import Tool
from backstay.core.schemas import digest_of, shape_of
from backstay.core.snapshot import Snapshot
from backstay.engine.catalog import Catalog
from backstay.engine.settlement import expire_if_overdue
from backstay.store import agents, budgets, events, intents
from backstay.store.budgets import Exhaustion
from backstay.store.transaction import Transaction


def other_identities(catalog: Catalog, call: Call) -> list[Identity]:
    """Returns what other releases would have recorded a write as, unless that is its own identity or its spelling."""
    versions = catalog.tool_versions.get((call.release, call.tool))
    if not versions or call.slot is None or call.problem:
        return []
    found = []
    covered = [call.args, shape_of(versions[0].schema).identity(call.args)]
    for tool in versions[1:]:
        if (normal := shape_of(tool.schema).identity(call.args)) not in covered:
            covered.append(normal)
            found.append(_identity_under(tool, call))
    return [identity for identity in found if identity]


def _identity_under(tool: Tool, call: Call) -> Identity | None:
    digest = digest_of(shape_of(tool.schema).identity(call.args))
    if call.key is None:
        return Identity(digest, fingerprint_of(call.tenant, call.tool, digest))
    if tool.key is None:
        return Identity(digest, call.fingerprint)  # Its key is a step.
    with suppress(InvalidInput):
        parts = key_of(tool, call.args, call.run, call.tenant, call.context)[1]
        return Identity(digest, fingerprint_of(call.tenant, call.tool, parts))
    return None


def holder_of(tx: Transaction, catalog: Catalog, call: Call) -> IntentRow | None:
    """Returns the intent that holds a write, with the call's own digest if their arguments are equal."""

    def by_hold(fingerprint: str) -> IntentRow | None:
        return expire_if_overdue(tx, intents.by_hold(tx, fingerprint))

    def stands(row: IntentRow | None) -> bool:
        if row is None or (row.compensated_by and row.run != call.run):
            return False
        return row.outcome == Outcome.SUCCEEDED or row.outcome in UNSETTLED

    def as_recorded_by(row: IntentRow) -> Identity | None:
        tool = catalog.release(tx, row.release).spec.tools.get(call.tool)
        return _identity_under(tool, call) if tool else None

    holder, given, others = by_hold(call.fingerprint), call.as_given, other_identities(catalog, call)
    if given and not stands(holder) and stands(row := by_hold(given.fingerprint)):
        holder = row
    for other in others:
        # Under a third schema, the same fingerprint may stand for other values.
        if not stands(holder) and (row := by_hold(other.fingerprint)) and stands(row):
            recorded = as_recorded_by(row)
            holder = row if recorded and recorded.fingerprint == other.fingerprint else holder
    # The caller's word is enough for a replay or a hold, but not for a resend under an approval of other arguments.
    if holder is None or (holder.run == call.run and holder.outcome in UNSETTLED):
        return holder
    equals = (given, as_recorded_by(holder) if others else None)
    return (
        replace(holder, digest=call.digest) if any(each and each.digest == holder.digest for each in equals) else holder
    )


def overruns(tx: Transaction, snapshot: Snapshot, call: Call) -> Iterator[Overrun]:
    """Yields each budget that has no room for the call."""
    release = snapshot.live.get(call.release)
    rules = release.tools.get(call.tool) if release else None
    if rules is None or not rules.meters or call.problem:
        return
    amounts = rules.bill(call).amounts
    for meter in rules.meters:
        scope, needed = meter.scope(call), meter.units(amounts)
        spent = budgets.refresh(tx, meter.counter(scope))
        if needed is None:
            yield Overrun(meter, scope, spent, None)
        elif needed and spent + needed > meter.limit:
            yield Overrun(meter, scope, spent, needed, tx.now, fits_at(tx, meter, scope, spent + needed))


def fits_at(tx: Transaction, meter: Meter, scope: str, wanted: int) -> float | None:
    """Returns when enough of a counter will have freed to bring `wanted` within the limit, if that ever happens."""
    for at, units in budgets.to_free(tx, meter.counter(scope)):
        if (wanted := wanted - units) <= meter.limit:
            return at
    return None


def note_overruns(tx: Transaction, snapshot: Snapshot, call: Call, found: Sequence[Overrun]) -> None:
    """Counts a call that found no room. The first in each window is announced, and sets off the budget's `then`."""
    for overrun in found:
        if overrun.needed is None:
            continue
        meter = overrun.meter
        record = budgets.exhaustion(tx, meter.position, overrun.scope)
        if record is None or (meter.window and tx.now >= record.announced_at + meter.window):
            record = Exhaustion(meter.position, overrun.scope, tx.now, tx.now, 0, 0)
            record = _announce(tx, snapshot, call, overrun, record)
        budgets.put_exhaustion(tx, replace(record, last_at=tx.now, calls=record.calls + 1, needed=overrun.needed))


def _announce(tx: Transaction, snapshot: Snapshot, call: Call, overrun: Overrun, record: Exhaustion) -> Exhaustion:
    meter = overrun.meter
    then = meter.budget.then if snapshot.policy.mode == "enforce" else "observe"
    owner = meter.owner(overrun.scope)
    events.record(
        tx,
        "budget_exhausted",
        policy=snapshot.policy_id,
        budget=str(meter),
        position=meter.position,
        owner=owner,
        spent=f"{meter.amount(overrun.spent):f}",
        limit=f"{meter.amount(meter.limit):f}",
        frees_at=overrun.fits_at,
        then=then,
        release=call.release,
        run=call.run,
        tool=call.tool,
    )
    if then not in ("halt", "rollback") or agents.get(tx).halted is not None:
        return record
    # A rollback is too slow for this transaction, so the agent is halted until it is made.
    reason = f"{owner} exhausted the budget of {meter}"
    agents.halt(tx, reason)
    return replace(record, rollback_of=call.release, halt_reason=reason) if then == "rollback" else record
