"""Sends the calls of tools and output functions through the fence, also in the agents that those run."""

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    ToolFailed,
)
from pydantic_ai.messages import (
    ToolReturn,
)
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_core import from_json, to_jsonable_python

from backstay.core.calls import Outcome, StepCheckpoint
from backstay.core.errors import Paused, Refused
from backstay.integrations.chats import serving
from backstay.integrations.chats.chat import (
    Chat,
    ToolCall,
    find_write,
    pause_notice,
)
from backstay.integrations.pydantic_ai._private import handles_deferred_calls
from backstay.manifest.tool_types import ToolTypes
from backstay.runtime.invoking import ASYNC

_INNER_CAPABILITY: ContextVar[Callable[[list[Any]], Any] | None] = ContextVar("backstay_guest", default=None)


@contextmanager
def fencing_inner_agents(capability_for: Callable[[list[Any]], Any]) -> Iterator[None]:
    """Gives an agent that starts inside the block the capability, if any, that is returned for those that it has."""
    token = _INNER_CAPABILITY.set(capability_for)
    try:
        yield
    finally:
        _INNER_CAPABILITY.reset(token)


def wrap_iter() -> None:
    """Wraps `Agent.iter`, which every run goes through. It does nothing outside `fencing_inner_agents`."""
    original = Agent.iter

    @wraps(original)
    def iter(agent: Any, *args: Any, **options: Any) -> Any:
        if capability_for := _INNER_CAPABILITY.get():
            given, every = list(options.get("capabilities") or ()), list[Any]()
            for each in (agent.root_capability, *given):
                if hasattr(each, "apply"):
                    each.apply(every.append)
            if capability := capability_for(every):
                options["capabilities"] = [*given, capability]
        return original(agent, *args, **options)

    setattr(Agent, "iter", iter)  # noqa: B010


@dataclass
class CallState:
    """What a run's hooks have learnt of the calls that are on their way to the fence."""

    chat: Chat = field(init=False, repr=False)
    capability_for: Callable[[list[Any]], Any] = field(init=False, repr=False)
    """Returns the capability for an agent that a tool runs."""
    writes_only: bool = False
    """Only the release's writes are fenced."""
    checkpoint: StepCheckpoint | None = None
    wrapped_tools: set[str] = field(default_factory=set)
    """The tools that `FencedToolset` wraps. Another capability may add more around it."""
    sending: set[str | None] = field(default_factory=set)
    """The ids of the calls that were fenced above `FencedToolset`, where a wrapper gave the tool another name."""
    outputs: dict[str, Any] = field(default_factory=dict)
    """By call id, what a fenced output function gave."""
    given: dict[str | None, Any] = field(default_factory=dict)
    """By call id, the arguments as the model gave them."""
    validated: dict[str | None, Any] = field(default_factory=dict)

    def is_fenced(self, name: str, tool: Any) -> bool:
        """Whether this tool's calls go through the fence."""
        return not self.writes_only or find_write(self.chat, name, function_of(tool)) is not None

    def arguments_of(self, call_id: str | None, passed: dict[str, Any]) -> Any:
        """Returns the model's arguments, with what a hook has edited but not the defaults that validation filled."""
        given, validated, final = self.given.pop(call_id, None), self.validated.pop(call_id, {}), as_json(passed)
        if validated == final:
            return given
        if not isinstance(given, dict):
            return final
        return {key: value for key, value in final.items() if key in given or validated.get(key) != value}


@dataclass
class FencedToolset(WrapperToolset[Any]):
    """Sends the calls of the toolset that it wraps through the fence."""

    calls: CallState

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        """Returns the wrapped tools, and notes their names."""
        tools = await self.wrapped.get_tools(ctx)
        self.calls.wrapped_tools = set(tools)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        """Runs a tool through the fence, unless it is exempt or was fenced further out."""
        calls, invoke = self.calls, partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        if not calls.is_fenced(name, tool) or (ctx.tool_call_id in calls.sending and not calls.chat.is_write(name)):
            return await invoke()
        return await send(calls, name, tool_args, ctx, tool, invoke)


async def send(
    calls: CallState,
    name: str,
    tool_args: dict[str, Any],
    ctx: RunContext[Any],
    tool: ToolsetTool[Any],
    invoke: Callable[[], Awaitable[Any]],
) -> Any:
    """Runs a tool through the fence, and gives the framework its result, a refusal or a pause."""
    chat = calls.chat
    live = serving.LiveTool(function_of(tool), lambda: tool.tool_def.parameters_json_schema)
    args = calls.arguments_of(ctx.tool_call_id, tool_args)
    call = ToolCall(ctx.tool_call_id or "", name, args, calls.checkpoint, live, context=ctx.deps)
    if call.checkpoint is None and (intent := await chat.pending_approval(ASYNC, call)):
        # A history that has been through a browser may have lost its metadata.
        checkpoint = StepCheckpoint(chat.session.run_id, intent.release, intent.epoch, intent.turn, intent.checkpoint)
        call = call._replace(checkpoint=checkpoint)
    if ctx.tool_call_approved:
        await chat.decide_call(ASYNC, call, approved=True)
    endings: list[Any] = []

    async def run() -> Any:
        try:
            with fencing_inner_agents(calls.capability_for):
                endings.append(await invoke())
        except CallDeferred as deferral:
            return {"$deferred": deferral.metadata}
        except ApprovalRequired as pause:
            endings.append(pause)
            raise Paused("the tool asked for approval") from pause
        except (ModelRetry, ToolFailed) as error:
            timed_out = isinstance(error.__context__, TimeoutError)
            raise (error if timed_out else chat.tool_error(name, error)) from None
        return _receipt(endings[-1])

    result = await chat.acall(call, run)
    if endings and isinstance(endings[-1], ApprovalRequired):
        raise endings[-1]
    if result.outcome == Outcome.AWAITING_APPROVAL and _can_pause(ctx):
        raise ApprovalRequired(pause_notice(result, call))
    if result.outcome != Outcome.SUCCEEDED and not result.returned:
        raise ToolFailed(chat.tell(result))
    shown = chat.worker.served(chat.release.id).secrets.for_model(result.receipt)
    return endings[-1] if endings and shown is result.receipt else _replay(shown, chat.session.types_of(name))


