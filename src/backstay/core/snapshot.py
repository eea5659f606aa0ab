"""All that may run at one epoch: the live releases, the work that each takes, and the rules of their tools."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from hashlib import sha256
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from backstay.core.budgets import Bill, Meter, amounts_in, bill_for, meters_of
from backstay.core.calls import Call, PlannedAt
from backstay.core.errors import InvalidInput, Refused
from backstay.core.policy import Policy
from backstay.core.record import Record
from backstay.core.release import Spec, Tool
from backstay.core.runs import Place
from backstay.core.schemas import NotANumber, Shape, Validator, compile_schema, defaults_of, shape_of, violation
from backstay.core.values import checked_name
from backstay.core.workers import is_same_place


class Stage(StrEnum):
    """Where a release stands, from its creation to its retirement."""

    CANDIDATE = "candidate"
    CANARY = "canary"
    ACTIVE = "active"
    OUTGOING = "outgoing"
    DRAINING = "draining"
    RETIRED = "retired"


class CanaryScope(Record, frozen=True):
    """The work that a canary takes: any that matches one of these fields."""

    percent: float = 0
    tenants: list[str] = []
    workers: list[str] = []
    workspaces: list[str] = []
    ramp: list[float] = []
    """The percentages still to come."""

    def covers(self, release: str, run: str, tenant: str | None, place: Place) -> bool:
        """Says whether the canary `release` takes this run."""
        if tenant in self.tenants or place.worker in self.workers or self.has_workspace(place.workspace):
            return True
        # Salted by the release, so that the same runs don't meet every canary.
        bucket = int.from_bytes(sha256(f"{release}\n{run}".encode()).digest()[:4]) / 2**32
        return bucket * 100 < self.percent

    def has_workspace(self, workspace: str | None) -> bool:
        """Says whether the scope names this workspace."""
        return workspace is not None and any(is_same_place(workspace, wanted) for wanted in self.workspaces)

    def check(self) -> None:
        """Raises `InvalidInput` if the scope takes no work or all of it, or if its ramp doesn't rise."""
        steps = [self.percent, *self.ramp]
        if not (self.percent or self.tenants or self.workers or self.workspaces):
            raise InvalidInput(
                "a canary needs a scope", hint="Give --percent, --ramp 5,25,100, --tenant, --worker or --workspace."
            )
        if not 0 <= self.percent < 100:
            raise InvalidInput(f"a canary starts above 0% and below 100%, not at {self.percent:g}%")
        if not all(step < following <= 100 for step, following in pairwise(steps)):
            raise InvalidInput("each step of a ramp must be above the one before, and at most 100")
        for name in (*self.tenants, *self.workers, *self.workspaces):
            checked_name(name, "a name in a canary's scope")

    def widened(self) -> "CanaryScope | None":
        """Returns the scope at the ramp's next step, or None if that step is all the work."""
        return None if self.ramp[0] == 100 else replace(self, percent=self.ramp[0], ramp=self.ramp[1:])

    def describe(self) -> str:
        """Returns the scope in words, such as `5% of runs, then 25%`."""
        named = {"tenants": self.tenants, "workers": self.workers, "workspaces": self.workspaces}
        parts = [f"{self.percent:g}% of runs"] if self.percent else []
        parts += [f"{kind} {', '.join(names)}" for kind, names in named.items() if names]
        return "; ".join(parts) + "".join(f", then {step:g}%" for step in self.ramp)


