"""The operator's rules. They are revised apart from releases, so no release can widen its own."""

import re
from fnmatch import fnmatchcase
from typing import Literal

from backstay.core.outcomes import address_of
from backstay.core.record import Record
from backstay.core.release import Content, Schema, Spec

DEFAULT_POLICY_ID = "p0"

Duration = int | str
"""Seconds, or a number with a unit, such as `90m`, `12h`, `7d` or `2w`."""

_DURATION = re.compile(r"([0-9]{1,12}) ?([smhdw])")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class _Settings(Content, frozen=True, forbid_unknown_fields=True):
    """Part of a policy. A misspelt key is refused over HTTP too, since ignoring it would remove a limit."""


class Bounds(_Settings, frozen=True):
    """The most that a release's `limits` may ask for."""

    timeout: float | None = None
    retries: int | None = None
    queue: int | None = None


class EvalThresholds(_Settings, frozen=True):
    """What each suite's latest result must meet."""

    min_passed: int = 1
    max_failed: int | None = None
    """Zero, unless `min_pass_rate` is set."""
    max_errored: int = 0
    min_pass_rate: float | None = None
    suites: list[str] = []
    """Suites that must have a result."""


class Gates(_Settings, frozen=True):
    """The gates that a promotion must pass. Validation and compatibility can't be turned off."""

    eval: bool = True
    pinned: bool = True
    probe: bool = True
    workers: bool = True


class CanaryRules(_Settings, frozen=True):
    """What a canary must show before a ramp moves on. A margin is how much worse still counts as no worse."""

    failed_margin: float = 0.05
    unknown_margin: float = 0.03
    score_margin: float = 0.05
    min_seconds: float = 0.0
    """How long each step lasts at least, for faults that are slow to show."""

    def __post_init__(self) -> None:
        if not all(0 < margin <= 1 for margin in (self.failed_margin, self.unknown_margin, self.score_margin)):
            raise ValueError("each margin must be above 0 and at most 1; write 5% as 0.05")
        if not 0 <= self.min_seconds < float("inf"):
            raise ValueError("min_seconds must be 0 or more")


class HealthRules(_Settings, frozen=True):
    """What becomes of a newly active release that is worse than the one before it."""

    then: Literal["alert", "halt", "rollback"] = "alert"
    window: Duration = 86400
    """For how long after its promotion a release is judged."""


class Budget(_Settings, frozen=True):
    """The most that some tools may be called, or that one of their arguments may add up to."""

    tool: str | list[str]
    """Names or patterns. All the tools that match share the budget."""
    per: Literal["turn", "run", "tenant", "release", "agent"]
    calls: int | None = None
    sum: str | list[str] | None = None
    """An argument, such as `cents` or `lines[].cents`. Of several, those that a call has are added."""
    max: int | float | str | None = None
    window: Duration | None = None
    """How long spending counts. With none, it counts for good."""
    then: Literal["block", "approval", "halt", "rollback"] = "block"


class Retention(_Settings, frozen=True):
    """How long `ledger prune` keeps each kind of record. With no value it is kept for good."""

    reads: Duration | None = None
    payloads: Duration | None = None
    runs: Duration | None = None


class Policy(_Settings, frozen=True):
    """The operator's rules for one agent. An allowlist or a bound that is None allows whatever the release declares."""

    tools: list[str] | None = None
    destinations: list[str] | None = None
    credentials: dict[str, list[str]] | None = None
    limits: Bounds = Bounds()
    arguments: dict[str, Schema] = {}
    """By tool: a schema that its arguments must also match."""
    approval: dict[str, bool | Schema] = {}
    """By tool: true, or a schema that matches the arguments that need approval."""
    evals: EvalThresholds = EvalThresholds()
    gates: Gates = Gates()
    canary: CanaryRules = CanaryRules()
    drain_timeout: float = 3600.0
    mode: Literal["enforce", "observe"] = "enforce"
    offline: float = 900.0
    """For how many seconds turns and reads go on while the store is down. 0 stops them at once."""
    repeats: int | None = 10
    """The most equal writes that may succeed in one turn."""
    budgets: list[Budget] = []
    retention: Retention = Retention()
    health: HealthRules = HealthRules()

    def tool_breaches(self, spec: Spec, name: str) -> list[str]:
        """Returns the reasons why this policy forbids one of a release's tools, whatever its arguments."""
        tool = spec.tools[name]
        breaches = [] if _allows(self.tools, name) else [f"tool {name} is not allowed"]
        breaches += [
            f"{name} reaches {host}, which is not an allowed destination"
            for host in tool.destinations
            if not _allows_destination(self.destinations, host.lower())
        ]
        if self.credentials is not None:
            for credential, scopes in tool.credentials.items():
                if credential not in self.credentials:
                    breaches.append(f"{name} uses credential {credential}, which is not allowed")
                    continue
                breaches += [
                    f"{name} uses {credential} with scope {scope}, which is not allowed"
                    for scope in scopes
                    if not _allows(self.credentials[credential], scope)
                ]
        if self.limits.timeout is not None and spec.timeout_of(name) > self.limits.timeout:
            breaches.append(
                f"{name} has a timeout of {spec.timeout_of(name):g} s, over the bound of {self.limits.timeout:g} s"
            )
        return breaches

    def breaches(self, spec: Spec) -> list[str]:
        """Returns every way in which a release asks for more than this policy gives."""
        breaches = [breach for name in spec.tools for breach in self.tool_breaches(spec, name)]
        for limit in ("retries", "queue"):
            asked, bound = getattr(spec.limits, limit), getattr(self.limits, limit)
            if bound is not None and asked > bound:
                breaches.append(f"limits.{limit} is {asked}, over the bound of {bound}")
        return breaches

    def limit(self, spec: Spec, name: Literal["retries", "queue"]) -> int:
        """Returns the release's limit, lowered to this policy's bound."""
        asked: int = getattr(spec.limits, name)
        bound: int | None = getattr(self.limits, name)
        return asked if bound is None else min(asked, bound)


class Fault(Record, frozen=True):
    """A place in a policy that doesn't do what it says."""

    keys: tuple[str | int, ...]
    """The keys that lead to it, from the top of the policy."""
    problem: str
    hint: str | None = None
    release: str | None = None
    """The release for which it is a fault, or None if it is one for any."""
    blocks: bool = True
    """False for a gap that may be intended."""


def seconds_in(duration: Duration | None) -> int | None:
    """Returns a duration in seconds, or None if there is none or it can't be read."""
    if not isinstance(duration, str):
        return duration
    found = _DURATION.fullmatch(duration)
    return int(found[1]) * _SECONDS_IN[found[2]] if found else None


def _allows(patterns: list[str] | None, name: str) -> bool:
    return patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns)


def _allows_destination(patterns: list[str] | None, destination: str) -> bool:
    # The address must match by itself too, or `*.example.com` would allow `other.test/pay.example.com`.
    return patterns is None or any(
        fnmatchcase(destination, pattern) and fnmatchcase(address_of(destination), address_of(pattern))
        for pattern in patterns
    )
