"""Running a tool that asks LangGraph for its context, as with `get_runtime()`, outside its graph."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from backstay.manifest.stand_ins import receiver_stand_in

_GETTERS = ("get_runtime", "get_config", "get_store", "get_stream_writer")


def asks_its_graph(function: Callable[..., Any]) -> bool:
    """Whether the function's own code calls one of LangGraph's functions that work only in a graph."""
    inner = inspect.unwrap(function)
    names = getattr(getattr(inner, "__code__", None), "co_names", ())
    getters = (inner.__globals__.get(name) for name in _GETTERS if name in names and "langgraph" in sys.modules)
    return any(getattr(getter, "__module__", "").startswith("langgraph.") for getter in getters)


def in_a_graph(function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """Returns a function that runs this one as the only node of a graph, whose context is the caller's."""
    from langgraph.graph import START, StateGraph

    def start(method: str, node: Callable[..., Any]) -> Any:
        builder: Any = StateGraph(dict)
        graph, context = builder.add_node("tool", node).add_edge(START, "tool").compile(), receiver_stand_in(None)
        settings = dict(context) if isinstance(context, dict) else {}
        if context == {}:
            context[""] = None  # LangGraph drops an empty context, which could then not name the fields that it lacks.
        return getattr(graph, method)({}, {"configurable": settings}, context=context)

    @wraps(function)
    def call(**args: Any) -> Any:
        return start("invoke", lambda _: {"value": function(**args)})["value"]

    @wraps(function)
    async def acall(**args: Any) -> Any:
        async def node(_: Any) -> Any:
            return {"value": await function(**args)}

        return (await start("ainvoke", node))["value"]

    wrapper: Any = acall if is_async else call
    wrapper.backstay_takes_context = True
    return wrapper  # type: ignore[no-any-return]
