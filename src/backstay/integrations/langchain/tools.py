"""Sends each run of a tool inside a fenced graph through the fence, whichever code starts it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple, NoReturn

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, ToolException
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.errors import GraphBubbleUp
from langgraph.types import interrupt
from pydantic import ValidationError

from backstay.core.calls import Outcome, OutcomeError, RefusalCode, Result, StepCheckpoint
from backstay.core.errors import Failed, InvalidInput, Paused, Refused
from backstay.core.keys import Contexts
from backstay.core.receipts import split_text
from backstay.core.release import Schema
from backstay.engine.operations import run_blocking
from backstay.integrations.chats.chat import ToolCall, pause_notice, read_checkpoint
from backstay.integrations.chats.serving import LiveTool
from backstay.integrations.langchain import _private
from backstay.integrations.langchain.invocation import GraphChat, GraphScope, graph_scope
from backstay.integrations.langchain.receipts import RECORD, FunctionRecord, answer_from, receipt_of, recording
from backstay.manifest.functions import is_async, parameters
from backstay.manifest.tool_objects import decorated, function_of_tool, is_a, is_injected
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import BLOCKING

_NO_CHECKPOINT = Result(Outcome.STALE, None, code=RefusalCode.SUPERSEDED)
"""For a plan from before Backstay was added, which the model has to make again."""


class _PlannedCall(NamedTuple):
    """A model's call."""

    id: str
    checkpoint: StepCheckpoint | None
    """None for a plan from before Backstay was added."""


def _node_of(config: RunnableConfig) -> str:
    """Returns the id of the node's task, which stays the same when it is retried or resumed."""
    return str(config.get("configurable", {}).get("checkpoint_ns", ""))


def _planned_call(
    scope: GraphScope, config: RunnableConfig, name: str, args: Any, call_id: str | None
) -> _PlannedCall | None:
    """Returns the model's call that a tool's run carries out, or None if the graph's own code makes the call."""
    chat = scope.sub_agent if scope.tool else scope.chat
    if chat and call_id and (checkpoint := chat.checkpoints.get(call_id)):
        return _PlannedCall(call_id, checkpoint)
    # The plans in the state of a tool's own node are not for the tools that it calls.
    state = {} if scope.tool and scope.node == _node_of(config) else _private.state_of(config)
    histories = [value for value in state.values() if isinstance(value, list | tuple)]
    if call_id:
        answers = (each for history in histories for each in reversed(history) if isinstance(each, AIMessage))
        plan = next((each for each in answers if any(call["id"] == call_id for call in each.tool_calls)), None)
        return _PlannedCall(call_id, _checkpoint_on(plan, scope.current_chat(), name)) if plan else None
    # A node that calls its tools by hand gives only arguments, which a person may have edited.
    latest, answered = _latest_answers(histories)
    for plan in (*latest, chat.plans.get(name) if chat else None):
        if plan and (
            calls := [each for each in plan.tool_calls if each["name"] == name and each["id"] not in answered]
        ):
            equal = [each for each in calls if each["args"] == args] or calls
            chosen = equal[_count(scope.current_chat(), config, equal[0]["id"]) % len(equal)]
            return _PlannedCall(chosen["id"] or "", _checkpoint_on(plan, scope.current_chat(), name))
    return None


def _id_for_code(chat: GraphChat, config: RunnableConfig, name: str) -> str:
    """Returns an id for a call that no model planned. A node that is retried gives its calls the same ids."""
    return f"{_node_of(config)}/{name}/{_count(chat, config, name)}"


def _count(chat: GraphChat, config: RunnableConfig, what: object) -> int:
    """Counts the calls of one kind in this attempt at this node."""
    attempt = getattr(getattr(_private.runtime_of(config), "execution_info", None), "node_attempt", 1)
    key = (_node_of(config), attempt, what)
    chat.calls_by_hand[key] += 1
    return chat.calls_by_hand[key] - 1


def _latest_answers(histories: Sequence[Sequence[Any]]) -> tuple[list[AIMessage], set[str]]:
    """Returns each history's last message from a model, and the ids of the calls that have their results."""
    latest = [last for history in histories if (last := next(_answers_in(history), None))]
    answered = {call_id for history in histories for each in history if (call_id := _call_answered_by(each))}
    return latest, answered


def _answers_in(history: Sequence[Any]) -> Iterator[AIMessage]:
    return (each for each in reversed(history) if isinstance(each, AIMessage))


def _call_answered_by(message: Any) -> str | None:
    if isinstance(message, ToolMessage):
        return message.tool_call_id
    return message.get("tool_call_id") if isinstance(message, Mapping) else None


