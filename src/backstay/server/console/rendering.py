"""Templates and static files, and the headers that every answer carries."""

from functools import cache
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from backstay.client.wire import problem_of
from backstay.core.errors import BackstayError
from backstay.core.wording import duration, plural
from backstay.server.console import browser, text
from backstay.server.console.advice import advice, command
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


def render(request: Request, template: str, values: dict[str, Any], problem: BackstayError | None = None) -> Response:
    session = getattr(request.state, "session", None)
    theme = request.cookies.get(browser.THEME)
    common: dict[str, Any] = {
        "session": session,
        "visit": getattr(request.state, "visit", None),
        "status": None,
        "source": None,
        "live": False,
        "here": browser.page_url(request),
        "query": request.query_params,
        "theme": theme if theme in ("light", "dark") else "auto",
        "notice": None,
        "state": "",
        "about": None,
        "halt": None,
        "undoing": [],
        "problem": problem,
    }
    html = _templates().get_template(template).render(common | values)
    return HTMLResponse(html, problem_of(problem)[0] if problem else 200)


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
    environment.filters |= text.FILTERS | {"advice": advice, "command": command}
    environment.filters |= {"plural": plural, "duration": duration, "number": "{:,}".format}
    environment.globals |= {"root": ROOT, "static": _static_url, "agent_url": agent_url, "nonce": lambda: token_hex(8)}
    return environment
