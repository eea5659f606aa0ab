"""Counts past calls for a new budget, and reports how full each budget is."""

from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal

from backstay.core.budgets import SPENT, Amounts, Bill, Meter, amounts_in, bill_for, counted_since, meters_of
from backstay.core.policy import Policy
from backstay.core.record import Record
from backstay.core.schemas import shape_of
from backstay.core.snapshot import Snapshot
from backstay.core.values import decode
from backstay.core.wording import first_few, plural
from backstay.engine.call_history import fits_at
from backstay.engine.catalog import Catalog
from backstay.engine.operations import Context
from backstay.store import agents, budgets, runs, webhooks
from backstay.store.budgets import Exhaustion, SentCall
from backstay.store.transaction import Transaction

EVENTS_A_PAGE = 2000

_MOST_ROUNDS = 10
_COUNTERS_A_SWEEP = 2000
_MOST_SHOWN = 3
_MOST_EXAMINED = 100
_RECENT_SECONDS = 3600


@contextmanager
def counted_for(context: Context, policy: Policy) -> Iterator[Transaction]:
    """Opens a transaction in which the policy's budgets count every call so far.

    Nearly all are counted before it, a page at a time, so that neither a halt nor a call waits for long.
    """
    while True:
        meters, after, policy_since = _count_history(context, policy) if policy.budgets else ([], 0, None)
        with context.write() as tx:
            # Otherwise another policy came in between, and dropped the new meters.
            if policy_since in (None, agents.get(tx).policy_epoch):
                count_after(tx, context.catalog, meters, after)
                yield tx
                return


def _count_history(context: Context, policy: Policy) -> tuple[list[Meter], int, int]:
    """Returns the new meters, the last event that they have counted, and the epoch of the policy in force."""
    with context.write() as tx:
        snapshot = context.catalog.snapshot(tx)
        budgets.add_meters(tx, (meter.definition for meter in meters_of(policy)))
        counted = {meter.definition for meter in meters_of(snapshot.policy)}
        meters = [meter for meter in meters_of(policy, budgets.meter_ids(tx)) if meter.definition not in counted]
    after = 0
    for _ in range(_MOST_ROUNDS if meters else 0):
        last = context.store.last_settled_event(context.agent)
        if last - after <= EVENTS_A_PAGE:
            break
        for start in range(after, last, EVENTS_A_PAGE):
            with context.read() as tx:
                found = _to_count(tx, context.catalog, meters, start, min(start + EVENTS_A_PAGE, last))
            if found:
                with context.write() as tx:
                    _count(tx, meters, found)
        after = last
    return meters, after, snapshot.policy_since


def count_after(tx: Transaction, catalog: Catalog, meters: list[Meter], after: int) -> None:
    """Counts the calls that were cleared or recovered after an event, unless they are counted already."""
    last = webhooks.last_event(tx) if meters else 0
    for start in range(after, last, EVENTS_A_PAGE):
        _count(tx, meters, _to_count(tx, catalog, meters, start, start + EVENTS_A_PAGE))


def _to_count(tx: Transaction, catalog: Catalog, meters: list[Meter], after: int, last: int) -> dict[str, Amounts]:
    """Returns, by intent, the amounts of the calls that a range of events cleared and that any of the meters covers."""
    since = counted_since(meters, tx.now)
    calls = budgets.sent_between(tx, after, last, since)
    covering = _by_tool(meters, calls)
    calls = [call for call in calls if covering[call.tool]]
    summed = (call.id for call in calls if any(meter.paths for meter in covering[call.tool]))
    arguments = budgets.arguments_of(tx, summed)
    return {call.id: amounts_of(tx, catalog, covering[call.tool], call, arguments.get(call.id)) for call in calls}


def amounts_of(tx: Transaction, catalog: Catalog, meters: list[Meter], call: SentCall, args: object) -> Amounts:
    """Returns the amounts that a call was charged for before, and those in its arguments unless they were erased."""
    kept: Amounts = {name: Decimal(text) for name, text in decode(call.amounts or "{}").items()}
    tool = catalog.release(tx, call.release).spec.tools.get(call.tool)
    return amounts_in(meters, shape_of(tool.schema).filled(args)) | kept if tool and args is not None else kept


def _count(tx: Transaction, meters: list[Meter], found: dict[str, Amounts]) -> None:
    # Read again under the lock, since a call may have failed meanwhile.
    calls = budgets.sent_among(tx, found)
    covering, in_use = _by_tool(meters, calls), set(budgets.meter_ids(tx).values())
    rows, spending = [], []
    for call in calls:
        before = [each for each in budgets.charges_in(call.charges) if each.counter.partition(":")[0] in in_use]
        counters = {charge.counter for charge in before}
        charges = bill_for(covering[call.tool], _in_live_turn(call), found[call.id]).charges
        if new := [charge for charge in charges if charge.counter not in counters]:
            rows.append({"id": call.id} | Bill(found[call.id], before + new, True).columns())
            spending += [(charge, call.first_sent_at) for charge in new if call.outcome in SPENT]
    budgets.set_charges(tx, rows)
    budgets.spend(tx, spending)