def _can_pause(ctx: RunContext[Any]) -> bool:
    """Whether the agent expects a pause. Pausing one that doesn't would end its run with an error."""
    return handles_deferred_calls(ctx) or _includes_requests(ctx.agent.output_type if ctx.agent else ())


def _includes_requests(output: Any) -> bool:
    inner = output if isinstance(output, list | tuple) else getattr(output, "__args__", ())
    return output is DeferredToolRequests or any(map(_includes_requests, inner))


def function_of(tool: Any) -> Callable[..., Any] | None:
    """Returns the Python function behind a toolset's tool, if it has one."""
    while inner := getattr(tool, "source_tool", None):
        tool = inner
    return getattr(getattr(getattr(tool, "call_func", None), "__self__", None), "function", None)


def parse_arguments(args: Any) -> Any:
    """Returns a call's arguments as JSON data, or their text if it is no JSON."""
    try:
        return from_json(args) if args and isinstance(args, str) else as_json(args or {})
    except ValueError:
        return args


def as_json(value: Any) -> Any:
    """Returns any value as JSON data."""
    return to_jsonable_python(value, bytes_mode="base64", serialize_unknown=True)


def _receipt(value: Any) -> Any:
    if isinstance(value, ToolReturn):
        content = value.content if isinstance(value.content, str) else None
        return as_json({"$return": value.return_value, "content": content, "metadata": value.metadata})
    return as_json(value)


def _replay(receipt: Any, types: ToolTypes) -> Any:
    match receipt:
        case {"$deferred": metadata}:
            raise CallDeferred(metadata)
        case {"$return": value, "content": content, "metadata": metadata}:
            return ToolReturn(value, content=content if isinstance(content, str) else None, metadata=metadata)
    return types.restored(receipt)


async def process_output(
    calls: CallState, ctx: RunContext[Any], output: OutputContext, value: Any, run: Callable[[], Awaitable[Any]]
) -> Any:
    """Runs the output function, which is fenced if a write of the release has its name."""
    chat = calls.chat
    tools = chat.release.spec.tools
    writes = {(tool.python or name).rpartition(":")[2]: name for name, tool in tools.items() if chat.is_write(name)}
    writes |= {name: name for name in writes.values()}
    name = writes.get(output.function_name or "") or (output.tool_def and writes.get(output.tool_def.name))
    if not name:
        if output.function_name is None and output.object_def:
            _refuse_union(json.dumps(output.object_def.json_schema), writes)
        return await run()
    if ctx.partial_output:
        raise ModelRetry("A write waits for the whole output.")  # A stream skips a partial output that is refused.
    args, parameters = as_json(value), list(tools[name].schema.get("properties", ()))
    if len(parameters) == 1 and not (isinstance(value, dict) and parameters[0] in value):
        args = {parameters[0]: args}  # A function of one argument is handed the value itself.
    if isinstance(args, dict):  # Validation has filled in defaults, which the release's schema may not list.
        args = {key: each for key, each in args.items() if key in parameters or each is not None}
    call_id = output.tool_call.tool_call_id if output.tool_call else f"output-{ctx.run_step}"
    returned: list[Any] = []

    async def send() -> Any:
        returned.append(await run())
        return as_json(returned[-1])

    # A stream may process its output more than once.
    if call_id not in calls.outputs:
        result = await chat.acall(ToolCall(call_id, name, args, calls.checkpoint, context=ctx.deps), send)
        if result.outcome != Outcome.SUCCEEDED and not result.returned:
            raise ModelRetry(chat.tell(result))
        calls.outputs[call_id] = returned[-1] if returned else chat.session.types_of(name).restored(result.receipt)
    return calls.outputs[call_id]


def _refuse_union(schema: str, writes: dict[str, str]) -> None:
    """Refuses a write in a native or prompted union, since the hooks aren't told which member will run."""
    if names := sorted({name for function, name in writes.items() if f'"const": "{function}"' in schema}):
        raise Refused(
            f"Backstay can't fence {', '.join(names)} as one of several native or prompted outputs",
            hint="Use ToolOutput, which is the default, or make it a tool.",
        )
