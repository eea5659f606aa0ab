"""httpx clients for tools, reconcilers and compensators, whose errors say truly how an effect ended."""

from backstay.integrations.http.clients import (
    READ,
    WRITE,
    AsyncClient,
    Client,
    ProviderError,
    Rejected,
    Uncertain,
    Unsent,
    key_is_live,
)

__all__ = ["READ", "WRITE", "AsyncClient", "Client", "ProviderError", "Rejected", "Uncertain", "Unsent", "key_is_live"]
