"""Every use of the SDK's private parts. Importing this checks them, so an SDK that lacks one is refused at start-up."""

import copy
import inspect
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import version
from typing import Any, cast

import agents
from agents import FunctionTool, RunConfig, RunContextWrapper, RunState, ToolApprovalItem

from backstay.core.errors import Refused


def _part(module: str, path: str) -> Any:
    try:
        found: Any = import_module(module)
        for name in path.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError):
        raise Refused(
            f"Backstay can't fence openai-agents {version('openai-agents')}, which has no {module}.{path}",
            hint="Upgrade Backstay, or install the version of openai-agents that last worked.",
        ) from None
    return found


_iter_agent_graph = _part("agents._run_state_agent_identity", "_iter_agent_graph")
_coerce_run_config = _part("agents.run_config", "_coerce_run_config")
_evaluate_approval = _part("agents.util._approvals", "evaluate_function_tool_approval")
_set_error_function = _part("agents.tool", "set_function_tool_failure_error_function")
_convert_tool_output = _part("agents", "ItemHelpers._convert_tool_output")
_find_nested_approval = _part("agents", "RunState._find_nested_approval_state")
_part("agents", "RunState._context")
_part("agents", "FunctionTool._is_agent_tool")
_part("agents", "RunResultStreaming._stored_exception")


def agents_reached_from(agent: Any) -> Iterator[Any]:
    """Yields the agent, and each that it is known to hand off to or use as a tool."""
    yield from _iter_agent_graph(agent)


def as_run_config(given: Any) -> RunConfig:
    """Returns the `RunConfig` for one that may be given as a dict."""
    config: RunConfig = _coerce_run_config(given)
    return config


def is_function(tool: Any) -> bool:
    """Whether this is a function tool, other than an agent that is used as one."""
    return isinstance(tool, FunctionTool) and not tool._is_agent_tool


def saved_context(state: RunState[Any]) -> RunContextWrapper[Any] | None:
    """Returns the context that a paused run goes on with."""
    return state._context


def nested_approval(state: RunState[Any], item: ToolApprovalItem) -> tuple[RunState[Any], ToolApprovalItem] | None:
    """Returns the state and the item of the sub-agent that paused, if one did."""
    nested: tuple[RunState[Any], ToolApprovalItem] | None = _find_nested_approval(state, item)
    return nested


def stream_error(result: Any) -> BaseException | None:
    """Returns the error, such as a guardrail's, that a stream will raise though its loop didn't."""
    error: BaseException | None = result._stored_exception
    return error


def shown_as(output: Any) -> Any:
    """Returns what the model is shown for a tool's output."""
    return _convert_tool_output(output)


async def asks_approval(tool: FunctionTool, context: RunContextWrapper[Any], text: str, call_id: str) -> bool:
    """Whether the tool's own rule pauses this call."""
    return bool((await _evaluate_approval(tool, context, text, call_id)).outcome != "invoke")


def raising(tool: FunctionTool) -> FunctionTool:
    """Returns a copy that raises its errors. The SDK's handler would turn a lost answer into "please try again"."""
    other: FunctionTool = _set_error_function(copy.copy(tool), None)
    return other


def refuses_arguments(tool: FunctionTool, text: str) -> bool:
    """Whether the tool's own parser does, before any of its code runs."""
    for cell in getattr(getattr(tool.on_invoke_tool, "_invoke_tool_impl", None), "__closure__", None) or ():
        if getattr(cell.cell_contents, "__name__", None) == "_prepare_arguments":
            try:
                cell.cell_contents(text, tool.name)
            except agents.ModelBehaviorError:
                return True
    return False


def client_of(model: Any) -> Any:
    """Returns the `openai` client of one of the SDK's OpenAI models, and None for any other model."""
    return model._client if isinstance(model, agents.OpenAIResponsesModel | agents.OpenAIChatCompletionsModel) else None


def rebuilt(model: Any, name: str, client: Any) -> agents.Model:
    """Returns a model of the same class and options. The SDK's own are built again, since some hold connections."""
    kind, held = type(model), vars(model)
    if kind.__module__.startswith(("agents.models.", "agents.extensions.")):
        given = {key.removeprefix("_"): value for key, value in held.items()}
        given |= {"model": name, "openai_client": client, "model_is_explicit": True}
        other = kind(**{key: given[key] for key in inspect.signature(kind).parameters if key in given})
    else:
        other = copy.copy(model)
        vars(other).update({"model": name} | ({"_client": client} if client else {}))
    return cast(agents.Model, other)
