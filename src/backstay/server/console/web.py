"""The console's routes, and what every request goes through: its session, its rate, and an answer for any error."""

import hmac
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlencode

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from backstay.client.wire import Forbidden, NoSuchOperation, TokenRejected, problem_of
from backstay.core.errors import BackstayError
from backstay.engine.operations import Role
from backstay.server.access import Access
from backstay.server.console import browser
from backstay.server.console.jobs import Jobs
from backstay.server.console.pages import compensation, effects, overview, releases, rollback
from backstay.server.console.rendering import HEADERS, render, static_file
from backstay.server.console.sessions import ROOT, SESSION_SECONDS, Session, Sessions
from backstay.server.console.visit import Done, Page, Visit, agent_url
from backstay.server.faults import explained
from backstay.server.lanes import Lanes
from backstay.server.limits import Rates

View = Callable[[Visit], Page | Response]
Action = Callable[[Visit], Done]
Handler = Callable[[Request, QueryParams], Awaitable[Response]]
SignedInHandler = Callable[[Request, QueryParams, Session], Response]

PAGES: dict[str, tuple[View, dict[str, Action]]] = {
    "": (overview.show, {"halt": overview.halt_writes, "resume": overview.resume_writes}),
    "/pulse": (overview.pulse, {}),
    "/releases": (releases.index, {}),
    "/releases/{release}": (releases.show, {"promote": releases.promote_release}),
    "/releases/{release}/report": (releases.report, {}),
    "/compare": (releases.compare, {}),
    "/effects": (effects.index, {}),
    "/effects/{effect}": (
        effects.show,
        {"decide": effects.decide, "reconcile": effects.reconcile, "resolve": effects.settle, "close": effects.close},
    ),
    "/items": (effects.items, {}),
    "/rollback": (rollback.show, {"rehearse": rollback.rehearse, "apply": rollback.apply}),
    "/compensation": (compensation.show, {"start": compensation.start, "stop": compensation.stop}),
}
"""Under an agent: each page, and the forms that post to paths below it. A refused form shows its page again."""
_OWN = "/s/{key}"
_POLL = "backstay-poll"
_YEAR = 365 * 86400


