"""The chat that an enclosing `with trace(group_id=...)` names."""

from collections.abc import Mapping
from functools import wraps
from inspect import signature
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from agents import Trace, get_current_trace
from agents.tracing.provider import DefaultTraceProvider

_given: WeakKeyDictionary[Trace, Mapping[str, Any]] = WeakKeyDictionary()
_held: WeakSet[Trace] = WeakSet()


class TraceChat:
    """The current trace's group and metadata. Runs that overlap in one trace are not turns of one chat."""

    def __init__(self) -> None:
        trace = get_current_trace()
        given = _given.get(trace, vars(trace)) if trace else {}
        self.metadata: Mapping[str, Any] = given.get("metadata") or {}
        self._group: str | None = given.get("group_id")
        self._trace, self._holds = trace, False

    def take_id(self) -> str | None:
        """Returns the group's id, unless another run of this trace has it."""
        if self._trace is None or self._trace in _held:
            return None
        _held.add(self._trace)
        self._holds = True
        return self._group

    def release(self) -> None:
        """Lets the trace's next run be the chat's next turn."""
        if self._trace and self._holds:
            _held.discard(self._trace)


def remember_groups() -> None:
    """Notes each trace's group and metadata, which the SDK drops when tracing is off."""
    original = DefaultTraceProvider.create_trace
    parameters = signature(original)

    @wraps(original)
    def create_trace(*args: Any, **options: Any) -> Trace:
        trace, given = original(*args, **options), parameters.bind(*args, **options).arguments
        _given[trace] = {name: given.get(name) for name in ("group_id", "metadata")}
        return trace

    setattr(DefaultTraceProvider, "create_trace", create_trace)  # noqa: B010
