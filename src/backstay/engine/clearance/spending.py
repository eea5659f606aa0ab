"""Weighing a call against its budgets under the agent's lock, and acting when one has no room."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from backstay.core.budgets import Meter, Overrun
from backstay.core.calls import Call
from backstay.core.snapshot import Snapshot
from backstay.store import agents, budgets, events
from backstay.store.budgets import Exhaustion
from backstay.store.transaction import Transaction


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
