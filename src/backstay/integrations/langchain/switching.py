"""Building the model that a release names, as the agent's own code would have built it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase

from backstay.core.models import parse_id
from backstay.core.release import NamedModel
from backstay.integrations.chats.models import switch_to
from backstay.integrations.langchain import _private

Models = Callable[[str], BaseChatModel]

_NAME_FIELDS = ("model_name", "model", "model_id")
_CLIENTS = ("client", "async_client", "root_client", "root_async_client")
_DERIVED = (
    *("profile", "max_tokens", "temperature", "use_responses_api", "disabled_params", "stream_usage"),
    *("provider", "base_model_id", "supports_tool_choice_values"),
)
"""The fields that a client may fill in from its model's name, and that then look as if they had been given."""
_PORTABLE = ("cache", "callbacks", "tags", "rate_limiter", "disable_streaming")
"""The fields that mean the same to every provider's client."""
_PROVIDERS = {
    **{name: (name, f"langchain_{name}") for name in ("anthropic", "openai", "ollama", "groq", "deepseek", "cohere")},
    **{name: (name, f"langchain_{name}") for name in ("together", "fireworks", "perplexity", "openrouter")},
    "azure": ("azure_openai", "langchain_openai"),
    "bedrock": ("bedrock_converse", "langchain_aws"),
    "mistral": ("mistralai", "langchain_mistralai"),
    "x-ai": ("xai", "langchain_xai"),
}
"""LangChain's name for each provider, and its package."""
_OTHER_NAMES = {"google": "google_genai", "gemini": "google_genai", "vertex": "google_vertexai"}


def chat_models_in(runnable: Any) -> Iterator[BaseChatModel]:
    """Yields the model inside a binding or a chain, and then its fallbacks."""
    return (layer for layer in layers_of(runnable) if isinstance(layer, BaseChatModel))


def layers_of(runnable: Any) -> Iterator[Any]:
    """Yields a runnable, and each one that it wraps."""
    yield runnable
    inner: Sequence[Any] = ()
    if isinstance(runnable, RunnableBindingBase):
        inner = [runnable.bound]
    elif isinstance(runnable, RunnableWithFallbacks):
        inner = list(runnable.runnables)
    elif isinstance(runnable, RunnableSequence):
        inner = runnable.steps[:1]
    for each in inner:
        yield from layers_of(each)


def model_name(model: BaseChatModel) -> tuple[str, str]:
    """Returns its provider and its name. On Azure that is the deployment, which decides the model."""
    provider, name = _private.reported_name(model)
    in_url = _deployment_in(getattr(model, "openai_api_base", None))
    return provider, getattr(model, "deployment_name", None) or (in_url[0] if in_url else name)


def _deployment_in(url: object) -> re.Match[str] | None:
    return re.search(r"(?<=/openai/deployments/)[^/?]+", url) if isinstance(url, str) else None


@cache
def missing_providers() -> dict[str, str]:
    """Returns, by provider, why this process can't build its models."""
    return {
        provider: f"{package.replace('_', '-')} is not installed"
        for provider, (_, package) in _PROVIDERS.items()
        if not find_spec(package)
    }


def switched(own: Any, wanted: NamedModel, models: Models | None) -> tuple[Any, dict[str, Any]]:
    """Returns the runnable with the release's model inside it, and the settings that are no field of that model."""
    settings: dict[str, Any] = {}

    def swap(runnable: Any, model_id: str | None) -> Any:
        if isinstance(runnable, BaseChatModel):
            model = _model(runnable, model_id, wanted.sampling, models)
            settings.update({key: value for key, value in wanted.sampling.items() if not _field(type(model), key)})
            return model
        if isinstance(runnable, RunnableBindingBase):
            bound = swap(runnable.bound, model_id)
            return runnable.model_copy(update={"bound": bound, "kwargs": not_overridden(runnable.kwargs, wanted)})
        if isinstance(runnable, RunnableWithFallbacks):
            ids = iter(wanted.fallbacks)
            fallbacks = [swap(each, next(ids, None)) for each in runnable.fallbacks]
            return runnable.model_copy(update={"runnable": swap(runnable.runnable, model_id), "fallbacks": fallbacks})
        if isinstance(runnable, RunnableSequence):
            return RunnableSequence(swap(runnable.first, model_id), *runnable.steps[1:], name=runnable.name)
        raise TypeError(f"a {type(runnable).__name__} is no chat model")

    return swap(own, wanted.id), settings


def not_overridden(options: Mapping[str, Any], wanted: NamedModel) -> dict[str, Any]:
    """Returns those of a call's options that the release doesn't set."""
    return {
        key: value for key, value in options.items() if key not in wanted.sampling and (key != "model" or not wanted.id)
    }


