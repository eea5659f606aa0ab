"""OpenTelemetry spans. They carry ids only, never arguments, receipts or error messages.

Setting up an SDK imports the API. So if a process has not imported it, tracing is off, and it is not imported here.
"""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from backstay.core.calls import Call, Cleared, Outcome

if TYPE_CHECKING:
    from opentelemetry.trace import Span

NO_SPAN = nullcontext()


def is_on() -> bool:
    """Whether this process has set up an OpenTelemetry SDK."""
    if "opentelemetry.trace" not in sys.modules:
        return False
    from opentelemetry import trace

    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def span(
    name: str, attributes: Mapping[str, str], headers: Mapping[str, str] | None = None
) -> "AbstractContextManager[Span]":
    """Starts a span. Given a request's headers, it is a server's span that continues the caller's trace."""
    from opentelemetry import propagate, trace

    return trace.get_tracer("backstay").start_as_current_span(
        name,
        None if headers is None else propagate.extract(headers),
        trace.SpanKind.INTERNAL if headers is None else trace.SpanKind.SERVER,
        attributes,
        record_exception=False,
        set_status_on_exception=False,
    )


def tool_span(agent: str, call: Call, cleared: Cleared) -> "AbstractContextManager[Span | None]":
    """Returns the span of one call, named and described as OpenTelemetry's GenAI conventions have it."""
    if not is_on():
        return NO_SPAN
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.tool,
        "gen_ai.tool.type": "function",
        "gen_ai.agent.name": agent,
        "gen_ai.agent.version": call.release,
        "gen_ai.conversation.id": call.run,
        "backstay.agent": agent,
        "backstay.release": call.release,
        "backstay.policy": cleared.policy,
        "backstay.run": call.run,
        "backstay.tool": call.tool,
        "backstay.intent": cleared.intent_id,
    }
    return span(f"execute_tool {call.tool}", attributes)


def note_outcome(span: "Span", outcome: Outcome) -> None:
    """Gives a call's span its outcome, which is also the type of its error unless it succeeded."""
    from opentelemetry.trace import StatusCode

    span.set_attribute("backstay.outcome", outcome.value)
    if outcome != Outcome.SUCCEEDED:
        span.set_attribute("error.type", outcome.value)
        span.set_status(StatusCode.ERROR)


def trace_headers() -> dict[str, str]:
    """Returns the headers that carry the current trace to a server."""
    headers: dict[str, str] = {}
    if is_on():
        from opentelemetry import propagate

        propagate.inject(headers)
    return headers
