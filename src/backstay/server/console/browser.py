"""What a browser sends and keeps: forms, where they came from, and cookies."""

import asyncio
from urllib.parse import quote, urlsplit

from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response

from backstay.client.wire import Forbidden, TooLarge, is_loopback
from backstay.core.errors import InvalidInput
from backstay.server.console.sessions import ROOT, Session

SESSION, NOTICE, THEME, NAME = "backstay_session", "backstay_notice", "backstay_theme", "backstay_browser"
"""The names of the cookies."""
MAX_FORM_BYTES = 256 * 1024
_MOST_FIELDS = 1000
_STALLED_SECONDS = 30


async def read_form(request: Request) -> QueryParams:
    """Returns a POST's fields, after checking its origin and size. Any other request has none."""
    if request.method != "POST":
        return QueryParams()
    _check_origin(request)
    body = bytearray()
    try:
        async with asyncio.timeout(_STALLED_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_FORM_BYTES or body.count(b"&") > _MOST_FIELDS:
                    raise TooLarge(f"a form can be at most {MAX_FORM_BYTES // 1024} KiB, in {_MOST_FIELDS} fields")
    except (TimeoutError, ClientDisconnect):
        raise InvalidInput("the form did not arrive whole, and nothing was done") from None
    return QueryParams(bytes(body))


def _check_origin(request: Request) -> None:
    """Refuses a form from another site. This also covers the sign-in form, which has no CSRF token."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site:
        is_ours = site in ("same-origin", "none")
    else:
        is_ours = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not is_ours:
        raise Forbidden("that form came from another site, so nothing was done")


def is_poll(request: Request) -> bool:
    """Returns whether this is a live update that the page's script asked for."""
    return "backstay-poll" in request.headers


def page_url(request: Request, *, is_form: bool = False) -> str:
    """Returns the address of the page. For a form, it is that of the page which the form is on."""
    is_form = is_form or request.method == "POST"
    path = request.scope["path"].rpartition("/")[0] if is_form else request.scope["path"]
    return quote(path) + (f"?{request.query_params}" if request.query_params else "")


def is_plain_http(request: Request) -> bool:
    """Returns whether the browser used plain HTTP. It reads the form's origin, since a proxy may not say."""
    return request.headers.get("origin", "").startswith("http://")


def is_local(request: Request) -> bool:
    """Returns whether the browser reached the server at a loopback address."""
    try:
        return is_loopback(urlsplit(request.headers.get("origin") or str(request.url)).hostname or "")
    except ValueError:
        return False


def session_cookie(request: Request, name: str) -> str:
    """Returns one of the session's cookies. Its name holds the session's key, so that another port can't replace it."""
    key = request.path_params.get("key")
    return request.cookies.get(f"{name}_{key}", "") if key else ""


def set_session_cookie(
    request: Request, response: Response, session: Session, name: str, value: str, seconds: int
) -> None:
    """Sets a cookie that is sent only to the session's own pages."""
    set_cookie(request, response, f"{name}_{session.key}", value, seconds, session.root)


def set_cookie(request: Request, response: Response, name: str, value: str, seconds: int, path: str = ROOT) -> None:
    """Sets a cookie. It is `SameSite=Lax`, so that a link in an alert opens signed in."""
    scheme = request.headers.get("origin", request.scope["scheme"])
    secure = scheme.startswith("https") or not is_local(request)
    response.set_cookie(name, value, seconds, path=path, secure=secure, httponly=True, samesite="lax")


def redirect(url: str | None) -> Response:
    """Redirects to an address in the console, or to the console's root if given any other."""
    return RedirectResponse(url if url and url.startswith(f"{ROOT}/") else ROOT, 303)
