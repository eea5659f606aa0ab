"""`@backstay.tool`, which fences a function wherever it is called from."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, TypeVar, overload
from weakref import WeakKeyDictionary

from backstay.core import model_messages
from backstay.core.calls import Effect, Outcome, OutcomeError, Result
from backstay.core.errors import NotSent, Refused
from backstay.core.release import Spec
from backstay.engine.current import Sending
from backstay.engine.io import run_blocking
from backstay.manifest.functions import is_async
from backstay.manifest.tool_objects import ATTRIBUTE, Decorated, code_of, decorated, describe
from backstay.runtime.binding import Binder, BoundCall
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import ASYNC, BLOCKING, Invoker
from backstay.runtime.outside_runs import refuse_unless_read
from backstay.runtime.scope import Scope, current_scope, follow_threads
from backstay.runtime.session import RunSession

F = TypeVar("F", bound=Callable[..., Any])


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *, name: str | None = None, context: str | Iterable[str] = (), tell_model: bool = False
) -> Callable[[F], F]: ...
def tool(
    function: Any = None, /, *, name: str | None = None, context: str | Iterable[str] = (), tell_model: bool = False
) -> Any:
    """Fences a function or a method in the run that it is called from. Outside a run, a write raises `Refused`.

        @backstay.tool
        def refund(order: str, cents: int) -> dict: ...

    A call that is not sent raises `OutcomeError`. With `tell_model`, it returns words for the model instead.
    `context` names the parameters that the program gives, such as a connection, which are not recorded.
    `name` is the tool's name in the manifest, which is needed only if no `python:` there names the function.
    """
    names = (context,) if isinstance(context, str) else tuple(context)

    def decorate(function: Any) -> Any:
        if record := decorated(function):
            raise TypeError(f"{record.function.__qualname__} is under @backstay.tool already")
        follow_threads()
        return _wrapper(_FencedFunction(describe(function, name, names), tell_model))

    return decorate if function is None else decorate(function)


def _wrapper(fenced: "_FencedFunction") -> Callable[..., Any]:
    function = fenced.record.function

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        route = fenced.route(args)
        return run_blocking(fenced.send(BLOCKING, route, args, kwargs)) if route else function(*args, **kwargs)

    @wraps(function)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        route = fenced.route(args)
        return await (fenced.send(ASYNC, route, args, kwargs) if route else function(*args, **kwargs))

    wrapper = acall if is_async(function) else call
    setattr(wrapper, ATTRIBUTE, fenced.record)
    return wrapper


@dataclass(frozen=True, slots=True)
class _Route:
    """The run and the tool that a call belongs to."""

    session: RunSession
    name: str
    is_nested: bool
    """Another tool's code makes the call."""


@dataclass
class _ModelCalls:
    """What a session knows of the calls that a model makes through the decorator, which sees no messages."""

    in_flight: list[tuple[str, Any]] = field(default_factory=list)
    held: list[tuple[tuple[str, Any], list[Effect]]] = field(default_factory=list)
    """Each call that was held, with the earlier successes that the model was told of."""


_model_calls: WeakKeyDictionary[RunSession, _ModelCalls] = WeakKeyDictionary()


