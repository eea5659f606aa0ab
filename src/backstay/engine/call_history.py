"""Reads what the store holds that bears on a call: its earlier attempts, equal calls, and what its budgets have left.

A call's identity follows from its tool's schema, which says what is a decimal, a UUID, a time or a default. So Backstay
0.2, or a release with another schema, may have recorded an equal call under another identity.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from backstay.core.budgets import Meter, Overrun
from backstay.core.calls import UNSETTLED, Call, Identity, IntentRow, Outcome, fingerprint_of
from backstay.core.errors import InvalidInput
from backstay.core.fence import History
from backstay.core.keys import key_of
from backstay.core.release import Tool
from backstay.core.runs import RunRow
from backstay.core.schemas import digest_of, shape_of
from backstay.core.snapshot import Snapshot
from backstay.engine.catalog import Catalog
from backstay.engine.settlement import expire_if_overdue
from backstay.store import agents, budgets, events, intents, runs
from backstay.store.budgets import Exhaustion
from backstay.store.transaction import Transaction


def history_of(tx: Transaction, catalog: Catalog, call: Call) -> History:
    """Returns the intents that the fence weighs a call against. An attempt that is overdue becomes unknown first."""
    run = run_of(tx, call)
    if call.slot is None:
        return History(run, _same_read(tx, call))
    same = expire_if_overdue(tx, intents.by_request(tx, call.run, call.turn, call.slot))
    owner = _fingerprint_owner(tx, catalog, call)
    if any(row and row.tool != call.tool for row in (same, owner)):
        raise InvalidInput("the call's request key belongs to another tool")
    unconfirmed = intents.among(tx, call.unconfirmed_effects)
    later = _sent_after(tx, same, unconfirmed) if same and unconfirmed else ()
    return History(run, same, owner, unconfirmed, tx.now, later)


def run_of(tx: Transaction, call: Call) -> RunRow:
    """Returns the call's run, or raises `InvalidInput` if the call misstates its release or its tenant."""
    run = runs.get(tx, call.run)
    if run is None or (run.holder == call.holder and (run.release, run.tenant) != (call.release, call.tenant)):
        raise InvalidInput(f"the call does not belong to run {call.run}")
    return run


def _sent_after(tx: Transaction, first: IntentRow, others: list[IntentRow]) -> set[str]:
    """Returns the ids of those of the other intents that followed the first."""
    # A request that arrived late is recorded after those that followed it, but a worker's ids keep their order.
    asked_later = {each.id for each in others if each.worker == first.worker and each.id > first.id}
    return asked_later | events.cleared_after(tx, first.id, [each.id for each in others])


def _same_read(tx: Transaction, call: Call) -> IntentRow | None:
    """Returns the plan or the approval that a read takes up. A read has no request key to find it by."""
    if call.intent:
        plan = intents.get(tx, call.intent)
        is_its_own = plan and (plan.run, plan.tool) == (call.run, call.tool) and not plan.is_write
        return plan if plan and is_its_own and (not plan.attempts or plan.token == call.token) else None
    asked = [row for row in runs.approvals(tx, call.run, call.turn, call.tool, call.digest) if not row.is_write]
    # An approval allows one answer, so it is spent unless its read failed.
    if asked and (asked[0].token == call.token or asked[0].outcome not in (Outcome.SENDING, Outcome.SUCCEEDED)):
        return asked[0]
    return None


def other_identities(catalog: Catalog, call: Call) -> list[Identity]:
    """Returns the identities that other releases would have given a write, beyond those that the call carries."""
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


def _fingerprint_owner(tx: Transaction, catalog: Catalog, call: Call) -> IntentRow | None:
    """Returns the intent that has a write's fingerprint, with the call's own digest if their arguments are equal."""

    def by_hold(fingerprint: str) -> IntentRow | None:
        return expire_if_overdue(tx, intents.by_hold(tx, fingerprint))

    def stands(row: IntentRow | None) -> bool:
        if row is None or (row.compensated_by and row.run != call.run):
            return False
        return row.outcome == Outcome.SUCCEEDED or row.outcome in UNSETTLED

    def as_recorded_by(row: IntentRow) -> Identity | None:
        tool = catalog.release(tx, row.release).spec.tools.get(call.tool)
        return _identity_under(tool, call) if tool else None

    owner, given, others = by_hold(call.fingerprint), call.as_given, other_identities(catalog, call)
    if given and not stands(owner) and stands(row := by_hold(given.fingerprint)):
        owner = row
    for other in others:
        # Under a third schema, the same fingerprint may stand for other values.
        if not stands(owner) and (row := by_hold(other.fingerprint)) and stands(row):
            recorded = as_recorded_by(row)
            owner = row if recorded and recorded.fingerprint == other.fingerprint else owner
    # The caller's word is enough for a replay or a hold, but not for a resend under an approval of other arguments.
    if owner is None or (owner.run == call.run and owner.outcome in UNSETTLED):
        return owner
    equals = (given, as_recorded_by(owner) if others else None)
    return replace(owner, digest=call.digest) if any(each and each.digest == owner.digest for each in equals) else owner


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
