"""What a worker keeps for an outage of the store, and what it reports afterwards."""

from collections.abc import Mapping
from typing import Self

from backstay.core.calls import Cleared, Outcome, RefusalCode
from backstay.core.errors import BackstayError, Refused
from backstay.core.policy import Policy
from backstay.core.record import Count, Record
from backstay.core.release import Spec
from backstay.core.snapshot import CanaryScope, LiveRelease, Snapshot, Stage, ToolRules

OFFLINE_TURN = 2**30
"""The number of a turn that has yet to reach the store. Its steps count up from its start, in milliseconds.

No run gets that far, so a checkpoint of such a turn never counts an earlier effect as seen.
"""


def cannot_join(code: RefusalCode, reason: str) -> Refused:
    """Returns the error for a turn that began offline and can't join its run. Its calls are refused with `code`."""
    return Refused(reason, details={"code": code})


def overtaken(run: str) -> Refused:
    """Returns the error for a turn that began offline, in a run that another caller has used since."""
    reason = f"another caller has entered run {run} since this turn began, while the store was down"
    return cannot_join(RefusalCode.DISPLACED, reason)


def code_of_refusal(error: BackstayError) -> RefusalCode:
    """Returns the code for the calls of a turn that got this error when it asked to join its run."""
    code = error.details.get("code") if isinstance(error.details, dict) else None
    return RefusalCode(code or RefusalCode.RUN_REFUSED)


class LiveSummary(Record, frozen=True):
    """A live release, without its content."""

    stage: Stage
    since: int
    scope: CanaryScope | None


class OfflineRules(Record, frozen=True):
    """A snapshot, in the form that each renewal of a lease brings to the worker."""

    epoch: int
    now: float
    """The store's clock."""
    policy_id: str
    policy_since: int
    policy: Policy
    live: dict[str, LiveSummary]

    @classmethod
    def of(cls, snapshot: Snapshot, now: float) -> Self:
        """Returns the rules of this snapshot."""
        live = {one.id: LiveSummary(one.stage, one.since, one.scope) for one in snapshot.live.values()}
        return cls(snapshot.epoch, now, snapshot.policy_id, snapshot.policy_since, snapshot.policy, live)

    def snapshot(self, specs: Mapping[str, Spec]) -> Snapshot:
        """Returns a snapshot for judging reads, which neither a halt nor drift stops."""
        live = {}
        for release, one in self.live.items():
            tools = {name: ToolRules(name, specs[release], self.policy) for name in specs[release].tools}
            live[release] = LiveRelease(release, one.stage, one.since, specs[release], tools, one.scope)
        return Snapshot(self.epoch, None, self.policy_id, self.policy_since, self.policy, live)


class _Offline(Record, frozen=True, tag=True):
    run: str
    tenant: str | None
    release: str
    epoch: Count
    at: float
    """When it began, by the worker's estimate of the store's clock."""


class OfflineRead(_Offline, frozen=True):
    """A read that the worker cleared by itself."""

    id: str
    tool: str
    digest: str
    policy: str
    request: str
    """A JSON object with `args`, redacted."""
    outcome: Outcome
    answer: str
    """A JSON object with `receipt` or `reason`."""


class ClearedOffline(Cleared, frozen=True, kw_only=True):
    """The worker's own clearance of a read. Nothing is on disk yet."""

    record: OfflineRead
    """What is recorded, once it has its outcome and answer."""


class OfflineTurn(_Offline, frozen=True):
    """A turn that ended without having reached the store."""

    finished: bool
    failed: bool
    blocked: Count
    """How many of its calls the outage blocked."""


class OfflineScore(_Offline, frozen=True):
    """A score that the store could not take when it was given."""

    score: float


OfflineRecord = OfflineRead | OfflineTurn | OfflineScore


class OfflineBatch(Record, frozen=True):
    """Records that are written in one transaction, and only once however often they are sent."""

    id: str
    worker: str
    records: list[OfflineRecord]
    dropped: Count
    """How many records the worker had no room for."""
