"""Guarantee 9, and that a budget blocks no call that it has room for. It imports nothing from Backstay."""

import json

_SPENT = ("SENDING", "UNKNOWN", "SUCCEEDED")
_FREES_LATE_BY = 0.001
"""As a share of the window."""


class BudgetChecker:
    def __init__(self, scheduler, store):
        self._scheduler, self._store = scheduler, store
        self.in_force = []
        self._first_cleared = {}

    def policy_set(self, policy):
        bodies = [
            json.loads(body) for (body,) in self._store.sql("SELECT body FROM policies WHERE id = :id", id=policy)
        ]
        self.in_force = [budget for body in bodies for budget in body["budgets"]]

    def cleared(self, intent, facts, is_clock_true):
        if intent in self._first_cleared:
            return
        for budget in self._over(intent, 0, is_clock_true):
            if budget["then"] != "approval" or not facts.get("approver"):
                self._scheduler.fail(9, f"{intent.id} was cleared past the budget {budget}")
            self._scheduler.tally["budget: passed with an approval"] += 1
        self._first_cleared[intent] = self._store.clock()

    def refused(self, intent, is_clock_true):
        self._scheduler.tally["budget: blocked a call"] += 1
        if is_clock_true and not any(self._over(intent, _FREES_LATE_BY, True)):
            self._scheduler.fail(5, f"{intent.id} was blocked by a budget, and each has room for it")

    def _over(self, intent, slack, is_clock_true):
        for budget in self.in_force:
            if intent.tool not in budget["tool"] or (budget["window"] and not is_clock_true):
                continue
            # The store keeps times to the millisecond.
            since = budget["window"] and self._store.clock() - budget["window"] * (1 + slack) + (
                -0.002 if slack else 0.002
            )
            per = budget["per"]
            counted = [
                other
                for other, at in self._first_cleared.items()
                if other.outcome in _SPENT and other.tool in budget["tool"] and at > (since or 0)
                if per == "agent" or getattr(other, per) == getattr(intent, per)
            ]
            spent = sum(each.args[budget["sum"]] if budget["sum"] else 1 for each in [*counted, intent])
            if spent > (budget["max"] if budget["sum"] else budget["calls"]):
                yield budget
