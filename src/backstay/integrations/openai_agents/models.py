"""The options of a fenced agent, and the prompt, model and settings that a release gives it."""

import copy
import re
from collections.abc import Callable, Collection
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import agents
from agents import FunctionTool, Model, ModelProvider, RunConfig
from agents.models import get_default_model

from backstay.core.models import parse_id
from backstay.core.release import NamedModel, Release
from backstay.integrations.chats.models import (
    ModelSwitch,
    attest_models,
    deployment_in,
    for_deployment,
    is_azure,
    switch_on,
)
from backstay.integrations.chats.serving import Variables
from backstay.integrations.openai_agents._private import client_of, rebuilt
from backstay.runtime.agent import Agent
from backstay.runtime.attesting import ModelBuilder
from backstay.runtime.worker import Worker

_ROUTE = re.compile("(?:litellm|any-llm)/|")
_PROVIDERS = ("anthropic", "azure", "bedrock", "google", "mistral", "openai", "openrouter")
_ROUTERS = ("LitellmModel", "AnyLLMModel")


class FenceOptions(NamedTuple):
    """A fenced agent has these as `backstay`, and so do its clones."""

    connection: Agent | None
    prompt: str | None
    unfenced: Collection[str]
    models: Callable[[str], agents.Model] | None
    variables: Variables
    built: dict[tuple[str, str], tuple[Any, Any]]
    """By agent and model id: the agent's own model, and the one that was built in its place."""
    lead: tuple[str, Any] | None
    """The name and instructions of the agent that was passed to `fence`. None for its helpers."""
    writes_only: bool = False
    """The agent was not fenced, but takes part in a fenced run. Only its calls of the release's writes are fenced."""


def is_fenced(agent: Any) -> bool:
    """Whether the agent is served the release."""
    return hasattr(agent, "backstay") and not agent.backstay.writes_only


def is_lead(agent: Any) -> bool:
    """Whether it was passed to `fence`. A clone with another name and other instructions is a helper."""
    lead = agent.backstay.lead
    return lead is not None and (agent.name == lead[0] or agent.instructions == lead[1])


def name_in_release(agent: Any) -> str:
    """Returns the agent's name as a release's `prompts` and `models` spell it."""
    return re.sub(r"[^a-z0-9]+", "_", agent.name.lower()).strip("_")


def prompt_name(agent: Any) -> str:
    """Returns the name of the release's prompt for this agent."""
    return (is_lead(agent) and agent.backstay.prompt) or name_in_release(agent)


class ModelChoice(NamedTuple):
    """What a `RunConfig` has in place of the agent's own model."""

    model: str | Model
    provider: ModelProvider


def model_key(agent: Any, release: Release) -> str:
    """Returns the name to ask the release for: the agent's own, or its prompt's if the release has only that."""
    name, other = name_in_release(agent), prompt_name(agent)
    return other if other in release.spec.models and name not in release.spec.models else name


def choose_model(agent: Any, config: RunConfig, model_id: str, fallbacks: Collection[str] = ()) -> ModelChoice | None:
    """Returns None if the agent keeps its own: that is the release's, or a fallback of it and the agent is a helper."""
    own, options, provider = config.model or agent.model, agent.backstay, config.model_provider
    # Only the provider knows whether a name is a deployment.
    on_azure = not isinstance(own, Model) and _is_on_azure(own, provider)
    judged = provider.get_model(own) if on_azure and not isinstance(own, Model) else own
    switch = _switch(judged, model_id)
    if switch is None or (not is_lead(agent) and any(_switch(judged, each) is None for each in fallbacks)):
        return None
    if options.models:
        return ModelChoice(options.models(model_id), provider)
    if on_azure and not switch.provider:
        return ModelChoice(switch.name, _Deployments(provider))
    if not isinstance(own, Model):
        # By name, so that the SDK gives it the default settings of that model.
        return ModelChoice(_name_in_place_of(own or get_default_model(), switch), provider)
    built = options.built.get((agent.name, model_id))
    if not built or built[0] is not own:
        options.built[agent.name, model_id] = built = (own, _model_in_place_of(own, switch))
    return ModelChoice(built[1], provider)


def attest_agent_models(worker: Worker, agent: Any, config: RunConfig, name: str) -> None:
    """Tells the worker how to try a release's model for this agent, before that release is promoted."""
    own = config.model or agent.model

    def builder() -> ModelBuilder:
        missing = {}
        for provider in () if agent.backstay.models else _PROVIDERS:
            try:
                choose_model(agent, config, f"{provider}/any")
            except Exception as error:
                missing[provider] = str(error)
        return ModelBuilder(name, partial(choose_model, agent, config), missing)

    attest_models(worker, (__name__, name, type(own).__name__, model_name(own), agent.backstay.models is None), builder)


def _is_on_azure(name: str | None, provider: ModelProvider) -> bool:
    if "/" in (name or "").removeprefix("openai/"):
        return False
    try:
        client = client_of(provider.get_model(name))
    except Exception:
        return False  # As with no key for OpenAI, which a release of another provider doesn't need.
    return client is not None and is_azure(client)


