"""The model and the settings that a release gives an agent."""

import copy
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, cast

import agents
from agents import FunctionTool
from agents.models import get_default_model

from backstay.core.release import NamedModel, Release
from backstay.integrations.chats import serving
from backstay.runtime.agent import Agent


class Options(NamedTuple):
    """What `fence` was given. A fenced agent has them as `backstay`."""

    connection: Agent | None
    prompt: str | None
    unfenced: Collection[str]
    models: Callable[[str], agents.Model] | None
    is_lead: bool


def model_in_place_of(
    own: str | agents.Model | None, release: Release, wanted: NamedModel, options: Options
) -> str | agents.Model | None:
    """None if the agent keeps its own: that is the release's, or a fallback of it and the agent is a helper."""
    provider, name = model_name(own)
    switch = serving.switch_to(wanted.id, provider, name)
    is_fallback = any(serving.switch_to(spare, provider, name) is None for spare in wanted.fallbacks)
    if switch is None or (is_fallback and not options.is_lead):
        return None
    if options.models:
        return options.models(wanted.id or "")
    if not isinstance(own, agents.Model):
        host = switch.provider or provider
        return switch.name if host == "openai" else f"litellm/{host}/{switch.name}"
    if switch.provider:
        raise serving.cannot_build(release, ValueError(f"the agent's own model is one of {provider}"))
    model: Any = copy.copy(own)
    model.model = switch.name if model.model == name else f"{provider}/{switch.name}"
    return cast(agents.Model, model)


def settings_under(wanted: NamedModel, own: agents.ModelSettings | None) -> agents.ModelSettings | None:
    """With no sampling they stay as they are, often None, which spares the SDK a merge at each step."""
    if not (sampling := wanted.sampling):
        return own
    known = {name: value for name, value in sampling.items() if name in agents.ModelSettings.__dataclass_fields__}
    others = {name: value for name, value in sampling.items() if name not in known}
    settings: dict[str, Any] = {"extra_args": others or None} | known
    return (own or agents.ModelSettings()).resolve(agents.ModelSettings(**settings))


def hosted_name(tool: Any) -> str | None:
    """Tool search only finds functions, which are then fenced."""
    return None if isinstance(tool, FunctionTool | agents.ToolSearchTool) else str(tool.name)


def prompt_name(agent: Any) -> str:
    return re.sub(r"[^a-z0-9]+", "_", agent.name.lower()).strip("_")


def model_name(model: str | agents.Model | None) -> tuple[str, str]:
    """Its provider and its name."""
    if isinstance(model, agents.Model):
        name = str(getattr(model, "model", ""))
        if isinstance(model, agents.OpenAIResponsesModel | agents.OpenAIChatCompletionsModel):
            return "openai", name
        provider, _, rest = name.partition("/")
        return (provider, rest) if rest else ("", name)
    name = re.sub("^(litellm|any-llm)/", "", model or get_default_model())
    provider, _, rest = name.partition("/")
    return (provider, rest) if rest else ("openai", name)
