"""Replays the ledger's recent calls to show what a policy would have refused, and which budgets would suit them."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Literal

from backstay.control.budgets import EVENTS_A_PAGE, amounts_of
from backstay.control.policy import check_new_policy
from backstay.core.budgets import SPENT, Amounts, Meter, as_number, counted_since, meters_of
from backstay.core.calls import PAUSE_SECONDS, Outcome
from backstay.core.errors import InvalidInput
from backstay.core.fence import refuse_arguments
from backstay.core.policy import Budget, Fault, Policy
from backstay.core.record import Record
from backstay.core.schemas import shape_of
from backstay.core.snapshot import ToolRules
from backstay.engine.operations import Context, Role, operation
from backstay.store import budgets, releases, webhooks
from backstay.store.budgets import SentCall
from backstay.store.transaction import Transaction

_HOUR, _DAY = 3600, 86400
_MOST_DAYS = 3650
_EXAMPLES = 3
_HEADROOM = 2
_AMOUNT = re.compile(r"(^|_)(amount|cents|price|total|cost|usd|eur|gbp|dollars|credits|quantity|qty|gpus?)($|_)")
_BudgetShape = tuple[str, str | None, Literal["turn", "tenant", "release", "agent"], int]
"""A budget less its limit: a tool, a summed argument, whom it is per, and a window."""


class Objection(Record, frozen=True):
    """The calls that one rule of a policy would have stopped."""

    rule: str
    then: str
    calls: int
    runs: int
    first_at: float
    examples: list[str]
    """The ids of the first few."""


class PolicyTrial(Record, frozen=True):
    """How recent calls would have fared under a policy."""

    days: int
    calls: int
    """Those that were sent, and so judged."""
    erased: int
    """Those of them whose arguments are gone, so that not every rule could be applied."""
    objections: list[Objection]
    faults: list[Fault]


class Suggestion(Record, frozen=True):
    """A budget that recent calls stayed well within."""

    budget: Budget
    peak: Decimal
    """The most that they spent of it."""


class _Window:
    """One counter, in memory."""

    __slots__ = ("parts", "total")

    def __init__(self) -> None:
        self.parts: deque[tuple[float, Any]] | None = None
        self.total: Any = 0

    def at(self, now: float) -> Any:
        while self.parts and self.parts[0][0] <= now:
            self.total -= self.parts.popleft()[1]
        return self.total

    def add(self, amount: int | Decimal, now: float, window: int) -> None:
        self.total += amount
        if window:
            self.parts = self.parts or deque()
            self.parts.append((now + window, amount))


class _PausedTurns:
    """Groups the calls of `begin_call` into turns as the fence does. The ledger has a turn for each call."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, float]] = {}
        """By run: the turn that it is in, and when its latest call ended."""

    def regroup(self, call: SentCall) -> SentCall:
        if call.run is None or call.run_first_turn is None:
            return call
        turn, ended_at = self._latest.get(call.run, (call.turn, 0.0))
        if call.first_sent_at - ended_at > PAUSE_SECONDS:
            turn = call.turn
        self._latest[call.run] = turn, max(ended_at, call.returned_at or call.first_sent_at)
        return call._replace(turn=turn)


def _sent_since(context: Context, since: float) -> Iterator[tuple[Transaction, SentCall, Any]]:
    """Yields each call once, in order, with its arguments and the transaction of its page."""
    with context.read() as tx:
        last = webhooks.last_event(tx)
    resent, turns = set[str](), _PausedTurns()
    for after in range(0, last, EVENTS_A_PAGE):
        with context.read() as tx:
            calls = budgets.sent_between(tx, after, after + EVENTS_A_PAGE, since)
            arguments = budgets.arguments_of(tx, (call.id for call in calls))
            for call in calls:
                if call.id not in resent:
                    yield tx, turns.regroup(call), arguments.get(call.id)
                if call.attempts > 1:
                    resent.add(call.id)


def _days_ago(context: Context, days: int) -> float:
    if not 0 < days <= _MOST_DAYS:
        raise InvalidInput(f"the number of days must be from 1 to {_MOST_DAYS}")
    with context.read() as tx:
        return tx.now - days * _DAY


@operation(Role.VIEWER)
def try_policy(context: Context, policy: Policy, days: int = 7) -> PolicyTrial:
    """Check a policy, and say which of the calls that were sent lately it would have stopped. It changes nothing."""
    policy, faults = check_new_policy(context, policy)
    start, judge = _days_ago(context, days), _Replay(policy)
    stopped: defaultdict[tuple[str, str], list[SentCall]] = defaultdict(list)
    calls = erased = 0
    # Earlier calls are not judged, but what they spent counts.
    for tx, call, args in _sent_since(context, counted_since(meters_of(policy), start)):
        rules = judge.rules(context, tx, call)
        amounts = amounts_of(tx, context.catalog, rules.meters, call, args)
        objection = None
        if call.first_sent_at >= start:
            calls, erased = calls + 1, erased + (args is None)
            if objection := judge.objection(rules, call, args, amounts):
                stopped[objection].append(call)
        if call.outcome in SPENT and (objection is None or objection[1] == "approval"):
            judge.spend(rules, call, amounts)
    objections = [
        Objection(
            rule,
            then,
            len(found),
            len({call.run for call in found}),
            found[0].first_sent_at,
            [call.id for call in found[:_EXAMPLES]],
        )
        for (rule, then), found in stopped.items()
    ]
    return PolicyTrial(days, calls, erased, objections, faults)