def _in_live_turn(call: SentCall) -> SentCall:
    """Gives a call of `begin_call` the turn that the fence charges its run's calls to, if no pause has followed it."""
    return call if call.run_first_turn is None else call._replace(turn=min(call.turn, call.run_first_turn))


def _by_tool(meters: list[Meter], calls: list[SentCall]) -> dict[str, list[Meter]]:
    return {tool: [meter for meter in meters if meter.covers(tool)] for tool in {call.tool for call in calls}}


def sweep_counters(context: Context) -> None:
    """Removes the counters of dropped budgets, and what has left its window, a page at a time."""
    after: str | None = ""
    while after is not None:
        with context.write() as tx:
            after = budgets.sweep(tx, after, _COUNTERS_A_SWEEP)
        context.store.let_others_write()


class CounterUse(Record, frozen=True):
    """What one turn, run, tenant or release, or the agent, has spent of a budget."""

    owner: str
    """Such as `tenant acme`."""
    spent: Decimal
    share: float
    """Of the limit. Approved calls can take it above 1."""
    frees_at: float | None
    """When the latest call that found no room would fit, or else when the oldest spending frees."""
    over: int
    """How many calls found no room, if the latest of them would still find none."""


class BudgetUse(Record, frozen=True):
    """A budget of the policy in force, with its fullest counters."""

    position: int
    budget: str
    """In words."""
    limit: Decimal
    then: str
    fullest: list[CounterUse]
    """Of runs and turns, only those under way or that found no room in the last hour."""


def budget_use(tx: Transaction, snapshot: Snapshot) -> list[BudgetUse]:
    """Returns how full each budget is."""
    meters = meters_of(snapshot.policy, budgets.meter_ids(tx)) if snapshot.policy.budgets else []
    return [
        BudgetUse(each.position, str(each), each.amount(each.limit), each.budget.then, _fullest(tx, snapshot, each))
        for each in meters
    ]


def _fullest(tx: Transaction, snapshot: Snapshot, meter: Meter) -> list[CounterUse]:
    per = meter.budget.per
    since = tx.now - _RECENT_SECONDS if per in ("run", "turn") else 0
    exhausted = {each.scope: each for each in budgets.exhaustions(tx, meter.position, since, _MOST_EXAMINED)}
    if per == "release":
        scopes = list(snapshot.live)
    elif per in ("run", "turn"):
        running = runs.running(tx, _MOST_EXAMINED)
        scopes = [*exhausted, *(run if per == "run" else f"{run}:{turn}" for run, turn in running)]
    else:
        scopes = [*exhausted, *budgets.fullest(tx, meter.id, has_window=bool(meter.window), most=_MOST_SHOWN)]
    uses = [_use(tx, meter, scope, exhausted.get(scope)) for scope in dict.fromkeys(scopes)]
    shown = (use for use in uses if use.spent or use.over)
    return sorted(shown, key=lambda use: (not use.over, -use.share))[:_MOST_SHOWN]


def _use(tx: Transaction, meter: Meter, scope: str, exhausted: Exhaustion | None) -> CounterUse:
    parts = budgets.to_free(tx, meter.counter(scope))
    spent = sum(units for _, units in parts) if meter.window else budgets.total(tx, meter.counter(scope))
    frees_at, over = parts[0][0] if parts else None, 0
    # A call that is above the whole limit says nothing of the counter, so it is shown only for an hour.
    if exhausted and spent + exhausted.needed > meter.limit:
        if exhausted.needed <= meter.limit:
            frees_at, over = fits_at(tx, meter, scope, spent + exhausted.needed), exhausted.calls
        elif tx.now - exhausted.last_at < _RECENT_SECONDS:
            over = exhausted.calls
    return CounterUse(
        meter.owner(scope), meter.amount(spent), spent / meter.limit if meter.limit else 1, frees_at, over
    )


def exhausted_budgets(uses: list[BudgetUse]) -> Iterator[tuple[str, str]]:
    """Yields a problem and a command for each budget that is blocking calls."""
    for use in uses:
        if use.then != "approval" and (full := [counter for counter in use.fullest if counter.over]):
            calls = plural(sum(counter.over for counter in full), "call")
            owners = first_few([counter.owner for counter in full], _MOST_SHOWN)
            yield (
                f"the budget of {use.budget} had no room for {calls} of {owners}",
                "backstay effects --outcome BLOCKED",
            )
