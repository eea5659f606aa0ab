"""`@backstay.tool`, which fences a function wherever it is called from."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial, wraps
from pathlib import Path
from typing import Any, TypeVar, overload
from weakref import WeakKeyDictionary

from backstay.core import model_messages
from backstay.core.calls import Effect, Outcome, OutcomeError, Result
from backstay.core.errors import NotSent, Refused
from backstay.core.keys import Contexts
from backstay.core.record import Record
from backstay.core.release import Spec, Tool
from backstay.core.values import check_json
from backstay.engine.current import Sending
from backstay.engine.operations import run_blocking
from backstay.manifest.functions import is_async, parameters
from backstay.manifest.reading import find_manifest
from backstay.manifest.tool_objects import (
    ATTRIBUTE,
    Decorated,
    code_of,
    decorated,
    describe,
    injected_kind,
    is_a,
    is_context,
    is_injected,
)
from backstay.manifest.tool_types import converter
from backstay.runtime.agent import open_workers
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import ASYNC, BLOCKING, Invoker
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


class _Binder:
    """Splits a Python call of a decorated function into the arguments that the fence judges, and the context."""

    def __init__(self, record: Decorated) -> None:
        self.record = record
        self.signature = inspect.signature(record.function)
        declared = parameters(record.function)
        self.injected = {
            each.name: injected_kind(each.annotation)
            for each in declared
            if is_injected(each.annotation) or each.name in (*record.context, record.receiver)
        }
        self.rest = "args" if record.takes_one_dict else None
        """The parameter that holds a dict of arguments."""
        self.rest = next((each.name for each in declared if each.kind is each.VAR_KEYWORD), self.rest)
        self.convert = converter(record.function, skip=[*self.injected, self.rest])

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_BoundCall":
        """Raises `TypeError` for a call that Python would not take either."""
        try:
            return _BoundCall(self, self.signature.bind(*args, **kwargs))
        except TypeError as error:
            raise TypeError(f"{self.record.function.__qualname__}() {error}") from None


class _BoundCall:
    """One call of a decorated function."""

    def __init__(self, binder: _Binder, bound: inspect.BoundArguments) -> None:
        self._binder = binder
        self._injected = {name: value for name, value in bound.arguments.items() if name in binder.injected}
        self.arguments = {name: value for name, value in bound.arguments.items() if name not in binder.injected}
        """What the fence judges and the ledger records."""
        if binder.rest:
            self.arguments.update(self.arguments.pop(binder.rest, {}))

    @property
    def context(self) -> Contexts | None:
        """What `{context.FIELD}` in a key reads: a context parameter by its name, or a field of what is injected."""
        kinds = self._binder.injected
        given = {name: value for name, value in self._injected.items() if is_context(kinds[name])}
        return Contexts((given, *(_users_part(value, kinds[name]) for name, value in given.items()))) if given else None

    def with_arguments(self, judged: dict[str, Any], tool: Tool | None) -> Callable[[], Any]:
        """Returns the function with the arguments that the fence judged. The caller's own objects stand for equals."""
        binder, given = self._binder, self.arguments
        typed = {name: value for name, value in given.items() if not _is_json(value)}
        # The function knows the defaults of its own signature, but not those of a schema in the manifest.
        has_own_defaults = tool is not None and tool.python and not (tool.schema_path or tool.schema_inline)
        values = {
            name: value
            for name, value in judged.items()
            if name not in typed and (name in given or not has_own_defaults)
        }
        if binder.convert:
            values = binder.convert(values)
        values |= {name: value for name, value in given.items() if name in typed or _is_same(value, values.get(name))}
        if binder.record.takes_one_dict:
            values = {"args": values}
        injected = self._injected.copy()
        first = [injected.pop(binder.record.receiver)] if binder.record.receiver else []
        return partial(binder.record.function, *first, **values, **injected)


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
    def _binder(self) -> _Binder:
        # Not as the function is defined, when the types in its annotations may not be yet.
        return _Binder(self.record)

    def route(self, args: tuple[Any, ...]) -> _Route | None:
        """Returns where to send the call, or None if the function is to be run as it is."""
        scope = current_scope()
        session, inside = (scope.session(), _running(scope)) if scope else (None, None)
        if session is None:
            # A compensator, a reconciler or a rehearsal is carried out as a whole, in a process that has no run.
            if inside is None:
                _refuse_unless_read(self.record)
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
        runner = _FunctionRunner(call, session.release.spec, route.name)
        sender = Sender(runner.arun if self._is_async else runner.run, self._is_async, self.record.function)
        # Text in place of an exception would look like a success to another tool's code.
        if not self._tell_model or route.is_nested:
            result = await session.send(io, route.name, call.arguments, sender=sender, context=call.context)
            return _value(session, route.name, result, runner.error)

        result = await _send_for_model(io, route, call, sender)
        if result.outcome == Outcome.SUCCEEDED or result.returned:
            return session.secrets.for_model(_value(session, route.name, result, None))
        is_own_error = runner.error is not None and not isinstance(runner.error, OutcomeError)
        if is_own_error and result.outcome in (Outcome.FAILED, Outcome.NOT_SENT):
            return _value(session, route.name, result, runner.error)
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
    """Returns the attempt that the code is part of. A task that outlives its tool is no longer part of it."""
    return scope.inside if scope.inside and not scope.inside.has_ended else None


