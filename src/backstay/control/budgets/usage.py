"""How full each budget is."""

from collections.abc import Iterator
from decimal import Decimal

from backstay.core.budgets import Meter, meters_of
from backstay.core.record import Record
from backstay.core.snapshot import Snapshot
from backstay.core.wording import first_few, plural
from backstay.engine.clearance.spending import fits_at
from backstay.store import budgets, runs
from backstay.store.budgets import Exhaustion
from backstay.store.transaction import Transaction

_MOST_SHOWN = 3
_MOST_EXAMINED = 100
_RECENT_SECONDS = 3600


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
    # A call that is above the whole limit says nothing of the counter, so it is shown only while it is news.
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
