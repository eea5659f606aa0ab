"""Switching the model of an `openai` client, which may point at Azure or at a gateway."""

import re
from typing import Any

from backstay.core.models import parse_id
from backstay.integrations.chats.serving import Switch, switch_to

_DEPLOYMENT = re.compile(r"/deployments/([^/]+)")
_ROUTE = re.compile(r"^(?:openai|openrouter|litellm|litellm_proxy)[/:](?=.+/)")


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


def switch_on(client: Any, wanted: str | None, provider: str, name: str, deployment: str | None) -> Switch | None:
    """`switch_to`, for a model on this client. `deployment` is the one that its requests go to, if that is fixed."""
    if wanted is None or client is None:
        return switch_to(wanted, provider, name)
    if is_azure(client) and parse_id(wanted).provider == "azure":
        return switch_to(wanted, "azure", deployment or name)
    is_gateway = provider == "openai" and client.base_url.host != "api.openai.com"
    switch = switch_to(wanted, provider, name, is_gateway)
    if switch is None or switch == Switch(deployment or name, None):
        return None
    if not is_gateway or is_azure(client):
        return switch
    maker = parse_id(name).provider
    if maker and "/" in name and "/" in wanted:
        # This gateway takes MAKER/MODEL, so it serves other makers' models too.
        return Switch(_ROUTE.sub("", wanted), None)
    return Switch(switch.name, None) if maker == parse_id(wanted).provider else switch
