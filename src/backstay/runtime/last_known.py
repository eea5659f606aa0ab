"""The releases and policy that a worker last heard of, and for how long it may go on under them."""

import math
import time
from collections.abc import Callable

from backstay.core.errors import Refused, StoreUnavailable
from backstay.core.offline import OfflineRules
from backstay.core.release import Spec
from backstay.core.snapshot import Snapshot


class LastKnown:
    """It outlives a fork and a `close`, so that a worker which starts during an outage can serve too."""

    def __init__(self) -> None:
        self._rules: OfflineRules | None = None
        self._snapshot: Snapshot | None = None
        self._clock_offset = 0.0
        self._confirmed_at = 0.0
        self._is_outdated = False

    @property
    def longest_silence(self) -> float:
        """How long the worker may go without asking, and still have most of its `offline` seconds left."""
        seconds = self._rules.policy.offline if self._rules else 0
        return max(seconds / 3, 1) if seconds else math.inf

    def learn(self, rules: OfflineRules | None, asked_at: float) -> None:
        """Take the rules of a renewal that was asked for at this monotonic time."""
        self._rules, self._confirmed_at, self._is_outdated = rules, asked_at, False
        if rules:
            self._clock_offset = rules.now - time.monotonic()

    def confirm(self, epoch: int, asked_at: float) -> None:
        """Note the epoch that the store gave in answer to a request that was made at this monotonic time."""
        if self._rules and epoch == self._rules.epoch:
            self._confirmed_at = max(self._confirmed_at, asked_at)
        elif self._rules and epoch > self._rules.epoch:
            self._is_outdated = True

    def store_time(self) -> float:
        """Estimate the store's clock. The estimate is early, if anything."""
        return time.monotonic() + self._clock_offset

    def snapshot(
        self, outage: StoreUnavailable, spec_of: Callable[[str], Spec | None], unrecorded_since: float | None
    ) -> Snapshot:
        """Return what reads are judged by during this outage, or raise it if they may not go on."""
        if isinstance(outage, Refused):
            # The server is up and has turned this worker away, as when its token is revoked.
            self._rules = None
        rules = self._rules
        if rules is None or self._is_outdated:
            raise outage
        # A store that renews leases but takes no records is down too.
        since = min(self._confirmed_at, unrecorded_since or math.inf)
        if time.monotonic() - since >= rules.policy.offline:
            limit = f"the policy lets this worker go on without it for {rules.policy.offline:g} s, which have passed"
            raise StoreUnavailable(f"{outage.message}; {limit}", hint=outage.hint)
        snapshot = self._snapshot
        if snapshot is None or snapshot.epoch != rules.epoch:
            specs = {release: spec for release in rules.live if (spec := spec_of(release))}
            if len(specs) < len(rules.live):
                raise outage
            snapshot = self._snapshot = rules.snapshot(specs)
        return snapshot