class Console:
    def __init__(self, access: Access, rates: Rates, *, runs_code: bool) -> None:
        self._access = access
        self._rates = rates
        self._sessions = Sessions(access)
        self._jobs = Jobs(access)
        # An operator's halt waits behind no slow page, a page behind no rehearsal, and neither behind another role.
        self._lanes = Lanes("sessions", "halt", "forms", "pages", *Role)
        self.runs_code = runs_code
        """Whether promoted releases' reconcilers, compensators and readers may run here."""

    def sign_in_path(self, actor: str) -> str:
        return f"{ROOT}/link/{self._sessions.new_link(actor)}"

    def close(self) -> None:
        self._jobs.close()
        self._lanes.close()

    def routes(self) -> list[Route]:
        found = [
            Route("/", lambda _: browser.redirect(None)),
            Route(f"{ROOT}/", lambda _: browser.redirect(None)),
            Route(f"{ROOT}/static/{{name}}", lambda request: static_file(request.path_params["name"])),
            self._route("GET", "/link/{link}", self._use_link),
            self._route("GET", "/sign-in", self._sign_in),
            self._route("POST", "/sign-in", self._sign_in),
            self._route("GET", _OWN, self._signed_in("pages", self._choose_agent)),
            self._route("POST", f"{_OWN}/sign-out", self._signed_in("forms", self._sign_out)),
            self._route("POST", f"{_OWN}/theme", self._signed_in("pages", _set_theme)),
        ]
        for path, (view, actions) in PAGES.items():
            path = _OWN + "/agents/{agent}" + path
            found.append(self._route("GET", path, self._signed_in("pages", partial(self._visit, view, None))))
            for name, action in actions.items():
                handler = self._signed_in("halt" if name == "halt" else "forms", partial(self._visit, view, action))
                found.append(self._route("POST", f"{path}/{name}", handler))
        others = (_OWN + "/{rest:path}", "", "/{rest:path}")
        return found + [self._route("GET", path, self._signed_in("pages", _not_found)) for path in others]

    def _route(self, method: str, path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                response = await handler(request, await browser.read_form(request))
            except Exception as error:
                response = _render(request, "problem.html", {}, explained(error))
            response.headers.update(HEADERS)
            return response

        return Route(ROOT + path, endpoint, methods=[method])

    def _signed_in(self, lane: str, handler: SignedInHandler) -> Handler:
        async def guarded(request: Request, form: QueryParams) -> Response:
            secret = browser.session_cookie(request, browser.SESSION)
            session = await self._lanes["sessions"].blocking(self._sessions.find, secret) if secret else None
            if session is None:
                return _ask_to_sign_in(request)
            request.state.session = session
            if request.method == "POST" and not hmac.compare_digest(
                form.get("csrf", "").encode(), session.csrf.encode()
            ):
                raise Forbidden("that form is from another session, so nothing was done", hint="Reload the page.")
            own = lane if session.token.role == Role.OPERATOR else session.token.role
            if own != "halt":
                self._rates.spend(session.token.id)
            return await self._lanes[own].blocking(handler, request, form, session)

        return guarded

    async def _use_link(self, request: Request, _: QueryParams) -> Response:
        """It always redirects, so the link is never the address of a page, nor the Referer of anything."""
        if request.method == "HEAD":
            return browser.redirect(None)
        try:
            link = request.path_params["link"]
            session = await self._lanes["sessions"].blocking(self._sessions.begin_with_link, link)
        except TokenRejected:
            return browser.redirect(f"{ROOT}/sign-in?link=spent")
        return _with_session(request, session)

    async def _sign_in(self, request: Request, form: QueryParams) -> Response:
        if request.method != "POST":
            return _render(request, "sign_in.html", {"wanted": _wanted(request)})
        try:
            if browser.is_plain_http(request) and not browser.is_local(request):
                hint = "That token has crossed the network unencrypted: revoke it, and put TLS in front of the server."
                raise Forbidden("the console takes plain HTTP only on loopback", hint=hint)
            token = await self._lanes["sessions"].blocking(self._access.authenticate, form.get("token", "").strip())
        except (TokenRejected, Forbidden) as error:
            error.hint = error.hint if isinstance(error, Forbidden) else None
            return _render(request, "sign_in.html", {"wanted": _wanted(request)}, error)
        self._rates.spend(token.id)
        return _with_session(request, await self._lanes[token.role].blocking(self._sessions.begin, token))

    def _sign_out(self, request: Request, _: QueryParams, session: Session) -> Response:
        self._sessions.end(session)
        response = browser.redirect(f"{ROOT}/sign-in")
        browser.set_session_cookie(request, response, session, browser.SESSION, "", 0)
        return response

    def _choose_agent(self, request: Request, _: QueryParams, session: Session) -> Response:
        agents = self._access.agents(session.token)
        if len(agents) == 1:
            return browser.redirect(agent_url(session, agents[0]))
        return _render(request, "agents.html", {"agents": agents})

    def _visit(
        self, view: View, action: Action | None, request: Request, form: QueryParams, session: Session
    ) -> Response:
        backend = self._access.backend(session.token, request.path_params["agent"])
        if backend.agent not in self._access.agents(session.token):
            raise NoSuchOperation(f"this store has no agent {backend.agent}")
        visit = Visit(session, backend, request.path_params, request.query_params, form, self._jobs, self.runs_code)
        # The page of an error keeps its halt button.
        request.state.visit, refusal = visit, None
        if action:
            try:
                return _after(request, session, action(visit))
            except BackstayError as error:
                refusal = error
                vars(visit).pop("status", None)
        try:
            page = view(visit)
        except BackstayError as error:
            page, refusal = Page("problem.html", {}), refusal or error
        if isinstance(page, Response):
            return page
        values = page.values | {"source": _page_url(request) if page.live else visit.url("pulse"), "live": page.live}
        with suppress(BackstayError):
            values["status"] = visit.status
        return _render(request, page.template, values, refusal)


def _render(request: Request, template: str, values: dict[str, Any], problem: BackstayError | None = None) -> Response:
    session = getattr(request.state, "session", None)
    notice = "" if _POLL in request.headers else unquote(browser.session_cookie(request, browser.NOTICE))
    theme = request.cookies.get(browser.THEME)
    common = {
        "session": session,
        "visit": getattr(request.state, "visit", None),
        "status": None,
        "source": None,
        "live": False,
        "here": _page_url(request),
        "query": request.query_params,
        "theme": theme if theme in ("light", "dark") else "auto",
        "notice": notice,
        "problem": problem,
    }
    response = render(template, common | values, problem_of(problem)[0] if problem else 200)
    if notice and session:
        browser.set_session_cookie(request, response, session, browser.NOTICE, "", 0)
    return response


def _page_url(request: Request) -> str:
    """For a form, that of the page which it is on."""
    path = request.scope["path"].rpartition("/")[0] if request.method == "POST" else request.scope["path"]
    return quote(path) + (f"?{request.query_params}" if request.query_params else "")


def _after(request: Request, session: Session, done: Done) -> Response:
    response = browser.redirect(done.url)
    if done.message:
        browser.set_session_cookie(request, response, session, browser.NOTICE, quote(done.message[:300]), 60)
    return response


def _with_session(request: Request, session: Session) -> Response:
    response = browser.redirect(session.root + _wanted(request))
    browser.set_session_cookie(request, response, session, browser.SESSION, session.secret, SESSION_SECONDS)
    return response


def _wanted(request: Request) -> str:
    """The page to open after signing in, below the session's root."""
    path = request.query_params.get("next", "")
    return path if path.startswith("/agents/") else ""


def _ask_to_sign_in(request: Request) -> Response:
    if _POLL in request.headers:
        return Response(status_code=401)
    undone = {"form": "lost"} if request.method == "POST" else {}
    page = _page_url(request).removeprefix(ROOT).removeprefix(_OWN.format(key=request.path_params.get("key")))
    return browser.redirect(f"{ROOT}/sign-in?{urlencode({'next': page} | undone)}")


def _set_theme(request: Request, form: QueryParams, _: Session) -> Response:
    response = browser.redirect(form.get("next"))
    browser.set_cookie(request, response, browser.THEME, quote(form.get("theme", "")[:8]), _YEAR)
    return response


def _not_found(*_: object) -> Response:
    raise NoSuchOperation("there is no such page")
