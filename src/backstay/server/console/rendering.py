"""Templates and static files, and the headers that every answer carries."""

from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.responses import HTMLResponse, Response

from backstay.core.wording import plural
from backstay.server.console import text
from backstay.server.console.sessions import ROOT
from backstay.server.console.visit import agent_url

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}
_HERE = Path(__file__).parent
_STATIC = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}


def render(template: str, values: dict[str, Any], status: int = 200) -> Response:
    return HTMLResponse(_templates().get_template(template).render(values), status)


def static_file(name: str) -> Response:
    if name not in _STATIC:
        return Response(status_code=404)
    headers = HEADERS | {"cache-control": "max-age=86400"}
    return Response(_content(name), media_type=_STATIC[name], headers=headers)


@cache
def _content(name: str) -> bytes:
    return (_HERE / "static" / name).read_bytes()


@cache
def _static_url(name: str) -> str:
    return f"{ROOT}/static/{name}?v={sha256(_content(name)).hexdigest()[:12]}"


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        finalize=text.visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters: tuple[Callable[..., Any], ...] = (
        text.marked,
        text.exact,
        text.oddities,
        text.brief,
        text.summary,
        text.advice,
        text.sentence,
    )
    filters += (text.clock, text.ago)
    environment.filters |= {each.__name__: each for each in filters} | {"plural": plural, "number": "{:,}".format}
    environment.globals |= {"root": ROOT, "static": _static_url, "agent_url": agent_url}
    return environment
