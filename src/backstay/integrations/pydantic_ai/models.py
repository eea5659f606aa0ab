"""Builds the model that a release gives an agent, and refuses a request that has a tool which no hook reaches."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from importlib.util import find_spec
from inspect import signature
from typing import Any, TypeVar

from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from backstay.core.models import parse_id
from backstay.core.release import Model as ReleaseModel
from backstay.integrations.chats import serving
from backstay.integrations.chats.models import ModelSwitch, deployment_in, for_deployment, is_azure, switch_on
from backstay.integrations.chats.serving import hosted_in
from backstay.integrations.pydantic_ai._private import given_profile

Build = Callable[[str], Model]
M = TypeVar("M", bound=Model)

_PACKAGES = {"anthropic": "anthropic", "bedrock": "boto3", "cohere": "cohere", "groq": "groq", "mistral": "mistralai"}
_PACKAGES |= dict.fromkeys(("openai", "azure", "openrouter"), "openai")


def model_in_place_of(own: Model, wanted: ReleaseModel, build: Build | None) -> Model:
    """Returns `own` if it is the release's model. `build` is the user's function from an id to a model."""
    if wanted.id is None:
        return own
    if isinstance(own, WrapperModel):
        inner = model_in_place_of(own.wrapped, wanted, build)
        # The user's function may have wrapped it already.
        return own if inner is own.wrapped else inner if type(inner) is type(own) else _copy(own, wrapped=inner)
    if not isinstance(own, FallbackModel):
        switch = _switch(own, wanted.id)
        return own if switch is None else build(wanted.id) if build else _built(own, switch)
    chain = [_member(own, each, build) for each in (wanted.id, *wanted.fallbacks)]
    if not wanted.fallbacks:
        chain += [each for each in own.models[1:] if each is not chain[0]]
    return own if list(map(id, chain)) == list(map(id, own.models)) else _copy(own, models=chain)


def _member(own: FallbackModel, model_id: str, build: Build | None) -> Model:
    """Starts from the member that is this model, or else from one of its provider, whose client is then kept."""

    def distance(member: Model) -> int:
        if (switch := _switch(chain_of(member)[0], model_id)) is None:
            return 0 if parse_id(f"{model_name(member)[0]}/any").provider else 3  # A stand-in is never switched.
        return 2 if switch.provider else 1

    return model_in_place_of(min(own.models, key=distance), ReleaseModel(model_id), build)


def _copy(model: M, **changes: Any) -> M:
    """Leaves out what the model has cached, such as the profile of the one that it wrapped."""
    kind = type(model)
    other = object.__new__(kind)  # In older versions, `copy.copy` of a wrapper recurses without end.
    kept = {name: each for name, each in vars(model).items() if not isinstance(getattr(kind, name, 0), cached_property)}
    vars(other).update(kept, **changes)
    return other


def _switch(own: Model, model_id: str) -> ModelSwitch | None:
    return switch_on(_openai_client(own), model_id, own.system, own.model_name, _deployment(own))


def _built(own: Model, switch: ModelSwitch) -> Model:
    if switch.provider:
        return infer_model(f"{switch.provider}:{switch.name}")
    provider: Any = own.provider
    if (client := _openai_client(own)) and (other := for_deployment(client, switch.name)) is not client:
        provider = type(provider)(openai_client=other)
    kind: Any = type(own)
    given = {"provider": provider, "settings": own.settings, "profile": given_profile(own)}
    # A subclass may take fewer. If it can't take the provider, the client would be lost, so that is an error.
    unused = {name for name, value in given.items() if value is None} - signature(kind).parameters.keys()
    built: Model = kind(switch.name, **{name: value for name, value in given.items() if name not in unused})
    return built


def _openai_client(model: Model) -> Any:
    client = getattr(model.provider, "client", None)
    return client if any(kind.__name__ == "AsyncOpenAI" for kind in type(client).__mro__) else None


def _deployment(model: Model) -> str | None:
    """The Responses API names its deployment in the body, whatever the client's address is."""
    client = _openai_client(model)
    uses_responses = any(kind.__name__ == "OpenAIResponsesModel" for kind in type(model).__mro__)
    return deployment_in(client) if client and not uses_responses else None


def chain_of(model: Model) -> list[Model]:
    """Returns each model that may answer, in order."""
    if isinstance(model, FallbackModel):
        return [inner for member in model.models for inner in chain_of(member)]
    return chain_of(model.wrapped) if isinstance(model, WrapperModel) else [model]


def model_name(model: Model) -> tuple[str, str]:
    """Returns its provider and its name. On Azure that is its deployment."""
    model = chain_of(model)[0]
    client = _openai_client(model)
    if client and is_azure(client):
        return "azure", _deployment(model) or model.model_name
    return model.system, model.model_name


def missing_providers(own: Model) -> dict[str, str]:
    """Returns, by provider, why this process can build none of its models."""
    if any(_openai_client(each) and each.system == "openai" and "/" in each.model_name for each in chain_of(own)):
        return {}  # A gateway may serve any.
    return {name: f"{package} is not installed" for name, package in _PACKAGES.items() if not find_spec(package)}


def hosted_names(tools: Sequence[Any]) -> list[str]:
    """Returns the kinds of these native tools, less tool search, which only finds functions that are then fenced."""
    return [tool.kind for tool in tools if getattr(tool, "kind", "tool_search") != "tool_search"]


def refuse_hosted(model: Model, settings: Any, parameters: ModelRequestParameters, unfenced: Collection[str]) -> None:
    """Raises if the request has a native or external tool that `unfenced` doesn't name."""
    external = [tool.name for tool in parameters.function_tools if tool.kind == "external"]
    in_settings = [
        name for each in chain_of(model) for name in hosted_in({**(each.settings or {}), **(settings or {})})
    ]
    serving.refuse_unfenced([*external, *hosted_names(parameters.native_tools), *in_settings], unfenced)


class CheckedModel(WrapperModel):
    """Checks a request as it leaves, after every hook that could add a tool to it."""

    def __init__(self, wrapped: Model, unfenced: Collection[str]) -> None:
        super().__init__(wrapped)
        self._unfenced = unfenced

    async def request(self, messages: Any, model_settings: Any, model_request_parameters: Any) -> Any:
        """Checks the request, and sends it."""
        refuse_hosted(self.wrapped, model_settings, model_request_parameters, self._unfenced)
        return await super().request(messages, model_settings, model_request_parameters)

    def request_stream(
        self, messages: Any, model_settings: Any, model_request_parameters: Any, run_context: Any = None
    ) -> Any:
        """Checks the request, and streams its answer."""
        refuse_hosted(self.wrapped, model_settings, model_request_parameters, self._unfenced)
        return super().request_stream(messages, model_settings, model_request_parameters, run_context)
