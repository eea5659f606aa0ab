"""Taking Backstay's middleware out of the LangSmith span that `create_agent` puts around every hook.

Even with tracing off, that span costs an async step a task and two trips to a thread, which take as long as the
ledger does. With tracing on it repeats the whole history. If LangChain is not built as expected, the span stays.
"""

import inspect
from typing import Any

from backstay.integrations.langchain.models import Backstay

# The variables by which the closures of `create_agent` reach a middleware's hook from the model's node.
_LINKS = ("wrap_model_call_handler", "awrap_model_call_handler", "single_handler", "outer", "inner")


def untrace(graph: Any) -> None:
    node = getattr(graph.nodes.get("model"), "bound", None)
    for function in (getattr(node, "func", None), getattr(node, "afunc", None)):
        _unwrap_hooks_in(function)


def _unwrap_hooks_in(function: Any) -> None:
    if not (inspect.isfunction(function) and function.__module__ == "langchain.agents.factory"):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in _LINKS:
            hook = getattr(cell.cell_contents, "__wrapped__", None)
            if isinstance(getattr(hook, "__self__", None), Backstay):
                cell.cell_contents = hook
            else:
                _unwrap_hooks_in(cell.cell_contents)
