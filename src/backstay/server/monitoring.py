"""What the server reports about itself: its log, its spans, and the metrics that Prometheus scrapes."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from opentelemetry.trace import Span, StatusCode
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from backstay.client import tracing
from backstay.client.wire import AnyOperation, ServerFault
from backstay.control.health.report import ReleaseHealth
from backstay.control.status import Status, status
from backstay.control.tokens import Token
from backstay.core.errors import BackstayError
from backstay.core.values import MAX_NAME_LENGTH
from backstay.server.access import Access

log = logging.getLogger("backstay.server")
_SPAN_FIELDS = ("release", "policy", "run", "tool", "outcome", "intent_id")
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)
_AGENT_GAUGES: dict[str, tuple[str, Callable[[Status], int]]] = {
    "halted": ("1 while all writes are stopped.", lambda now: now.halted),
    "effects_unknown": ("Effects that may have been applied, and are not yet settled.", lambda now: now.unknown),
    "effects_sending": ("Calls on the wire.", lambda now: now.sending),
    "approvals_waiting": ("Calls that wait for an approver.", lambda now: now.awaiting_approval),
    "runs_queued": ("Runs that no worker has taken up.", lambda now: now.queued),
    "workers": ("Workers that hold a lease.", lambda now: len(now.workers)),
    "drift": ("Sources of drift in live releases.", lambda now: len(now.drift)),
    "attention": ("Things that `backstay status` says need a person.", lambda now: len(now.attention)),
}
_Samples = Callable[[ReleaseHealth], dict[tuple[str, ...], float | None]]
_RELEASE_COUNTERS: dict[str, tuple[str, list[str], _Samples]] = {
    "runs": ("Runs that a live release has had.", [], lambda of: {(): of.runs}),
    "turns": ("Turns that have ended.", [], lambda of: {(): of.turns}),
    "runs_failed": ("Runs that raised, or whose worker died.", [], lambda of: {(): of.failed_runs}),
    "turns_refused": ("Turns that were refused.", [], lambda of: {(): of.refused_turns}),
    "calls": (
        "Calls, by how they first ended.",
        ["tool", "outcome"],
        lambda of: {
            (name, outcome): getattr(tool, outcome)
            for name, tool in of.tools.items()
            for outcome in ("succeeded", "failed", "blocked", "unknown")
        },
    ),
    "writes": (
        "Writes that succeeded, or may have.",
        ["tool"],
        lambda of: {(name,): tool.writes for name, tool in of.tools.items()},
    ),
    "amount": (
        "The sum of an argument that a budget sums.",
        ["argument"],
        lambda of: {(name,): amount for name, amount in of.amounts.items()},
    ),
    "tokens": ("Tokens of models.", ["type"], lambda of: {("input",): of.input_tokens, ("output",): of.output_tokens}),
    "cost_dollars": ("The cost of models whose price is known.", [], lambda of: {(): of.cost}),
}
_RELEASE_GAUGES: dict[str, tuple[str, list[str], _Samples]] = {
    "turn_seconds": (
        "How long a turn takes.",
        ["quantile"],
        lambda of: {("0.5",): of.median_turn_seconds, ("0.95",): of.p95_turn_seconds},
    ),
    "score": ("The mean score of the runs that have one.", [], lambda of: {(): of.mean_score}),
}


def explained(error: Exception) -> BackstayError:
    """Returns the error to show a caller. A bug's message can hold anything, so only the log gets it."""
    if isinstance(error, BackstayError):
        return error
    log.error("a request failed", exc_info=error)
    return ServerFault(
        f"the server failed with {type(error).__name__}; its log has the details",
        hint="`backstay status` shows where things stand.",
    )


def served_span(
    agent: str, operation: AnyOperation, trace: Mapping[str, str] | None
) -> AbstractContextManager[Span | None]:
    """Opens an operation's span. `trace` holds the caller's trace headers, and is None if tracing is off."""
    return tracing.NO_SPAN if trace is None else _span(agent, operation, trace)


@contextmanager
def _span(agent: str, operation: AnyOperation, headers: Mapping[str, str]) -> Iterator[Span]:
    with tracing.span(f"backstay {operation.name}", {"backstay.agent": agent}, headers) as span:
        try:
            yield span
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(StatusCode.ERROR)
            raise


def describe(span: Span, record: object) -> None:
    """Gives the span the ids that a request or its answer holds."""
    for field in _SPAN_FIELDS:
        if isinstance(value := getattr(record, field, None), str):
            span.set_attribute(f"backstay.{field.removesuffix('_id')}", value[:MAX_NAME_LENGTH])


class _HealthCollector(Collector):
    """The health of live releases, and the verdicts on them."""

    def __init__(self, statuses: dict[str, Status]) -> None:
        self._statuses = statuses

    def collect(self) -> Iterator[Metric]:
        """Yields each metric, with a sample for every live release."""
        healths = [(agent, each) for agent, now in self._statuses.items() for each in now.health]
        for kind, families in ((CounterMetricFamily, _RELEASE_COUNTERS), (GaugeMetricFamily, _RELEASE_GAUGES)):
            for name, (text, labels, samples) in families.items():
                family = kind(f"backstay_{name}", text, labels=["agent", "release", *labels])
                for agent, health in healths:
                    for values, value in samples(health).items():
                        if value is not None:
                            family.add_metric([agent, health.release, *values], value)
                yield family
        labels = ["agent", "release", "verdict"]
        verdicts = GaugeMetricFamily(
            "backstay_verdict", "1 for the verdict on a release that is judged.", labels=labels
        )
        for agent, now in self._statuses.items():
            for report in (now.verdict, now.active_verdict):
                if report:
                    verdicts.add_metric([agent, report.release, report.verdict], 1)
        yield verdicts


class Metrics:
    """The server's own counters, and the state of its agents, for Prometheus."""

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
        """Counts a request that was carried out."""
        self._timer_of(operation).observe(seconds)

    def refused(self, operation: str, status_code: int) -> None:
        """Counts a request that was refused or that failed."""
        self._refusals.labels(operation, status_code).inc()

    def scrape(self, access: Access, token: Token) -> bytes:
        """Returns the metrics of the token's agents. A token for all agents also gets the server's own."""
        registry = CollectorRegistry()
        statuses = {agent: access.backend(token, agent).call(status) for agent in access.agents(token)}
        for name, (text, count) in _AGENT_GAUGES.items():
            gauge = Gauge(f"backstay_{name}", text, ["agent"], registry=registry)
            for agent, now in statuses.items():
                gauge.labels(agent).set(count(now))
        live = Gauge("backstay_release", "1 for each live release.", ["agent", "release", "stage"], registry=registry)
        for agent, now in statuses.items():
            for release, stage in now.stages.items():
                if stage in ("active", "canary", "outgoing", "draining"):
                    live.labels(agent, release, stage).set(1)
        registry.register(_HealthCollector(statuses))
        return generate_latest(registry) + (generate_latest(self._registry) if token.agents is None else b"")