class _Replay:
    """Applies a policy to past calls, with counters of its own."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._rules: dict[tuple[str, str], ToolRules] = {}
        self._counters: defaultdict[tuple[int, str], _Window] = defaultdict(_Window)
        self._equal = Counter[tuple[str | None, int, str, str]]()
        """The successful writes of `begin_call` that have no key, by run, turn, tool and arguments."""

    def rules(self, context: Context, tx: Transaction, call: SentCall) -> ToolRules:
        key = call.release, call.tool
        if key not in self._rules:
            self._rules[key] = ToolRules(call.tool, context.catalog.release(tx, call.release).spec, self._policy)
        return self._rules[key]

    def objection(self, rules: ToolRules, call: SentCall, args: Any, amounts: Amounts) -> tuple[str, str] | None:
        """Returns the rule that would have stopped the call, and what it would have done."""
        if breaches := self._policy.tool_breaches(rules.spec, call.tool):
            return breaches[0], "block"
        if args is not None and refuse_arguments(rules, args):
            return f"the arguments of {call.tool}", "block"
        over = [meter for meter in rules.meters if self._is_over(meter, call, meter.units(amounts), args)]
        for meter in over:
            if meter.budget.then != "approval":
                return f"the budget of {meter}", meter.budget.then
        most = self._policy.repeats
        ordinal = int((call.slot or "").partition(".")[2] or 0)
        if most is not None and max(ordinal, self._equal[call.run, call.turn, call.tool, call.digest]) >= most:
            return f"repeats of {call.tool}", "block"
        if over:
            return f"the budget of {over[0]}", "approval"
        return (f"approval of {call.tool}", "approval") if args is not None and rules.needs_approval(args) else None

    def _is_over(self, meter: Meter, call: SentCall, units: int | None, args: Any) -> bool:
        if not units:
            return units is None and args is not None
        spent: int = self._counters[meter.position, meter.scope(call)].at(call.first_sent_at)
        return spent + units > meter.limit

    def spend(self, rules: ToolRules, call: SentCall, amounts: Amounts) -> None:
        if call.run_first_turn is not None and call.slot and not call.keyed and call.outcome == Outcome.SUCCEEDED:
            self._equal[call.run, call.turn, call.tool, call.digest] += 1
        for meter in rules.meters:
            counter = self._counters[meter.position, meter.scope(call)]
            counter.add(meter.units(amounts) or 0, call.first_sent_at, meter.window)


@operation(Role.VIEWER)
def suggest_budgets(context: Context, days: int = 30) -> list[Suggestion]:
    """Draft budgets for each write tool, at about twice the most that it spent lately.

    The calls of a release that was rolled back from are left out.
    """
    since = _days_ago(context, days)
    with context.read() as tx:
        revoked = {row.id for row in releases.every(tx) if row.revoked}
    counters: defaultdict[tuple[_BudgetShape, Any], _Window] = defaultdict(_Window)
    peaks: dict[_BudgetShape, int | Decimal] = {}
    # A sum is suggested only if every call gave it, since the budget refuses one that doesn't.
    calls, gave = Counter[str](), Counter[tuple[str, str]]()
    with_tenants: set[str] = set()
    for tx, call, args in _sent_since(context, since):
        tool = context.catalog.release(tx, call.release).spec.tools[call.tool]
        if tool.effect != "write" or call.release in revoked or call.outcome not in SPENT:
            continue
        spending: list[tuple[_BudgetShape, Any, int | Decimal]] = [
            ((call.tool, None, "turn", 0), (call.run, call.turn), 1),
            ((call.tool, None, "release", _HOUR), None, 1),
        ]
        calls[call.tool] += isinstance(args, dict)
        if call.tenant:
            with_tenants.add(call.tool)
        for name, value in shape_of(tool.schema).filled(args).items() if isinstance(args, dict) else ():
            if _AMOUNT.search(name.lower()) and (number := as_number(value)) is not None:
                gave[call.tool, name] += 1
                spending.append(((call.tool, name, "agent", _DAY), None, max(number, 0)))
                # Calls with no tenant share one tenant's budget.
                spending.append(((call.tool, name, "tenant", _DAY), call.tenant, max(number, 0)))
        for kind, scope, amount in spending:
            counters[kind, scope].add(amount, call.first_sent_at, kind[3])
            peaks[kind] = max(peaks.get(kind, 0), counters[kind, scope].at(call.first_sent_at))
    return [
        _suggestion(kind, peak)
        for kind, peak in sorted(peaks.items(), key=lambda item: item[0][0])
        if peak and (kind[1] is None or gave[kind[0], kind[1]] == calls[kind[0]])
        if kind[2] != "tenant" or kind[0] in with_tenants
    ]


def _suggestion(kind: _BudgetShape, peak: int | Decimal) -> Suggestion:
    tool, summed, per, window = kind
    wanted = math.ceil(peak * _HEADROOM)
    step = 10 ** (len(str(wanted)) - 1)
    limit = -(-wanted // step) * step
    calls, most = (None, limit) if summed else (limit, None)
    budget = Budget(tool, per, calls, summed, most, {_HOUR: "1h", _DAY: "1d"}.get(window))
    return Suggestion(budget, Decimal(peak))
