"""What Prometheus scrapes. A token sees its own agents, and only one for every agent sees the server's traffic."""

from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from backstay.control.status import Status, status
from backstay.control.tokens import Token
from backstay.server.access import Access

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)
_OF_AN_AGENT: dict[str, tuple[str, Callable[[Status], int]]] = {
    "halted": ("1 while all writes are stopped.", lambda now: now.halted),
    "effects_unknown": ("Effects that may have been applied, and are not yet settled.", lambda now: now.unknown),
    "effects_sending": ("Calls on the wire.", lambda now: now.sending),
    "approvals_waiting": ("Calls that wait for an approver.", lambda now: now.awaiting_approval),
    "runs_queued": ("Runs that no worker has taken up.", lambda now: now.queued),
    "workers": ("Workers that hold a lease.", lambda now: len(now.workers)),
    "drift": ("Sources of drift in live releases.", lambda now: len(now.drift)),
    "attention": ("Things that `backstay status` says need a person.", lambda now: len(now.attention)),
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._refusals = Counter("backstay_refusals", "Requests not done.", ["operation", "status"], registry=registry)
        self._seconds = Histogram(
            "backstay_request_seconds", "Requests done.", ["operation"], buckets=_BUCKETS, registry=registry
        )
        self.failures = Counter(
            "backstay_background_failures",
            "Watch steps and webhook deliveries that failed.",
            ["task"],
            registry=registry,
        )
        self._timer_of = cache(self._seconds.labels)

    def answered(self, operation: str, seconds: float) -> None:
        self._timer_of(operation).observe(seconds)

    def refused(self, operation: str, status_code: int) -> None:
        self._refusals.labels(operation, status_code).inc()

    def scrape(self, access: Access, token: Token) -> bytes:
        registry = CollectorRegistry()
        statuses = {agent: access.backend(token, agent).call(status) for agent in access.agents(token)}
        for name, (text, count) in _OF_AN_AGENT.items():
            gauge = Gauge(f"backstay_{name}", text, ["agent"], registry=registry)
            for agent, now in statuses.items():
                gauge.labels(agent).set(count(now))
        live = Gauge("backstay_release", "1 for each live release.", ["agent", "release", "stage"], registry=registry)
        for agent, now in statuses.items():
            for release, stage in now.stages.items():
                if stage in ("active", "canary", "outgoing", "draining"):
                    live.labels(agent, release, stage).set(1)
        return generate_latest(registry) + (generate_latest(self._registry) if token.agents is None else b"")
