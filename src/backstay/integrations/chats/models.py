"""Decides which model to call in place of the agent's own, whose client may point at Azure or at a gateway."""

import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

from backstay.core.errors import Refused
from backstay.core.models import named_provider, parse_id, same_model
from backstay.core.release import Model, Release
from backstay.engine.secrets import Secrets
from backstay.runtime.attesting import ModelBuilder
from backstay.runtime.worker import Worker

_HOSTS = ("azure", "bedrock", "openrouter")
_DEPLOYMENT = re.compile(r"/deployments/([^/]+)")
_ROUTE = re.compile(r"^(?:openai|openrouter|litellm|litellm_proxy)[/:](?=.+/)")


class ModelSwitch(NamedTuple):
    """The model to call in place of the agent's own."""

    name: str
    provider: str | None
    """None if it is the provider of the agent's own model, whose client and keys are then kept."""


@lru_cache(maxsize=256)
def switch_to(wanted: str | None, provider: str, name: str, is_gateway: bool = False) -> ModelSwitch | None:
    """Returns what to call in place of the agent's model, `name` of `provider`, or None if that is the release's.

    An id that names no provider stays with a client that serves many makers' models: a gateway's, or a cloud's.
    """
    if wanted is None:
        return None
    if wanted.startswith((f"{provider}/", f"{provider}:")):
        other = wanted[len(provider) + 1 :]
        return None if other == name else ModelSwitch(other, None)
    parsed, own = parse_id(wanted), parse_id(f"{provider}/any").provider
    # Cut from the id, since parsing it changes the spelling that a provider expects.
    prefix, other = wanted.strip()[: -len(parsed.name)], wanted.strip()[-len(parsed.name) :]
    if name in (wanted, other):
        return None
    if parsed.provider in (None, own) or ((is_gateway or own in _HOSTS) and not named_provider(wanted)):
        return ModelSwitch(other, None)
    # A stand-in, as in a test, is never swapped for a paid model. If it is another model, that is drift.
    if own is None or (parse_id(name).family == parsed.family and same_model(Model(wanted), name)):
        return None
    return ModelSwitch(other, prefix.rstrip("/:") or parsed.provider)


def attest_models(worker: Worker, key: Hashable, builder: Callable[[], ModelBuilder]) -> None:
    """Has the worker try each release's model before it is promoted, so that the `workers` gate can tell.

    Call it for each request. `builder` is called once for each `key`, which tells the agent's own models apart.
    """
    if worker.attester.models.wants(key):
        worker.attester.models.add(key, builder())
        worker.renew_soon()


def cannot_build(release: Release, error: Exception, name: str | None = None) -> Refused:
    """Returns the refusal for a release's model, or its named one, that could not be built."""
    why = Secrets(release.spec).text(str(error))
    return Refused(
        f"this process can't build {release.model_for(name).id}, the model of {release.id}: {why}",
        hint="Install and configure its provider, or pass models=FUNCTION, which builds a model from its id.",
    )


def is_azure(client: Any) -> bool:
    """Whether this is one of the Azure clients, or a plain one with an Azure address."""
    return _has_azure_class(client) or client.base_url.host.endswith(".azure.com")


def _has_azure_class(client: Any) -> bool:
    return any(kind.__name__ == "AsyncAzureOpenAI" for kind in type(client).__mro__)


def deployment_in(client: Any) -> str | None:
    """Returns the deployment that gets all of this client's chat completions, whichever model they name."""
    found = _DEPLOYMENT.search(client.base_url.path)
    return found[1] if found else None


def for_deployment(client: Any, name: str) -> Any:
    """Returns a client that reaches this deployment, with the same keys and connections."""
    if deployment_in(client) in (None, name):
        return client
    # An Azure client with no deployment routes by the model's name. Only it knows which paths take a deployment.
    path = "" if _has_azure_class(client) else f"/deployments/{name}"
    return client.with_options(base_url=_DEPLOYMENT.sub(lambda _: path, str(client.base_url)))


def switch_on(client: Any, wanted: str | None, provider: str, name: str, deployment: str | None) -> ModelSwitch | None:
    """Like `switch_to`, for a model on an `openai` client. `deployment` is given if the client is fixed to one."""
    if wanted is None or client is None:
        return switch_to(wanted, provider, name)
    if is_azure(client) and parse_id(wanted).provider == "azure":
        return switch_to(wanted, "azure", deployment or name)
    is_gateway = provider == "openai" and client.base_url.host != "api.openai.com"
    switch = switch_to(wanted, provider, name, is_gateway)
    if switch is None or switch == ModelSwitch(deployment or name, None):
        return None
    if not is_gateway or is_azure(client):
        return switch
    maker = parse_id(name).provider
    if maker and "/" in name and "/" in wanted:
        # This gateway takes MAKER/MODEL, so it serves other makers' models too.
        return ModelSwitch(_ROUTE.sub("", wanted), None)
    return ModelSwitch(switch.name, None) if maker == parse_id(wanted).provider else switch
