"""The ways into and out of a session: a link, a token, and signing out."""

import secrets
from urllib.parse import urlencode

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response

from backstay.client.wire import Forbidden, TokenRejected
from backstay.server.access import Access
from backstay.server.console import browser
from backstay.server.console.rendering import render
from backstay.server.console.sessions import ROOT, SESSION_SECONDS, Session, Sessions
from backstay.server.lanes import Lanes
from backstay.server.limits import Rates


class SigningIn:
    def __init__(self, access: Access, sessions: Sessions, rates: Rates, lanes: Lanes) -> None:
        self._access = access
        self._sessions = sessions
        self._rates = rates
        self._lanes = lanes

    async def with_link(self, request: Request, _: QueryParams) -> Response:
        """It always redirects, so the link is never the address of a page, nor the Referer of anything."""
        if request.method == "HEAD":
            return browser.redirect(None)
        link, name = request.path_params["link"], _name_of_browser(request)
        try:
            session = await self._lanes["sessions"].blocking(self._sessions.begin_with_link, link, name)
        except TokenRejected:
            return browser.redirect(f"{ROOT}/sign-in?link=spent")
        return _enter(request, session, name)

    async def show_form(self, request: Request, _: QueryParams) -> Response:
        return _form(request)

    async def with_token(self, request: Request, form: QueryParams) -> Response:
        if browser.is_plain_http(request) and not browser.is_local(request):
            hint = "That token has crossed the network unencrypted: revoke it, and put TLS in front of the server."
            return _form(request, Forbidden("the console takes plain HTTP only on loopback", hint=hint))
        try:
            token = await self._lanes["sessions"].blocking(self._access.authenticate, form.get("token", "").strip())
        except TokenRejected as error:
            # Without its hint, which is for a program's environment.
            return _form(request, TokenRejected(error.message))
        self._rates.spend(token.id)
        name = _name_of_browser(request)
        return _enter(request, await self._lanes[token.role].blocking(self._sessions.begin, token, name), name)

    def sign_out(self, request: Request, _: QueryParams, session: Session) -> Response:
        self._sessions.end(session)
        response = browser.redirect(f"{ROOT}/sign-in")
        browser.set_session_cookie(request, response, session, browser.SESSION, "", 0)
        return response


def ask_to_sign_in(request: Request) -> Response:
    if browser.is_poll(request):
        return Response(status_code=401)
    page = browser.page_url(request).removeprefix(ROOT).removeprefix(f"/s/{request.path_params.get('key')}")
    query = {"next": page, "form": "lost"} if request.method == "POST" else {"next": page}
    return browser.redirect(f"{ROOT}/sign-in?{urlencode(query)}")


def _form(request: Request, problem: Forbidden | TokenRejected | None = None) -> Response:
    return render(request, "sign_in.html", {"wanted": _wanted(request)}, problem)


def _name_of_browser(request: Request) -> str:
    """Returns the random name by which a browser's sessions are ended together. It lets nobody in."""
    name = request.cookies.get(browser.NAME, "")
    return name if name.isascii() and name.isalnum() else secrets.token_hex(16)


def _enter(request: Request, session: Session, name: str) -> Response:
    response = browser.redirect(session.root + _wanted(request))
    browser.set_cookie(request, response, browser.NAME, name, SESSION_SECONDS)
    browser.set_session_cookie(request, response, session, browser.SESSION, session.secret, SESSION_SECONDS)
    return response


def _wanted(request: Request) -> str:
    """The page to open after signing in, below the session's root."""
    path = request.query_params.get("next", "")
    return path if path.startswith("/agents/") else ""