def _checkpoint_on(plan: AIMessage, chat: GraphChat, name: str) -> StepCheckpoint | None:
    checkpoint = read_checkpoint(plan.response_metadata)
    if checkpoint is None:
        if not chat.resumed or (chat.plan_without_checkpoint and chat.plan_without_checkpoint != plan):
            raise InvalidInput(
                f"nothing says under which release the call of {name} was planned",
                hint="Pass middleware=[Backstay()] to create_agent, or call the model through serve(model).",
            )
        chat.plan_without_checkpoint = plan
    return checkpoint


def schema_of(tool: BaseTool) -> Schema:
    """Returns the schema of the arguments that a model gives the tool."""
    schema: Schema = convert_to_openai_function(tool).get("parameters", {"type": "object"})
    return schema


def fence_tools() -> None:
    """Puts every tool behind the fence while it runs in a fenced graph. Elsewhere it runs as before."""
    _private.check()
    _private.wrap_tools(_run, _arun, graph_scope)


def guard(tool: BaseTool) -> None:
    """Makes the function of a release's write refuse when a node calls it directly, as in `tool.func(...)`."""
    for field in ("func", "coroutine") if is_a(tool, "StructuredTool", "Tool") else ():
        function = getattr(tool, field)
        if function and not (hasattr(function, "backstay_guard") or decorated(function) or isinstance(function, type)):
            setattr(tool, field, _guarded(function, tool.name))


