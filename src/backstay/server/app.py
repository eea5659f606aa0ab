"""The web application: the API, the console, and what a load balancer and a monitor ask for."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from backstay.client.wire import PATH, NoSuchOperation, problem_of
from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.values import encode
from backstay.server import openapi
from backstay.server.access import Access
from backstay.server.api import Api
from backstay.server.console.web import Console
from backstay.server.faults import explained
from backstay.server.limits import Rates
from backstay.server.metrics import Metrics


def create_app(access: Access, metrics: Metrics, rates: Rates, console: Console) -> Router:
    """A bare router: instrumentation for a framework's application would export URLs, which can hold secrets."""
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
