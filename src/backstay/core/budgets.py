"""Budgets: what a call costs, which counters it is charged to, and what is said when one has no room.

A *meter* is what a budget counts, whatever its limit. It has a *counter* for each turn, run, tenant or release.
Counters hold whole *units*, so that SQL adds them exactly: one call, or the 15th significant digit of a sum's limit.
"""

import time
from collections.abc import Collection
from decimal import ROUND_CEILING, Context, Decimal
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any, Protocol

from backstay.core.calls import Call, Outcome
from backstay.core.policy import Budget, Policy, seconds_in
from backstay.core.record import Record
from backstay.core.schemas import as_decimal
from backstay.core.values import to_text
from backstay.core.wording import duration, plural

SPENT = frozenset({Outcome.SENDING, Outcome.UNKNOWN, Outcome.SUCCEEDED})
"""The outcomes with which a call counts against its budgets."""

SLICES = 1000
"""The number of slices in a window. What was spent in one slice leaves the window together."""

_SIGNIFICANT_DIGITS = 15
ITEM = "[]"

_MOST_UNITS = 10**18
# A context of our own, since the application may have lowered its thread's precision.
_EXACT = Context(prec=2000, rounding=ROUND_CEILING)

Amounts = dict[str, int | Decimal]
"""The amount that a call gave for each argument that a budget sums."""


class Spender(Protocol):
    """The fields of a call, or of its intent, that say which counter it is charged to."""

    @property
    def run(self) -> str | None: ...
    @property
    def turn(self) -> int: ...
    @property
    def tenant(self) -> str | None: ...
    @property
    def release(self) -> str: ...


class Charge(Record, frozen=True, array_like=True):
    """What one call takes from one counter. An intent keeps its charges, so that they can be given back."""

    counter: str
    window: int
    """In seconds, or 0 if what is spent never frees."""
    units: int
    limit: int


class Meter:
    """A budget, ready to be applied to calls."""

    def __init__(self, budget: Budget, position: int, ids: dict[str, str] | None = None) -> None:
        """`ids` has the store's name for each definition that it counts."""
        self.budget, self.position = budget, position
        self.patterns = _listed(budget.tool)
        self.paths = {name: path_of(name) for name in _listed(budget.sum)}
        self.window = int(seconds_in(budget.window) or 0)
        limit = as_number(budget.max) if self.paths else budget.calls
        assert limit is not None
        self._exponent = _SIGNIFICANT_DIGITS - 1 - Decimal(limit).adjusted() if self.paths else 0
        self._scale: int = 10 ** max(self._exponent, 0)
        self.limit = self._as_units(limit)
        parts = (sorted(self.patterns), sorted(self.paths), budget.per, self.window, self._exponent)
        self.definition = to_text(parts)
        """What the meter counts, as JSON. Budgets with the same definition share their counters."""
        self.id = (ids or {}).get(self.definition, "")

    def covers(self, tool: str) -> bool:
        """Returns whether calls of this tool count."""
        return any(fnmatchcase(tool, pattern) for pattern in self.patterns)

    def unused_patterns(self, tools: Collection[str]) -> list[str]:
        """Returns those of the budget's names and patterns that match none of these tools."""
        return [pattern for pattern in self.patterns if not any(fnmatchcase(tool, pattern) for tool in tools)]

    def scope(self, call: Spender) -> str:
        """Returns the part of a counter's name that says whose it is: the call's turn, run, tenant or release."""
        match self.budget.per:
            case "run":
                return call.run or ""
            case "tenant":
                return call.tenant or ""
            case "release":
                return call.release
            case "turn":
                first = call.first_turn if isinstance(call, Call) else None
                return f"{call.run}:{call.turn if first is None else first}"
        return ""

    def counter(self, scope: str) -> str:
        """Returns the name of a counter in the store."""
        return f"{self.id}:{scope}"

    def units(self, amounts: Amounts) -> int | None:
        """Returns what a call costs, or None if it gave no number for any argument that is summed."""
        if not self.paths:
            return 1
        total = None
        for name in self.paths:
            if name in amounts:
                total = amounts[name] if total is None else _EXACT.add(total, amounts[name])
        return None if total is None else self._as_units(total)

    def _as_units(self, amount: int | Decimal) -> int:
        if isinstance(amount, int) and self._exponent >= 0:
            return min(amount * self._scale, _MOST_UNITS)
        return min(int(_EXACT.to_integral_value(_EXACT.scaleb(amount, self._exponent))), _MOST_UNITS)

    def amount(self, units: int) -> Decimal:
        """Returns units as a number of calls, or as an amount of the summed argument."""
        return Decimal(f"{_EXACT.normalize(_EXACT.scaleb(units, -self._exponent)):f}")

    def owner(self, scope: str) -> str:
        """Returns whose counter it is, in words."""
        match self.budget.per:
            case "agent":
                return "the agent"
            case "turn":
                run, _, turn = scope.rpartition(":")
                return f"turn {turn} of run {run}"
        return f"{self.budget.per} {scope}" if scope else "work with no tenant"

    def __str__(self) -> str:
        limit = f"{self.amount(self.limit):,f} {'+'.join(self.paths)}" if self.paths else plural(self.limit, "call")
        window = f" in {duration(self.window)}" if self.window else ""
        return f"{limit} of {', '.join(self.patterns)} per {self.budget.per}{window}"