@dataclass
class ToolRules:
    """One tool of one release under one policy."""

    name: str
    spec: Spec
    policy: Policy
    meter_ids: dict[str, str] | None = None
    """The store's name for each meter. A worker that is offline has none, and spends nothing."""

    @cached_property
    def meters(self) -> list[Meter]:
        """The budgets that its calls count against."""
        return [meter for meter in meters_of(self.policy, self.meter_ids) if meter.covers(self.name)]

    def bill(self, call: Call) -> Bill:
        """Returns what a call costs under those budgets."""
        return bill_for(self.meters, call, amounts_in(self.meters, self._shape.filled(call.args)))

    @cached_property
    def tool(self) -> Tool:
        """The tool, as its release has it."""
        return self.spec.tools[self.name]

    @cached_property
    def timeout(self) -> float:
        """The seconds that one call may take."""
        return self.spec.timeout_of(self.name)

    @cached_property
    def retries(self) -> int:
        """How often a call may be retried, within the policy's bound."""
        return self.policy.limit(self.spec, "retries")

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The default of each argument that has one."""
        return defaults_of(self.tool.schema)

    @cached_property
    def breaches(self) -> list[str]:
        """Why the policy forbids the tool, whatever its arguments."""
        return self.policy.tool_breaches(self.spec, self.name)

    def schema_violation(self, args: dict[str, Any]) -> str | None:
        """Says how the arguments break the tool's schema, if they do."""
        return violation(self._shape.validator, args)

    def policy_violation(self, args: dict[str, Any]) -> str | None:
        """Says how the arguments break the policy's rule for them, if they do."""
        rule = self._rule
        try:
            return violation(rule.validator, self._as_judged(rule, args)) if rule else None
        except NotANumber as error:
            return str(error)

    def needs_approval(self, args: dict[str, Any]) -> bool:
        """Says whether a call needs approval. It does if the rule can't judge its arguments."""
        rule = self._approval
        if isinstance(rule, bool):
            return rule
        try:
            return rule.validator.is_valid(self._as_judged(rule, args))
        except NotANumber:
            return True

    def _as_judged(self, rule: Shape, args: dict[str, Any]) -> Any:
        return rule.comparable(self._shape.filled(args), self._shape)

    @cached_property
    def _shape(self) -> Shape:
        return shape_of(self.tool.schema)

    @cached_property
    def _rule(self) -> Shape | None:
        rule = self.policy.arguments.get(self.name)
        return None if rule is None else shape_of(rule)

    @cached_property
    def _approval(self) -> bool | Shape:
        rule = self.tool.approval or self.policy.approval.get(self.name, False)
        return rule if isinstance(rule, bool) else shape_of(rule)


@dataclass
class LiveRelease:
    """A release under which calls may be sent."""

    id: str
    stage: Stage
    since: int
    """The epoch from which it has been live without a break."""
    spec: Spec
    tools: dict[str, ToolRules]
    scope: CanaryScope | None = None
    drift: list[str] = field(default_factory=list)
    damage: str | None = None
    """The error if it, or the policy, doesn't match its digest. It then has no tools."""
    keeps_its_runs: bool = False
    """It is outgoing, and its unfinished runs are to drain or be cancelled, so no other release takes them."""

    @cached_property
    def queue_schema(self) -> "Validator | None":
        """The validator for the payloads of its queued runs, if it has a schema for them."""
        schema = self.spec.contract.queue.schema
        return None if schema is None else compile_schema(schema)


@dataclass
class Snapshot:
    """The halt, the policy and the live releases of one agent at one epoch. The fence knows no other rules."""

    epoch: int
    halted: str | None
    """The reason for the halt, if the agent is halted."""
    policy_id: str
    policy_since: int
    policy: Policy
    live: dict[str, LiveRelease]

    @cached_property
    def active(self) -> LiveRelease | None:
        """The active release, if there is one."""
        return self._at(Stage.ACTIVE)

    @cached_property
    def canary(self) -> LiveRelease | None:
        """The canary, if there is one."""
        return self._at(Stage.CANARY)

    @cached_property
    def serving(self) -> list[LiveRelease]:
        """The releases that take new work: the active one, the canary, and the outgoing ones, newest first."""
        outgoing = [release for release in self.live.values() if release.stage == Stage.OUTGOING]
        outgoing.sort(key=lambda release: -release.since)
        return [release for release in (self.active, self.canary, *outgoing) if release]

    def _at(self, stage: Stage) -> LiveRelease | None:
        return next((release for release in self.live.values() if release.stage == stage), None)

    def route(self, run: str, tenant: str | None, place: Place, cannot_serve: Collection[str] = ()) -> LiveRelease:
        """Returns the release that takes this new work or, if the worker can't serve that one, another that it may."""
        canary, chosen = self.canary, self.active
        if canary and canary.scope and canary.scope.covers(canary.id, run, tenant, place):
            chosen = canary
        if chosen is None:
            raise Refused(
                "no release is active",
                hint="Run `backstay release create --reason TEXT`, then `backstay promote r1`.",
            )
        if chosen.id in cannot_serve:
            return next((release for release in self.serving if release.id not in cannot_serve), chosen)
        return chosen

    def superseded(self, planned_at: PlannedAt) -> str | None:
        """Says what has been superseded since a call was planned, or returns None if nothing has."""
        release = self.live.get(planned_at.release)
        if release is None or planned_at.epoch < release.since:
            return f"it was planned under {planned_at.release}, which was superseded"
        if planned_at.epoch < self.policy_since:
            return f"it was planned before policy {self.policy_id} was set"
        return None
