"""The server: its routes, its socket and its background tasks, and how `serve` prepares its process."""

import asyncio
import gc
import os
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from backstay.client.wire import PATH, NoSuchOperation, problem_of
from backstay.core.errors import BackstayError, InvalidInput, StoreUnavailable
from backstay.core.values import encode
from backstay.server import openapi
from backstay.server.access import Access
from backstay.server.api import Api
from backstay.server.background import Background, BackgroundTask
from backstay.server.console.web import Console
from backstay.server.limits import REQUESTS_PER_SECOND, RateLimiter
from backstay.server.monitoring import Metrics, explained
from backstay.store import Store

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 15
_LAST_ANSWERS_SECONDS = 1.0


class Server:
    """The HTTP server. It listens as soon as it is made, so `url` works at once. Port 0 takes any free port."""

    def __init__(
        self,
        store: Store,
        for_other_roles: Store,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        tls: tuple[Path, Path] | None = None,
        rate: float = REQUESTS_PER_SECOND,
        tasks: Sequence[BackgroundTask] = (),
        runs_code: bool = True,
    ) -> None:
        self.access = Access(store, for_other_roles)
        metrics, rates = Metrics(), RateLimiter(rate)
        self.console = Console(self.access, rates, runs_code=runs_code)
        self._background = Background(self.access, metrics, tasks)
        self._app = _create_app(self.access, metrics, rates, self.console)
        self._most_kept_alive = _most_open_files() // 2
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            ssl_certfile=tls and tls[0],
            ssl_keyfile=tls and tls[1],
        )
        try:
            config.load()
        except OSError as error:
            raise InvalidInput(
                f"the certificate and its key can't be used: {error}",
                hint="Give two PEM files: the certificate, then its key.",
            ) from None
        self._uvicorn = (_TlsServer if tls else uvicorn.Server)(config)
        self._socket = _listen(host, port)
        shown = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if tls else 'http'}://{shown}:{self._socket.getsockname()[1]}"

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers a request, and closes its connection if few are left, so that idle workers can't keep a halt out."""

        async def send_and_hang_up(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)

        is_crowded = len(self._uvicorn.server_state.connections) > self._most_kept_alive
        await self._app(scope, receive, send_and_hang_up if is_crowded else send)

    def run(self) -> None:
        """Serves until `stop` or, in the main thread, SIGINT or SIGTERM. Requests in progress are finished."""
        with self._socket, self._background:
            self._uvicorn.run([self._socket])

    def stop(self) -> None:
        """Asks `run` to return. Any thread may call it."""
        self._uvicorn.should_exit = True


class _TlsServer(uvicorn.Server):
    """Aborts its connections at shutdown, since closing TLS waits for a reply that idle clients never send."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Shuts down, and aborts the connections once every request is answered."""
        hanging_up = asyncio.create_task(self._hang_up_once_answered())
        await super().shutdown(sockets)
        hanging_up.cancel()

    async def _hang_up_once_answered(self) -> None:
        while self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks)
        await asyncio.sleep(_LAST_ANSWERS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _create_app(access: Access, metrics: Metrics, rates: RateLimiter, console: Console) -> Router:
    """Returns a bare router, since instrumenting a Starlette app would export URLs, which can hold secrets."""
    api = Api(access, metrics, rates)

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(console.close)
        api.close()

    async def alive(_: Request) -> Response:
        return _json({"status": "ok"})

    def ready(_: Request) -> Response:
        try:
            with access.store.read("") as tx:
                tx.value("SELECT 1 FROM store_format")
        except StoreUnavailable:
            return _json({"status": "the store is unavailable"}, 503)
        return _json({"status": "ok"})

    async def scrape(request: Request) -> Response:
        try:
            token = await api.authenticate(request.headers)
            rates.spend(token.id)
            return Response(await run_in_threadpool(metrics.scrape, access, token), media_type=CONTENT_TYPE_LATEST)
        except Exception as error:
            return _refusal(explained(error))

    routes = [
        Route(PATH, api, methods=["POST"]),
        Route("/v1/{rest:path}", _no_such_route, methods=["GET", "POST", "PUT", "PATCH", "DELETE"]),
        Route("/openapi.json", lambda _: _json(openapi.document())),
        Route("/healthz", alive),
        Route("/readyz", ready),
        Route("/metrics", scrape),
        *console.routes(),
    ]
    return Router(routes, redirect_slashes=False, lifespan=lifespan)


async def _no_such_route(_: Request) -> Response:
    hint = "Each is `POST /v1/agents/AGENT/OPERATION`, and `GET /openapi.json` lists them."
    return _refusal(NoSuchOperation("no operation has that method and path", hint=hint))


def _refusal(error: BackstayError) -> Response:
    status, problem = problem_of(error)
    return _json(problem, status)


def _json(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def _most_open_files() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while attempting")[0]
        raise InvalidInput(f"can't listen on {host}:{port}: {cause}", hint="Choose another --port or --host.") from None
    # Connections inherit it. Without it, each answer's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def take_out_of_the_environment(url: str) -> str:
    """Removes the store's address and password from the environment, so that a release's code can't inherit them.

    Returns a URL that holds all that is needed to connect.
    """
    password = os.environ.get("PGPASSWORD") if url.startswith("postgres") else None
    for name, value in list(os.environ.items()):
        if name.startswith("BACKSTAY_") or value == url or (password and name == "PGPASSWORD"):
            del os.environ[name]
    if password and "password=" not in url and not urlsplit(url).password:
        return f"{url}{'&' if '?' in url else '?'}password={quote(password, safe='')}"
    return url


def collect_garbage_less_often() -> None:
    """Raises the collector's threshold, since parsing large arguments would start dozens of collections."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