class Overrun(Record, frozen=True):
    """A budget that has no room for a call."""

    meter: Meter
    scope: str
    spent: int
    needed: int | None
    """None if the call's amount is no number."""
    now: float = 0.0
    fits_at: float | None = None
    """The time at which enough spending will have left the window."""

    def __str__(self) -> str:
        meter = self.meter
        if self.needed is None:
            return f"it counts against the budget of {meter}, so it must give {' or '.join(meter.paths)} as a number"
        needs = f", and this call needs {meter.amount(self.needed):,f}" if meter.paths else ""
        spent = f"{meter.owner(self.scope)} has spent {meter.amount(self.spent):,f}{needs}"
        return f"it is over the budget of {meter}: {spent}; {self._outlook()}"

    def _outlook(self) -> str:
        if (self.needed or 0) > self.meter.limit:
            return "only a higher limit in the policy makes room"
        if self.fits_at is not None:
            at = time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(self.fits_at + 1))
            return f"enough frees at {at}, in about {duration(self.fits_at + 1 - self.now, roughly=True)}"
        if self.meter.budget.per == "turn":
            return "it frees in the next turn"
        return "it has no window, so only a higher limit in the policy frees it"


class Bill(Record, frozen=True):
    """What a call costs under all of its tool's budgets."""

    amounts: Amounts
    charges: list[Charge]
    is_complete: bool
    """False if a budget could not count the call."""

    def columns(self) -> dict[str, str | None]:
        """Returns the intent's columns. The amounts outlive an erasure, so that a changed budget can count them."""
        amounts = to_text({name: str(amount) for name, amount in self.amounts.items()}) if self.amounts else None
        return {"charges": to_text(self.charges), "amounts": amounts}


def meters_of(policy: Policy, ids: dict[str, str] | None = None) -> list[Meter]:
    """Returns a meter for each of a policy's budgets."""
    return [Meter(budget, position, ids) for position, budget in enumerate(policy.budgets)]


def counted_since(meters: list[Meter], now: float) -> float:
    """Returns the time before which none of these meters counts a call."""
    return min((now - meter.window * (1 + 1 / SLICES) if meter.window else 0 for meter in meters), default=now)


def bill_for(meters: list[Meter], call: Spender, amounts: Amounts) -> Bill:
    """Returns one charge for each counter, with the lowest limit among the budgets that share it."""
    charges: dict[str, Charge] = {}
    is_complete = True
    for meter in meters:
        if (units := meter.units(amounts)) is None:
            is_complete = False
            continue
        charge = Charge(meter.counter(meter.scope(call)), meter.window, units, meter.limit)
        if charge.limit < charges.setdefault(charge.counter, charge).limit:
            charges[charge.counter] = charge
    return Bill(amounts, list(charges.values()), is_complete)


def amounts_in(meters: list[Meter], args: Any) -> Amounts:
    """Returns each summed argument that is a number. A negative one counts as 0, as does a negative item of a list."""
    amounts: Amounts = {}
    for meter in meters:
        for name, path in meter.paths.items():
            if (amount := _amount(args, path)) is not None:
                amounts[name] = amount
    return amounts


def _amount(value: Any, path: tuple[str, ...]) -> int | Decimal | None:
    for depth, step in enumerate(path, 1):
        if step == ITEM and isinstance(value, list):
            items = [amount for item in value if (amount := _amount(item, path[depth:])) is not None]
            return reduce(_EXACT.add, items, Decimal(0)) if len(items) == len(value) else None
        value = value.get(step) if isinstance(value, dict) and step != ITEM else None
    number = as_number(value)
    return None if number is None else max(number, 0)


def as_number(value: Any) -> int | Decimal | None:
    """Returns a number, or a number written as text, exactly as it is written. Anything else gives None."""
    if type(value) is int:
        return value
    return as_decimal(str(value)) if isinstance(value, str | float) else None


def path_of(name: str) -> tuple[str, ...]:
    """Returns the steps of a name such as `lines[].cents`."""
    return tuple(name.replace(ITEM, f".{ITEM}").split("."))


def _listed(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names or ()))