class _FunctionRunner:
    """Runs the function for the dispatcher, and keeps what it raised last."""

    def __init__(self, call: _BoundCall, spec: Spec, name: str) -> None:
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


async def _send_for_model(io: Invoker, route: _Route, call: _BoundCall, sender: Sender) -> Result:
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


def _users_part(value: Any, kind: Any) -> Any:
    """Returns the user's own context from within a framework's object."""
    if is_a(kind, "RunContext"):
        return getattr(value, "deps", None)
    if is_a(kind, "RunContextWrapper", "ToolRuntime"):
        return getattr(value, "context", None)
    return value.get("configurable") if is_a(kind, "RunnableConfig") and isinstance(value, dict) else value


def _is_json(value: Any) -> bool:
    try:
        check_json(value)
    except (TypeError, ValueError):
        return False
    return not isinstance(value, tuple)


def _is_same(given: Any, judged: Any) -> bool:
    """Says whether two values are equal and of one type, since a tool that takes an int must not get `5.0`."""
    return isinstance(given, type(judged)) and bool(given == judged)


def _refuse_unless_read(record: Decorated) -> None:
    """Refuses a call outside any run, unless a served release or else the manifest says that it is a read."""
    served = [worker.served(release).release.spec.tools for worker in open_workers() for release in worker.serves]
    effects = _effects(record, served)
    if not effects and (manifest := _manifest_of(record)):
        effects = _effects(record, [_drafted_tools(manifest)])
    if effects != {"read"}:
        why = "it is a write" if effects else "nothing says that it is a read"
        raise Refused(
            f"{record.name} was called outside a run, and {why}",
            hint="Call it inside `with agent.run(...)`. A daemon thread or a queue's worker needs "
            f"contextvars.copy_context(). A unit test can call {record.function.__qualname__}.__wrapped__.",
        )


class _DraftTool(Record, frozen=True):
    python: str | None = None
    effect: str = "write"


class _Draft(Record, frozen=True):
    tools: dict[str, _DraftTool] = {}


def _effects(record: Decorated, releases: Iterable[Mapping[str, Tool | _DraftTool]]) -> set[str]:
    suffix = f":{record.function.__qualname__}"
    return {
        tool.effect
        for tools in releases
        for name, tool in tools.items()
        if name == record.name or (tool.python or "").endswith(suffix)
    }


def _manifest_of(record: Decorated) -> Path | None:
    file = getattr(inspect.getmodule(record.function), "__file__", None)
    return (find_manifest(Path(file).parent) if file else None) or find_manifest(Path.cwd())


@cache
def _drafted_tools(manifest: Path) -> dict[str, _DraftTool]:
    from backstay.manifest.documents import load_document  # Most workers parse no YAML.

    return load_document(manifest, _Draft, partial=True).value.tools