def _switch(own: str | Model | None, wanted: str) -> ModelSwitch | None:
    own = _innermost(own)
    return switch_on(client_of(own), wanted, *_asked_for(own), _deployment(own))


class _Deployments(ModelProvider):
    """Takes each model's name as its deployment, though the provider's client may be fixed to another."""

    def __init__(self, provider: ModelProvider) -> None:
        self._provider = provider

    def get_model(self, model_name: str | None) -> Model:
        model, name = self._provider.get_model(model_name), model_name or ""
        client = for_deployment(client_of(model), name)
        return model if client is client_of(model) else rebuilt(model, name, client)


def _name_in_place_of(own: str, switch: ModelSwitch) -> str:
    route = _route(own)
    provider, name = _asked_for(own)
    if not switch.provider or (own == name and parse_id(own).provider == switch.provider):
        return own.removesuffix(name) + switch.name
    if not route and provider != "openai":
        return f"{switch.provider}/{switch.name}"  # The run's own provider reads the prefix.
    if switch.provider == "openai":
        return switch.name
    if not route and not find_spec("litellm"):
        raise ValueError(f"the SDK reaches {switch.provider} through litellm, which is not installed")
    return f"{route or 'litellm/'}{switch.provider}/{switch.name}"


def _route(name: str) -> str:
    found = _ROUTE.match(name)
    return found[0] if found else ""


def _model_in_place_of(own: Model, switch: ModelSwitch) -> Model:
    if wrapped := _wrapped(own):
        key, held = wrapped
        other = copy.copy(own)
        if isinstance(held, Model):
            vars(other)[key] = _model_in_place_of(held, switch)
        else:
            vars(other)[key] = type(held)([_model_in_place_of(held[0], switch), *held[1:]])
        return other
    held = vars(own)
    provider, name = _asked_for(own)
    if not switch.provider:
        client = client_of(own)
        return rebuilt(
            own, held["model"].removesuffix(name) + switch.name, client and for_deployment(client, switch.name)
        )
    if type(own).__name__ not in _ROUTERS or held["api_key"] or held["base_url"]:
        raise ValueError(f"the agent's own model has the address and key of {provider}")
    return rebuilt(own, f"{switch.provider}/{switch.name}", None)


def _wrapped(model: Any) -> tuple[str, Any] | None:
    """Finds the attribute in which a model of the user's own holds another, or a list of them."""
    for key, held in vars(model).items() if isinstance(model, Model) else ():
        if isinstance(held[0] if isinstance(held, list | tuple) and held else held, Model):
            return key, held
    return None


def _innermost(model: Any) -> Any:
    """Returns the model that a wrapper asks first."""
    while wrapped := _wrapped(model):
        model = wrapped[1] if isinstance(wrapped[1], Model) else wrapped[1][0]
    return model


def _deployment(model: Any) -> str | None:
    """The Responses API names its deployment in the body, whatever the client's address is."""
    return deployment_in(client_of(model)) if isinstance(model, agents.OpenAIChatCompletionsModel) else None


def _asked_for(model: str | Model | None) -> tuple[str, str]:
    if not isinstance(model, Model):
        name = model or get_default_model()
        name, default = name.removeprefix(_route(name)), "openai"
    elif client_of(model):
        return "openai", str(vars(model)["model"])
    else:
        name = str(getattr(model, "model", ""))
        default = (parse_id(name).provider or "") if type(model).__name__ in _ROUTERS else ""
    provider, _, rest = name.partition("/")
    return (provider, rest) if rest else (default, name)


def model_name(model: str | Model | None) -> tuple[str, str]:
    """Returns its provider and its name. On Azure that is its deployment."""
    model = _innermost(model)
    provider, name = _asked_for(model)
    client = client_of(model)
    return ("azure", _deployment(model) or name) if client and is_azure(client) else (provider, name)


def stand_in_name(model: str | Model | None) -> str | None:
    """Returns the name of a model of no known provider, which is never switched, and so may not be the release's."""
    provider, name = _asked_for(_innermost(model))
    return None if parse_id(f"{provider}/any").provider else name


def settings_under(wanted: NamedModel, own: agents.ModelSettings | None) -> agents.ModelSettings | None:
    """Returns the run's settings, with the release's sampling over them."""
    if not (sampling := wanted.sampling):
        return own
    known = {name: value for name, value in sampling.items() if name in agents.ModelSettings.__dataclass_fields__}
    others = {name: value for name, value in sampling.items() if name not in known}
    settings: dict[str, Any] = {"extra_args": others or None} | known
    return (own or agents.ModelSettings()).resolve(agents.ModelSettings(**settings))


def hosted_name(tool: Any) -> str | None:
    """Returns the name of a tool that can't be fenced. Tool search only finds functions, which are then fenced."""
    return None if isinstance(tool, FunctionTool | agents.ToolSearchTool) else str(tool.name)
