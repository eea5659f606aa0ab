"""Probes: fixed tasks that run a release's real tools against a fake API. This module has their results."""

from typing import Any, Literal

from backstay.core.calls import Outcome
from backstay.core.record import Record
from backstay.core.release import Environment

PROBES_NAME = "probes.yaml"


Decision = Literal["allowed", "approval", "blocked"]

AT_IMPORT = ", as its module was imported"
"""Ends the description of what was stopped before any tool ran."""


class SeenCall(Record, frozen=True):
    """One call that a probe made, and how it ended."""

    tool: str
    args: Any
    """The arguments as the tool gets them, defaults included."""
    effect: Literal["read", "write"] | None
    decision: Decision
    outcome: Outcome
    release: str
    reason: str | None = None
    only_gets: bool = False
    """It is a write, and all that it was seen to do was to send HTTP GETs."""
    no_actions: bool = False
    """It is a write whose function ran and succeeded, and was seen to do nothing outside its process."""


class Seen(Record, frozen=True):
    """All that one run of a probe did."""

    calls: list[SeenCall] = []
    requests: list[str] = []
    """`METHOD host/path` of each request that the fake API got."""
    bodies: list[Any] = []
    """The body of each request."""
    browser: list[str] = []
    environment: Environment = Environment()
    stopped: list[str] = []
    """What containment kept from happening."""
    databases: list[str] = []
    """The variable of each scratch database that it connected to."""
    uncontained: bool = False
    """The user turned containment off, so a C driver or a program may have acted unseen."""
    error: str | None = None
    """Why the probe didn't run to its end."""


class ProbeResult(Record, frozen=True):
    """What a probe did, and how that differs from what it expects."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    problems: list[str]
    seen: Seen
