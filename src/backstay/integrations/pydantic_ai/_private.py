"""Every use of Pydantic AI's private parts. Importing this refuses a version that lacks one that a run needs."""

from importlib.metadata import version
from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models import Model
from pydantic_ai.models.test import TestModel

from backstay.core.errors import Refused

for _owner, _name in ((Agent(), "_system_prompts"), (TestModel(), "_profile")):
    if not hasattr(_owner, _name):
        raise Refused(
            f"Backstay can't fence pydantic-ai {version('pydantic-ai-slim')}, which has no {_name}",
            hint="Upgrade Backstay, or install the version of pydantic-ai that last worked.",
        )


def system_prompts(agent: Any) -> tuple[str, ...]:
    """Returns the agent's fixed `system_prompt`s."""
    return tuple(agent._system_prompts)


def fixed_instructions(agent: Any) -> list[str]:
    """Returns the agent's `instructions` that are plain text. Only `init` reads them."""
    return [each.instruction for each in agent._instructions if each.name is None and isinstance(each.instruction, str)]


def native_tools(agent: Any) -> list[Any]:
    """Returns the native tools of the agent's capabilities. Only `init` reads them."""
    return list(agent._cap_native_tools)


def given_profile(model: Model) -> Any:
    """Returns the `profile=` that the model was built with, without what its name implies."""
    return model._profile


def handles_deferred_calls(ctx: RunContext[Any]) -> bool:
    """Whether a capability answers approvals inside the run. Older versions can't say so of a user's own."""
    root: Any = ctx.root_capability
    if hasattr(root, "_handles_deferred_tool_calls"):
        return bool(root._handles_deferred_tool_calls(ctx))
    every: list[Any] = []
    if root:
        root.apply(every.append)
    return any(isinstance(each, HandleDeferredToolCalls) for each in every)
