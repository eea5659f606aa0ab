"""All that the adapter needs of LangChain and LangGraph that they don't promise to keep.

`check` runs when a graph is fenced, and refuses a version in which any of it has changed.
"""

import inspect
from collections.abc import Awaitable, Callable
from functools import cache, partial, wraps
from importlib.metadata import version
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, Tool

from backstay.core.errors import Refused
from backstay.manifest.tool_objects import is_a


def _unsupported(what: object) -> Refused:
    versions = " with ".join(f"{name} {version(name)}" for name in ("langchain-core", "langgraph"))
    return Refused(
        f"Backstay can't fence {versions}: {what}",
        hint="Upgrade Backstay, or go back to the versions that you had.",
    )


try:
    from langgraph._internal._config import ensure_config, merge_configs
    from langgraph._internal._constants import CONFIG_KEY_READ, CONFIG_KEY_RUNTIME, CONFIG_KEY_TASK_ID
    from langgraph.pregel._algo import local_read
except ImportError as error:
    raise _unsupported(error) from error

__all__ = ["ensure_config", "merge_configs"]


@cache
def check() -> None:
    """Raises `Refused` unless tools run, and nodes read their state, as the adapter expects."""
    if list(inspect.signature(local_read).parameters)[1:2] != ["channels"]:
        raise _unsupported("a node reads its state in another way")
    for entry, inner in (("invoke", "run"), ("ainvoke", "arun")):
        is_called = inner in inspect.unwrap(getattr(BaseTool, entry)).__code__.co_names
        if (
            not is_called
            or not {"config", "tool_call_id"} <= inspect.signature(getattr(BaseTool, inner)).parameters.keys()
        ):
            raise _unsupported(f"a tool's {entry} no longer goes through its {inner}")
    if not hasattr(BaseChatModel, "_get_ls_params"):
        raise _unsupported("a model no longer gives its name")


@cache
def wrap_tools(
    run: Callable[..., Any], arun: Callable[..., Awaitable[Any]], is_fenced: Callable[[Any], object]
) -> None:
    """Sends each run of any tool in this process through these, which are given the original method first.

    LangChain has no hook that both sees every tool and can answer in its place.
    """
    original, async_original = BaseTool.run, BaseTool.arun

    @wraps(original)
    def wrapper(tool: BaseTool, /, tool_input: Any, *args: Any, **options: Any) -> Any:
        return run(original, tool, tool_input, args, options)

    @wraps(async_original)
    async def async_wrapper(tool: BaseTool, /, tool_input: Any, *args: Any, **options: Any) -> Any:
        return await arun(async_original, tool, tool_input, args, options)

    BaseTool.run, BaseTool.arun = wrapper, async_wrapper  # type: ignore[method-assign,assignment]
    for kind in (StructuredTool, Tool):
        kind.ainvoke = _through_arun(kind.ainvoke, is_fenced)  # type: ignore[method-assign]


def _through_arun(ainvoke: Callable[..., Awaitable[Any]], is_fenced: Callable[[Any], object]) -> Any:
    """For a plain `def`, `ainvoke` would call `run` in a thread, where the fence couldn't keep the call's deadline."""

    @wraps(ainvoke)
    async def wrapper(tool: BaseTool, /, input: Any, config: Any = None, **options: Any) -> Any:
        return await (BaseTool.ainvoke if is_fenced(config) else ainvoke)(tool, input, config, **options)

    return wrapper


def is_in_node(config: RunnableConfig) -> bool:
    """Whether this is the config of a graph's node."""
    return CONFIG_KEY_TASK_ID in config.get("configurable", {})


def runtime_of(config: RunnableConfig) -> Any:
    """Returns the `Runtime` of the node that has this config, or None."""
    return config.get("configurable", {}).get(CONFIG_KEY_RUNTIME)


def state_of(config: RunnableConfig) -> dict[str, Any]:
    """Returns the state of the graph whose node has this config."""
    read = config.get("configurable", {}).get(CONFIG_KEY_READ)
    if read is None:
        return {}
    if not isinstance(read, partial) or read.func is not local_read:
        raise _unsupported("a node reads its state in another way")
    state: dict[str, Any] = read(list(read.args[1]))
    return state


def reported_name(model: BaseChatModel) -> tuple[str, str]:
    """Returns the provider and the name that a model gives to tracing."""
    known = model._get_ls_params()
    return known.get("ls_provider", ""), known.get("ls_model_name", "")


def agent_parts(graph: Any) -> tuple[Any, Any, Any] | None:
    """Returns the model, system message and tools of a graph that `create_agent` made, for `init` to draft from."""
    function = getattr(getattr(graph.nodes.get("model"), "bound", None), "func", None)
    made = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    return (made["model"], made["system_message"], made["default_tools"]) if "default_tools" in made else None


def configured(model: Any, config: RunnableConfig) -> Any:
    """Returns the model that a configurable one stands for under this config, and any other model as it is."""
    if is_a(model, "_ConfigurableModel"):
        return model._model(config)
    return model.prepare(config)[0] if is_a(model, "DynamicRunnable") else model
