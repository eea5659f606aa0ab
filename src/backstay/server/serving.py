"""A listening server, with the loops that run beside it."""

import asyncio
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

import uvicorn
from starlette.types import Message, Receive, Scope, Send

from backstay.core.errors import InvalidInput
from backstay.server.access import Access
from backstay.server.app import create_app
from backstay.server.background import Background, Task
from backstay.server.console.web import Console
from backstay.server.limits import REQUESTS_PER_SECOND, Rates
from backstay.server.metrics import Metrics
from backstay.store import Store

_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 15
_LAST_ANSWERS_SECONDS = 1.0


class Server:
    """It listens from the moment that it is made, so `url` works at once. Port 0 takes any free one."""

    def __init__(
        self,
        store: Store,
        for_other_roles: Store,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        tls: tuple[Path, Path] | None = None,
        rate: float = REQUESTS_PER_SECOND,
        tasks: Sequence[Task] = (),
        runs_code: bool = True,
    ) -> None:
        self.access = Access(store, for_other_roles)
        metrics, rates = Metrics(), Rates(rate)
        self.console = Console(self.access, rates, runs_code=runs_code)
        self._background = Background(self.access, metrics, tasks)
        self._app = create_app(self.access, metrics, rates, self.console)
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
        """Hang up after the answer if connections are scarce, so that idle workers can't keep a halt out."""

        async def send_and_hang_up(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)

        is_crowded = len(self._uvicorn.server_state.connections) > self._most_kept_alive
        await self._app(scope, receive, send_and_hang_up if is_crowded else send)

    def run(self) -> None:
        """Until `stop`, or in the main thread until SIGINT or SIGTERM. Requests in progress are finished."""
        with self._socket, self._background:
            self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


class _TlsServer(uvicorn.Server):
    """Closing a TLS connection waits for the other side to agree, which an idle client never does."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        hanging_up = asyncio.create_task(self._hang_up_once_answered())
        await super().shutdown(sockets)
        hanging_up.cancel()

    async def _hang_up_once_answered(self) -> None:
        while self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks)
        await asyncio.sleep(_LAST_ANSWERS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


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
