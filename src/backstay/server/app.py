"""The web application: the API, the console, and what a load balancer and a monitor ask for."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST

from backstay.client.wire import problem_of
from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.values import encode
from backstay.server import openapi
from backstay.server.access import Access
from backstay.server.api import Api
from backstay.server.console.web import Console
from backstay.server.metrics import Metrics

# FastAPI's own would export URLs and error messages, which can hold secrets and users' data.
_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def create_app(access: Access, metrics: Metrics, rate: float) -> FastAPI:
    api = Api(access, metrics, rate)
    console = Console(access, api.rates)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(console.close)
        api.close()

    app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=lifespan, telemetry=_NO_TELEMETRY)
    app.state.console = console
    app.router.add_route("/v1/agents/{agent}/{operation}", api, ["POST"])  # type: ignore[arg-type]

    @app.exception_handler(BackstayError)
    async def explain(_: Request, error: BackstayError) -> Response:
        status, problem = problem_of(error)
        return _json(problem, status)

    @app.get("/openapi.json")
    def describe() -> Response:
        return _json(openapi.document())

    @app.get("/healthz")
    async def alive() -> Response:
        return _json({"status": "ok"})

    @app.get("/readyz")
    def ready() -> Response:
        try:
            with access.store.read("") as tx:
                tx.value("SELECT 1 FROM store_format")
        except StoreUnavailable:
            return _json({"status": "the store is unavailable"}, 503)
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def scrape(request: Request) -> Response:
        token = await api.authenticate(request.headers.get("authorization", ""))
        api.rates.spend(token.id)
        return Response(await run_in_threadpool(metrics.scrape, access, token), media_type=CONTENT_TYPE_LATEST)

    app.router.routes += console.routes()
    return app


def _json(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")
