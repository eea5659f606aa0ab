"""The simulated agent as plain data, and what really happened to it. The checker knows no more than this."""

from dataclasses import dataclass, field
from typing import NamedTuple

AGENT = "simulated"
ROLLING = "rolling"
"""The reason that an operator gives for a promotion or rollback that may be a rollout."""
OFFLINE_SECONDS = 2


class Edition(NamedTuple):
    code: str
    writes: int
    reads: tuple[int, ...]
    in_flight: str
    evaluated: bool = True


RELEASES = {
    "r1": Edition("a", 1, (1,), "replan"),
    "r2": Edition("a", 1, (1,), "drain"),
    "r3": Edition("b", 2, (1, 2), "replan"),
    "r4": Edition("a", 2, (1, 2), "drain", evaluated=False),
    "r5": Edition("b", 1, (1, 2), "cancel"),
}
TOOLS = {
    "launch": {"reconcile": "tools:find", "compensate": "tools:undo"},
    "email": {},
    "switch": {"reconcile": "tools:find"},
    "notify": {"reconcile": "tools:find", "idempotent": True},
    "pay": {"reconcile": "tools:find", "compensate": "tools:undo", "key": "{order}"},
    "refund": {"reconcile": "tools:find", "key": "{order}", "approval": True},
    "deploy": {"reconcile": "tools:find"},
    "look": {"effect": "read"},
}
POLICIES = {
    "open": {},
    "careful": {"approval": {"deploy": True}},
    "frugal": {"arguments": {"pay": {"properties": {"amount": {"maximum": 10}}}}},
    "narrow": {"tools": [name for name in TOOLS if name != "email"]},
}
_UNKEYED = ["launch", "email", "switch", "notify", "deploy"]
BUDGETS = [
    [{"tool": _UNKEYED, "calls": 3, "per": "agent", "window": 2}, {"tool": _UNKEYED, "calls": 4, "per": "run"}],
    [{"tool": _UNKEYED, "calls": 6, "per": "release", "window": 5}],
    [
        {"tool": ["pay", "refund"], "sum": "amount", "max": 30, "per": "agent", "window": 4},
        {"tool": ["pay"], "calls": 1, "per": "agent", "window": 4, "then": "approval"},
    ],
]
"""In an episode that has budgets, each policy that is set in the storm has one of these lists."""


def needs_approval(policy, tool):
    return tool == "refund" or (policy, tool) == ("careful", "deploy")


def is_forbidden(policy, tool, args):
    return (policy, tool) == ("narrow", "email") or ((policy, tool) == ("frugal", "pay") and args["amount"] > 10)


@dataclass(eq=False)
class Task:
    """One thing that a run means to do once, however often and in whatever words it asks."""

    name: str
    tool: str
    wordings: list[dict]
    step: str | None = None
    twins: bool = False
    """It is two equal calls, made on purpose and at the same time."""
    tried: bool = False
    awaiting: tuple[str, dict] | None = None
    """An intent that wanted approval, and its arguments."""


@dataclass(eq=False)
class Tenure:
    """One holder's time with a run."""

    run: str
    process: object
    rivals: list
    """The holders that had entered before this one began to."""
    release: str | None = None
    entered_at: int = 0
    displaced: bool = False
    began_offline: bool = False
    receipts: list = field(default_factory=list)


@dataclass(eq=False)
class Call:
    tenure: Tenure
    task: Task
    args: dict
    began_at: int
    """Like `planned_at`, a place in the ledger."""
    began: float
    planned_at: int | None = None
    planned_under: str | None = None
    over: bool = False
    outcome: str | None = None
    requests: list = field(default_factory=list)


@dataclass(eq=False)
class Request:
    """One invocation of a tool or a compensator."""

    intent: str
    key: str
    tool: str
    args: dict
    code: str
    process: object
    call: Call | None
    started: float
    undoes: str | None = None
    left: bool = False
    landed: float | None = None
    lost: bool = False
    answered: bool = False
    effect: "Applied | None" = None

    @property
    def may_yet_land(self):
        return self.landed is None and not self.lost and (self.left or not self.process.dead)


@dataclass(eq=False)
class Applied:
    """An entry in the provider's log."""

    number: int
    request: Request
    undone: int = 0
    freed: bool = False

    @property
    def receipt(self):
        return {"number": self.number}
