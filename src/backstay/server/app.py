"""The web application: the API, and what a load balancer and a monitor ask for."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from backstay.server.access import Access
from backstay.server.api import Api
from backstay.server.limits import REQUESTS_PER_SECOND


def create_app(access: Access, rate: float = REQUESTS_PER_SECOND) -> FastAPI:
    api = Api(access, rate)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        api.close()

    app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=lifespan)
    app.router.add_route("/v1/agents/{agent}/{operation}", api, ["POST"])  # type: ignore[arg-type]

    @app.get("/healthz")
    async def alive() -> dict[str, str]:
        return {"status": "ok"}

    return app