class _FencedFunction:
    """Puts the calls of one decorated function through the session of their run."""

    def __init__(self, record: Decorated, tell_model: bool) -> None:
        self.record = record
        self._tell_model = tell_model
        self._is_async = is_async(record.function)
        self._known: tuple[Spec | None, dict[str, Any]] = (None, {})

    @cached_property
    def _binder(self) -> Binder:
        # Not as the function is defined, when the types in its annotations may not be yet.
        return Binder(self.record)

    def route(self, args: tuple[Any, ...]) -> _Route | None:
        """Returns where to send the call, or None if the function is to be run as it is."""
        scope = current_scope()
        session, inside = (scope.session(), _running(scope)) if scope else (None, None)
        if session is None:
            # A compensator, a reconciler or a rehearsal is carried out as a whole, in a process that has no run.
            if inside is None:
                refuse_unless_read(self.record)
            return None
        names = self._names_in(session)
        if inside and inside.effect().tool in (names or [self.record.name]):
            return None  # This very call has been cleared, or the function is calling itself.
        name = self._choose(names, args)
        known = session.release.spec.tools.get(name)
        if session.has_left and known and known.effect == "read":
            return None
        return _Route(session, name, inside is not None)

    def _names_in(self, session: RunSession) -> dict[str, Any]:
        """Returns the release's tools that name this function, each with the object that it is bound to, if any."""
        spec, names = self._known
        if spec is not session.release.spec:
            spec, names = session.release.spec, {}
            for name in (name for name, known in spec.tools.items() if known.python):
                with suppress(Refused):  # Its code was reloaded, which sending it will report.
                    if decorated(function := session.function_of(name)) is self.record:
                        bound = inspect.unwrap(function, stop=inspect.ismethod)
                        names[name] = getattr(bound, "__self__", None)
            self._known = spec, names
        return names

    def _choose(self, names: dict[str, Any], args: tuple[Any, ...]) -> str:
        if len(names) < 2:
            return next(iter(names), self.record.name)
        fitting = [name for name, receiver in names.items() if args and receiver is not None and receiver is args[0]]
        if len(fitting) == 1 or self.record.name in names:
            return fitting[0] if len(fitting) == 1 else self.record.name
        raise Refused(
            f"{self.record.function.__qualname__} is the function of several tools: {', '.join(names)}",
            hint="Say which one a direct call is, with @backstay.tool(name=...), or use run.call.",
        )

    async def send(self, io: Invoker, route: _Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the call, and returns or raises what its caller should get."""
        session, call = route.session, self._binder.bind(args, kwargs)
        await self._report_drift(io, session, route.name)
        attempt = _Attempt(call, session.release.spec, route.name)
        sender = Sender(attempt.arun if self._is_async else attempt.run, self._is_async, self.record.function)
        # Text in place of an exception would look like a success to another tool's code.
        if not self._tell_model or route.is_nested:
            result = await session.send(io, route.name, call.arguments, sender=sender, context=call.context)
            return _value(session, route.name, result, attempt.error)

        result = await _send_for_model(io, route, call, sender)
        if result.outcome == Outcome.SUCCEEDED or result.returned:
            return session.secrets.for_model(_value(session, route.name, result, None))
        is_own_error = attempt.error is not None and not isinstance(attempt.error, OutcomeError)
        if is_own_error and result.outcome in (Outcome.FAILED, Outcome.NOT_SENT):
            return _value(session, route.name, result, attempt.error)
        text = model_messages.tell(result)
        return {"content": [{"type": "text", "text": text}], "is_error": True} if self.record.takes_one_dict else text

    async def _report_drift(self, io: Invoker, session: RunSession, name: str) -> None:
        """Blocks the run's writes if this function only has the name of the release's tool."""
        known = session.release.spec.tools.get(name)
        if known is None or known.python is None or name in self._names_in(session):
            return
        # A module that is both the script and imported has two copies of each function.
        if code_of(session.function_of(name)) != code_of(self.record.function):
            detail = f"the agent's tool {name} runs a function other than {known.python}"
            await session.report_drift(io, f"tools.{name}", f"{detail}, unlike that of {session.release.id}")


def _running(scope: Scope) -> Sending | None:
    """A task that outlives the tool which started it is no longer part of that tool."""
    return scope.inside if scope.inside and not scope.inside.has_ended else None


class _Attempt:
    """Runs the function for the dispatcher, and keeps what it raised last."""

    def __init__(self, call: BoundCall, spec: Spec, name: str) -> None:
        self.error: Exception | None = None
        self._call = call
        self._tool = spec.tools.get(name)

    def run(self, /, **judged: Any) -> Any:
        self.error = None
        try:
            function = self._call.with_arguments(judged, self._tool)
        except Exception as error:
            raise NotSent(f"the arguments don't fit the tool's signature: {error}") from error
        try:
            return function()
        except Exception as error:
            self.error = error
            raise

    async def arun(self, /, **judged: Any) -> Any:
        pending = self.run(**judged)
        try:
            return await pending
        except Exception as error:
            self.error = error
            raise


def _value(session: RunSession, name: str, result: Result, error: Exception | None) -> Any:
    """Returns what the function returned, now or at first. Its own exception is raised again, for its handlers."""
    if result.replayed and result.outcome == Outcome.SUCCEEDED:
        return session.types_of(name).restored(result.receipt)
    if result.outcome == Outcome.SUCCEEDED or result.returned:
        return result.receipt
    if error is None or result.code is not None:
        raise OutcomeError(result) from error
    if result.outcome == Outcome.UNKNOWN:
        error.add_note(f"Backstay: {result.reason}")
    raise error


async def _send_for_model(io: Invoker, route: _Route, call: BoundCall, sender: Sender) -> Result:
    session, this = route.session, (route.name, call.arguments)
    calls = _model_calls.setdefault(session, _ModelCalls())
    # Only making a held call again shows that the model has read why. Its other calls may be of the same message.
    session.confirm(effect for held, shown in calls.held.copy() if held == this for effect in shown)
    stutter = this in calls.in_flight
    calls.in_flight.append(this)
    try:
        result = await session.send(io, *this, sender=sender, context=call.context, stutter=stutter)
    finally:
        calls.in_flight.remove(this)
    if shown := model_messages.shown_successes(result):
        calls.held.append((this, shown))
    return result