def _guarded(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (scope := graph_scope(None)) and scope.tool is None and scope.chat.is_write(name):
            raise Refused(
                f"a node calls the function of {name} directly, where Backstay can't fence it",
                hint=f"Call {name}.invoke(...), or put @backstay.tool on the function.",
            )
        return function(*args, **kwargs)

    @wraps(function)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    guarded: Any = acall if is_async(function) else call
    guarded.backstay_guard = True
    return guarded  # type: ignore[no-any-return]


def _run(run: Callable[..., Any], tool: BaseTool, given: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    call = _fenced_call(lambda tool, given: run(tool, given, *args, **options), tool, given, options)
    return call.make() if call else run(tool, given, *args, **options)


async def _arun(
    run: Callable[..., Any], tool: BaseTool, given: Any, args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    call = _fenced_call(lambda tool, given: run(tool, given, *args, **options), tool, given, options)
    return await (call.amake() if call else run(tool, given, *args, **options))


def _fenced_call(run: Callable[..., Any], tool: BaseTool, given: Any, options: dict[str, Any]) -> "_FencedCall | None":
    """Returns None for a run that is not the agent's own call, such as that of a helper which the release lacks."""
    config: Any = options.get("config") or {}
    if (scope := graph_scope(config)) is None:
        return None
    if not _private.is_in_node(config):
        config = ensure_config()
    if isinstance(given, dict):
        injected = {name: given[name] for name in _injected_names(tool) if name in given}
        args = {name: value for name, value in given.items() if name not in injected}
    else:
        injected, args = {}, dict.fromkeys(list(tool.args)[:1], given)
    # A tool that wraps another of the same name is one call.
    if scope.tool == tool.name and not scope.sub_agent and scope.node in (_node_of(config), ""):
        return None
    plan = _planned_call(scope, config, tool.name, args, options.get("tool_call_id"))
    if plan or (scope.chat.is_write(tool.name) if scope.tool else tool.name in scope.chat.release.spec.tools):
        text = given if isinstance(given, str) else None
        return _FencedCall(run, tool, scope, config, plan, args, injected, text, options.get("tool_call_id"))
    return None


def _injected_names(tool: BaseTool) -> frozenset[str]:
    fields = _injected_fields(tool.args_schema) if isinstance(tool.args_schema, type) else frozenset()
    function = function_of_tool(tool)
    try:
        return fields | _injected_parameters(getattr(function, "__func__", function))
    except (TypeError, ValueError):  # It has no signature, or can't be hashed.
        return fields


@lru_cache(maxsize=1024)
def _injected_fields(schema: type) -> frozenset[str]:
    fields = getattr(schema, "model_fields", {})
    return frozenset(name for name, field in fields.items() if is_injected(field.rebuild_annotation()))


@lru_cache(maxsize=1024)
def _injected_parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(each.name for each in parameters(function) if is_injected(each.annotation))


class _FencedCall:
    """One call, from the tool's input to what its caller gets."""

    def __init__(
        self,
        run: Callable[[BaseTool, Any], Any],
        tool: BaseTool,
        scope: GraphScope,
        config: Any,
        plan: _PlannedCall | None,
        args: dict[str, Any],
        injected: dict[str, Any],
        text: str | None,
        call_id: str | None,
    ) -> None:
        """With a `call_id` the caller wants a message, and with none the tool's own value."""
        self._run_tool, self._tool, self._plan = run, tool, plan
        self._injected, self._text, self._id = injected, text, call_id
        self._chat = chat = scope.current_chat()
        self._inside = GraphScope(chat, tool.name, _node_of(config))
        self._record = FunctionRecord()
        self._answers: list[Any] = []
        self._overlooked: set[str] = set()
        self._pause: GraphBubbleUp | None = None
        context = None
        if (released := chat.release.spec.tools.get(tool.name)) and released.key:
            states = (each.state for each in injected.values() if is_a(each, "ToolRuntime"))
            state = next(states, None) or _private.state_of(config)
            runtime_context = getattr(_private.runtime_of(config), "context", None)
            context = Contexts((runtime_context, config.get("configurable"), state, injected))
        call_id, checkpoint = plan or (_id_for_code(chat, config, tool.name), None)
        live = LiveTool(function_of_tool(tool), partial(schema_of, tool))
        self._call = ToolCall(call_id, tool.name, args, checkpoint, live, context=context)

    def make(self) -> Any:
        result = _NO_CHECKPOINT if self._plan and not self._plan.checkpoint else None
        while result is None or self._should_retry(result):
            result = run_blocking(self._chat.call(BLOCKING, self._call, Sender(self._run, is_async=False)))
        return self._reply(result)

    async def amake(self) -> Any:
        result = _NO_CHECKPOINT if self._plan and not self._plan.checkpoint else None
        in_thread = getattr(self._tool, "coroutine", None) is None
        while result is None or self._should_retry(result):
            result = await self._chat.acall(self._call, self._arun, in_thread=in_thread)
        return self._reply(result)

    def _should_retry(self, result: Result) -> bool:
        """Whether to clear a held call again. After a pause, code that makes a new call is not rewording an old one."""
        if self._plan or not self._chat.is_answered or result.code != RefusalCode.UNSEEN_SUCCESS:
            return False
        unseen = [effect for effect in result.held_by if effect.id not in self._overlooked]
        self._overlooked.update(effect.id for effect in unseen)
        self._chat.session.confirm(unseen)
        return bool(unseen)

    def _reply(self, result: Result) -> Any:
        chat, name = self._chat, self._call.name
        if self._pause:
            raise self._pause
        while result.outcome == Outcome.AWAITING_APPROVAL:
            # An answer to this pause never gets here: it goes to the ledger before the graph runs.
            interrupt(pause_notice(result, self._call))
        if result.outcome != Outcome.SUCCEEDED and not result.returned:
            if not (self._plan or self._id):
                # Code would take a refusal's text for the tool's result.
                raise self._record.error or OutcomeError(result)
            told = chat.tell(result)
            return ToolMessage(told, tool_call_id=self._id, name=name, status="error") if self._id else told
        shown = chat.worker.served(chat.release.id).secrets.for_model(result.receipt)
        if self._answers and (shown is result.receipt or not (self._plan or self._id)):
            return self._answers[-1]
        types = chat.session.types_of(name)
        if self._id or (isinstance(shown, dict) and "$graph" in shown):
            return answer_from(shown, name, self._id, types)
        return types.restored(split_text(shown)[0])

    def _run(self, /, **_: Any) -> Any:
        token = RECORD.set(self._record)
        try:
            with self._inside.entered():
                return self._receipt(self._run_tool(*self._cleared()))
        except Exception as error:
            self._raise(error)
        finally:
            RECORD.reset(token)

    async def _arun(self) -> Any:
        token = RECORD.set(self._record)
        try:
            with self._inside.entered():
                return self._receipt(await self._run_tool(*self._cleared()))
        except Exception as error:
            self._raise(error)
        finally:
            RECORD.reset(token)

    def _cleared(self) -> tuple[BaseTool, Any]:
        """Returns the tool to run, and its input: the arguments that the fence judged."""
        tool = recording(self._tool) if self._chat.is_write(self._call.name) else self._tool
        return tool, self._chat.arguments_to_send(self._call) | self._injected if self._text is None else self._text

    def _raise(self, error: Exception) -> NoReturn:
        if isinstance(error, GraphBubbleUp):
            self._pause = error
            raise Paused("the tool paused its graph") from error
        if isinstance(error, ValidationError) and not self._record.has_begun:
            raise Failed(f"invalid arguments: {error.json(include_input=False, include_url=False)}") from error
        raise self._chat.tool_error(self._call.name, error) if isinstance(error, ToolException) else error

    def _receipt(self, answer: Any) -> Any:
        record = self._record
        if isinstance(answer, ToolMessage) and answer.status == "error":
            raise ToolException(answer.text)
        if self._chat.is_write(self._call.name) and not self._id and not record.returned and record.error:
            raise ToolException(answer)  # The tool's `handle_tool_error` turned its error into text.
        self._answers.append(answer)
        return receipt_of(answer, record.returned[-1] if record.returned else None, is_bare=not self._id)
