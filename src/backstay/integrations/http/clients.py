"""The two clients, which pass each hop of a request to its `Exchange`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import httpx

from backstay.core.errors import InvalidInput
from backstay.engine.outgoing import WATCH
from backstay.integrations.http.exchanges import Exchange

_EXCHANGE: ContextVar[Exchange] = ContextVar("backstay_exchange")


@contextmanager
def _exchange(request: httpx.Request, key_header: str | None) -> Iterator[Exchange]:
    exchange = Exchange(request, key_header)
    token, watch_token = _EXCHANGE.set(exchange), WATCH.set(exchange.watch)
    try:
        yield exchange
    except httpx.RequestError as error:
        raise exchange.broke(error) from error
    finally:
        WATCH.reset(watch_token)
        _EXCHANGE.reset(token)


def _leaving(request: httpx.Request) -> None:
    _EXCHANGE.get().leaving(request)


def _arrived(response: httpx.Response) -> None:
    _EXCHANGE.get().arrived(response)


async def _aleaving(request: httpx.Request) -> None:
    _leaving(request)


async def _aarrived(response: httpx.Response) -> None:
    _arrived(response)


def _options(given: dict[str, Any]) -> dict[str, Any]:
    for transport in (given.get("transport"), *(given.get("mounts") or {}).values()):
        if transport is not None and type(transport).__module__.partition(".")[0] != "httpx":
            raise InvalidInput(
                f"{type(transport).__name__} is not one of httpx's transports, so it could send a request twice unseen",
                hint="Leave it out. `limits.retries` retries what is safe to retry, through the fence.",
            )
    return {"follow_redirects": True, "timeout": None} | given


def _watch(hooks: dict[str, list[Any]], leaving: Any, arrived: Any) -> None:
    """Ours are nearest the wire, whatever hooks have been set since."""
    if hooks["request"][-1:] != [leaving] or hooks["response"][:1] != [arrived]:
        hooks["request"] = [*(hook for hook in hooks["request"] if hook is not leaving), leaving]
        hooks["response"] = [arrived, *(hook for hook in hooks["response"] if hook is not arrived)]


class Client(httpx.Client):
    """Takes httpx's options. It may be shared: each request belongs to the effect that is being carried out."""

    def __init__(self, *, key_header: str | None = "Idempotency-Key", **options: Any) -> None:
        super().__init__(**_options(options))
        self._key_header = key_header

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        _watch(self.event_hooks, _leaving, _arrived)
        with _exchange(request, self._key_header) as exchange:
            response = super().send(request, **options)
        if error := exchange.judge(response):
            response.close()
            raise error
        return response


class AsyncClient(httpx.AsyncClient):
    """`Client`, for an `async def` tool."""

    def __init__(self, *, key_header: str | None = "Idempotency-Key", **options: Any) -> None:
        super().__init__(**_options(options))
        self._key_header = key_header

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        _watch(self.event_hooks, _aleaving, _aarrived)
        with _exchange(request, self._key_header) as exchange:
            response = await super().send(request, **options)
        if error := exchange.judge(response):
            await response.aclose()
            raise error
        return response
