import httpx
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

from tests.support.project import AGENT, cases, failure

pytestmark = pytest.mark.parametrize("store_kind", ["http"])


def test_health_and_metrics(project, provider, server):
    project.ship()
    provider.script.append("lose")
    with project.connect().run("a") as run:
        failure(run, "launch", cases("c-1"))

    with httpx.Client(base_url=server.url, trust_env=False) as client:

        def scrape(token):
            text = client.get("/metrics", headers={"Authorization": f"Bearer {token}"}).text
            samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
            return {(sample.name, *sample.labels.values()): sample.value for sample in samples}

        everything = scrape(server.token("viewer", all_agents=True))
        assert everything["backstay_effects_unknown", AGENT] == 1
        assert everything["backstay_release", AGENT, "r1", "active"] == 1
        assert everything["backstay_request_seconds_count", "clear"] == 1
        assert {key[1] for key in scrape(server.token("viewer", "billing"))} == {"billing"}
        assert [client.get(path).status_code for path in ("/metrics", "/healthz", "/readyz")] == [401, 200, 200]
        project.sql("DROP TABLE store_format")
        assert [client.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]


def test_spans_carry_ids_and_join_the_callers_trace(project, monkeypatch):
    project.ship()
    exporter, tracing = InMemorySpanExporter(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: tracing)
    with project.connect().run("a") as run, tracing.get_tracer("a test").start_as_current_span("work") as work:
        run.call("launch", cases("private"))
    spans = {span.name: span for span in exporter.get_finished_spans()}
    intent = project.effects()[0]["id"]
    for name in ("backstay clear", "execute_tool launch", "backstay settle"):
        assert spans[name].context.trace_id == work.context.trace_id
        assert spans[name].attributes["backstay.intent"] == intent
    assert spans["backstay clear"].attributes["backstay.release"] == "r1"
    conventions = {
        "operation.name": "execute_tool",
        "tool.name": "launch",
        "agent.version": "r1",
        "conversation.id": "a",
    }
    assert {name: spans["execute_tool launch"].attributes[f"gen_ai.{name}"] for name in conventions} == conventions
    assert "private" not in "".join(span.to_json() for span in spans.values())