def _model(own: BaseChatModel, model_id: str | None, sampling: dict[str, Any], models: Models | None) -> BaseChatModel:
    provider, name = model_name(own)
    url = getattr(own, "openai_api_base", None) or getattr(getattr(own, "root_client", None), "base_url", None)
    switch = switch_to(model_id, provider, name, bool(url) and "api.openai.com" not in str(url))
    if (
        switch
        and switch.provider
        and provider == "azure"
        and parse_id(switch.name).family == parse_id(_private.reported_name(own)[1]).family
    ):
        switch = None  # The release names the model behind the deployment.
    renamed: dict[str, Any] = {}
    if switch and models:
        own = models(model_id or "")
    elif switch and switch.provider:
        own = _of_another_provider(own, switch.provider, switch.name)
    elif switch:
        renamed = _renamed(own, switch.name)
    fields = {field: value for key, value in sampling.items() if (field := _field(type(own), key))}
    if not renamed and all(getattr(own, field) == value for field, value in fields.items()):
        return own
    try:
        return _construct(type(own), _arguments_of(own) | renamed | fields)
    except TypeError:
        # A class with a constructor of its own can still take other settings.
        if renamed:
            raise
        return own.model_copy(update=fields)


def _of_another_provider(own: BaseChatModel, spelling: str, name: str) -> BaseChatModel:
    provider = parse_id(f"{spelling}/any").provider or spelling
    is_langchains = "_" in spelling and spelling != "together_ai"
    known = spelling if is_langchains else _OTHER_NAMES.get(spelling) or _PROVIDERS.get(provider, (spelling,))[0]
    options = {field: getattr(own, field) for field in _PORTABLE if field in own.model_fields_set}
    if known == "azure_openai":
        options["azure_deployment"] = name
    model: BaseChatModel = init_chat_model(name, model_provider=known, **options)
    return model


def _renamed(own: BaseChatModel, name: str) -> dict[str, Any]:
    """Returns the fields that make a client ask for another model."""
    renamed = {field: name for field in _NAME_FIELDS if field in type(own).model_fields and getattr(own, field)}
    if getattr(own, "deployment_name", None):
        renamed |= {"deployment_name": name, "model_version": ""}
    elif in_url := _deployment_in(getattr(own, "openai_api_base", None)):
        renamed["openai_api_base"] = in_url.string[: in_url.start()] + name + in_url.string[in_url.end() :]
    if not renamed:
        raise ValueError(f"{type(own).__name__} has no field that names its model")
    if _deployment_in(str(getattr(_arguments_of(own).get("root_client"), "base_url", ""))):
        raise ValueError("the agent's model was given a client that is tied to one deployment")
    return renamed


def _arguments_of(own: BaseChatModel) -> dict[str, Any]:
    """Returns the arguments that a model was built with, less what its constructor filled in.

    A field was filled in if the same model, built without it, has the same value.
    """
    given = {field: getattr(own, field) for field in own.model_fields_set & type(own).model_fields.keys()}
    if given.get("openai_proxy"):
        given |= {"http_client": None, "http_async_client": None}
    client = getattr(own, "root_client", None) or getattr(own, "root_async_client", None)
    doubtful = [field for field in (*_DERIVED, *(_CLIENTS if client else ())) if field in given]
    if not doubtful:
        return given
    try:
        plain = _construct(type(own), {field: value for field, value in given.items() if field not in doubtful})
    except Exception:
        return given  # It can't do without them, so they were given.
    made = getattr(plain, "root_async_client", None)
    has_own_client = client and made and (client.base_url, client.api_key) == (made.base_url, made.api_key)
    derived = {
        field for field in doubtful if (has_own_client if field in _CLIENTS else getattr(plain, field) == given[field])
    }
    return {field: value for field, value in given.items() if field not in derived}


def _construct(kind: type[BaseChatModel], fields: dict[str, Any]) -> BaseChatModel:
    by_name = kind.model_config.get("populate_by_name") or kind.model_config.get("validate_by_name")
    arguments: dict[str, Any] = {}
    for field, value in fields.items():
        # A constructor may change a dict that it is given.
        key = field if by_name else kind.model_fields[field].alias or field
        arguments[key] = dict(value) if type(value) is dict else value
    return kind(**arguments)


def _field(kind: type[BaseChatModel], key: str) -> str | None:
    """Returns the field that a setting names, by its name or its alias."""
    aliased = (name for name, field in kind.model_fields.items() if field.alias == key)
    return key if key in kind.model_fields else next(aliased, None)
