"""A span for each operation that the server carries out."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from opentelemetry.trace import Span, StatusCode

from backstay.client import tracing
from backstay.client.wire import AnyOperation
from backstay.core.values import MAX_NAME_LENGTH

_FIELDS = ("release", "policy", "run", "tool", "outcome", "intent_id")


def served_span(
    agent: str, operation: AnyOperation, trace: Mapping[str, str] | None
) -> AbstractContextManager[Span | None]:
    """`trace` has the caller's trace context, as headers. It is None if this process makes no spans."""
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
    for field in _FIELDS:
        if isinstance(value := getattr(record, field, None), str):
            span.set_attribute(f"backstay.{field.removesuffix('_id')}", value[:MAX_NAME_LENGTH])
