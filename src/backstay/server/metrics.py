"""What Prometheus scrapes. A token sees its own agents, and only one for every agent sees the server's traffic."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from backstay.control.status import status
from backstay.control.tokens import Token
from backstay.server.access import Access

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)
_OF_AN_AGENT = {
    "halted": "1 while all writes are stopped.",
    "effects_unknown": "Effects that may have been applied, and are not yet settled.",
    "effects_sending": "Calls on the wire.",
    "approvals_waiting": "Calls that wait for an approver.",
    "runs_queued": "Runs that no worker has taken up.",
    "workers": "Workers that hold a lease.",
    "drift": "Sources of drift in live releases.",
    "attention": "Things that `backstay status` says need a person.",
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
        gauges = [Gauge(f"backstay_{name}", text, ["agent"], registry=registry) for name, text in _OF_AN_AGENT.items()]
        live = Gauge("backstay_release", "1 for each live release.", ["agent", "release", "stage"], registry=registry)
        for agent in access.agents(token):
            now = access.backend(token, agent).call(status)
            counts = (now.halted, now.unknown, now.sending, now.awaiting_approval, now.queued)
            for gauge, value in zip(
                gauges, (*counts, len(now.workers), len(now.drift), len(now.attention)), strict=True
            ):
                gauge.labels(agent).set(value)
            for release, stage in now.stages.items():
                if stage in ("active", "canary", "draining"):
                    live.labels(agent, release, stage).set(1)
        return generate_latest(registry) + (generate_latest(self._registry) if token.agents is None else b"")
