"""httpx clients for tools, reconcilers and compensators, whose errors say truly how an effect ended."""

from backstay.integrations.http.attempts import ProviderError, Rejected, Uncertain, Unsent, key_is_live
from backstay.integrations.http.clients import AsyncClient, Client
from backstay.integrations.http.exchanges import READ, WRITE

__all__ = ["READ", "WRITE", "AsyncClient", "Client", "ProviderError", "Rejected", "Uncertain", "Unsent", "key_is_live"]
