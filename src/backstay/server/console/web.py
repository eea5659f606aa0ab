"""The console's routes, signing in, and what every request goes through: its session, its rate and its errors."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from urllib.parse import quote, urlencode

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from backstay.client.wire import Forbidden, NoSuchOperation, TokenRejected
from backstay.control.status import Status, status
from backstay.core.errors import BackstayError
from backstay.engine.operations import Role
from backstay.server.access import Access
from backstay.server.console import browser, forms
from backstay.server.console.forms import once
from backstay.server.console.pages import effects, inboxes, overview, releases, rollback, runs
from backstay.server.console.release_code import CompensationJobs
from backstay.server.console.rendering import HEADERS, render, static_file
from backstay.server.console.sessions import ROOT, SESSION_SECONDS, Session, Sessions
from backstay.server.console.visit import FormResult, Page, Visit, agent_url, is_search
from backstay.server.limits import RateLimiter, ThreadPools
from backstay.server.monitoring import explained

View = Callable[[Visit], Page | Response]
Action = Callable[[Visit], FormResult]
Handler = Callable[[Request, QueryParams], Awaitable[Response]]
SignedInHandler = Callable[[Request, QueryParams, Session], Response]
PAGES: dict[str, tuple[View, dict[str, Action]]] = {
    "": (overview.show, {"halt": overview.halt_writes, "resume": overview.resume_writes, "accept": overview.accept}),
    "/pulse": (overview.pulse, {}),
    "/approvals": (partial(inboxes.show, "approvals"), {"decide": inboxes.decide}),
    "/unknown": (partial(inboxes.show, "unknown"), {"reconcile": inboxes.reconcile, "resolve": inboxes.settle}),
    "/items": (partial(inboxes.show, "items"), {"close": inboxes.close}),
    "/runs": (runs.index, {}),
    "/run": (runs.show, {"cancel": runs.cancel, "unblock": runs.unblock, "unpark": runs.unpark}),
    "/effects": (effects.index, {}),
    "/effects/{effect}": (
        effects.show,
        {
            "decide": effects.decide,
            "withdraw": effects.withdraw,
            "reconcile": effects.reconcile,
            "resolve": effects.settle,
            "close": effects.close,
        },
    ),
    "/releases": (releases.index, {}),
    "/releases/{release}": (releases.show, {"promote": releases.promote_release}),
    "/releases/{release}/report": (releases.report, {}),
    "/compare": (releases.compare, {}),
    "/rollback": (rollback.show, {"rehearse": rollback.rehearse, "apply": rollback.apply}),
    "/compensation": (
        rollback.show_compensation,
        {"start": rollback.start_compensation, "stop": rollback.stop_compensation},
    ),
}
"""Under an agent: each page, and the forms that post to paths below it. A refused form shows its page again."""
_SESSION = "/s/{key}"
_MOST_STATES_SHOWN = 50
_SEARCH_THREADS = 2
_YEAR = 365 * 86400


class Console:
    """The console's routes, with the sessions, jobs and threads that they share."""

    def __init__(self, access: Access, rates: RateLimiter, *, runs_code: bool) -> None:
        self._access = access
        self._rates = rates
        self._sessions = Sessions(access)
        self._jobs = CompensationJobs(access)
        # Each kind of request has its own threads, so a halt never waits for a slow page, nor a page for a search,
        # a rehearsal or another role.
        self._pools = ThreadPools(
            ["sessions", "halt", "forms", "pages", *Role], {f"{role} searches": _SEARCH_THREADS for role in Role}
        )
        self._sign_in = _SignIn(access, self._sessions, rates, self._pools)
        self.runs_code = runs_code
        """Whether promoted releases' reconcilers, compensators and readers may run here."""

    def sign_in_path(self, actor: str) -> str:
        """Returns the path of a new link that signs in as an operator."""
        return f"{ROOT}/link/{self._sessions.new_link(actor)}"

    def close(self) -> None:
        """Waits for compensations in flight, and stops the console's threads."""
        self._jobs.close()
        self._pools.close()

    def routes(self) -> list[Route]:
        """Returns every route of the console."""
        found = [
            Route("/", lambda _: browser.redirect(None)),
            Route(f"{ROOT}/", lambda _: browser.redirect(None)),
            Route(f"{ROOT}/static/{{name}}", lambda request: static_file(request.path_params["name"])),
            self._route("GET", "/link/{link}", self._sign_in.with_link),
            self._route("GET", "/sign-in", self._sign_in.show_form),
            self._route("POST", "/sign-in", self._sign_in.with_token),
            self._route("GET", _SESSION, self._signed_in("pages", self._choose_agent)),
            self._route("GET", f"{_SESSION}/agents", self._signed_in("pages", self._list_agents)),
            self._route("POST", f"{_SESSION}/sign-out", self._signed_in("forms", self._sign_in.sign_out)),
            self._route("POST", f"{_SESSION}/theme", self._signed_in("pages", _set_theme)),
        ]
        for path, (view, actions) in PAGES.items():
            path = _SESSION + "/agents/{agent}" + path
            found.append(self._route("GET", path, self._signed_in("pages", partial(self._visit, view, None))))
            for name, action in actions.items():
                handler = self._signed_in("halt" if name == "halt" else "forms", partial(self._visit, view, action))
                found.append(self._route("POST", f"{path}/{name}", handler))
                found.append(self._route("GET", f"{path}/{name}", self._signed_in("pages", _page_of_form)))
        # Without a session's key no cookie is found, so the last two always ask to sign in.
        others = (_SESSION + "/{rest:path}", "", "/{rest:path}")
        return found + [self._route("GET", path, self._signed_in("pages", _not_found)) for path in others]

    def _route(self, method: str, path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                response = await handler(request, await browser.read_form(request))
            except Exception as error:
                response = render(request, "problem.html", {}, explained(error))
            response.headers.update(HEADERS)
            return response

        return Route(ROOT + path, endpoint, methods=[method])

    def _signed_in(self, operators_pool: str, handler: SignedInHandler) -> Handler:
        """Wraps a handler in the checks of session, CSRF token and rate, and runs it on the right threads."""

        async def guarded(request: Request, form: QueryParams) -> Response:
            secret = browser.session_cookie(request, browser.SESSION)
            session = await self._pools["sessions"].blocking(self._sessions.find, secret) if secret else None
            if session is None:
                return _ask_to_sign_in(request)
            request.state.session = session
            if request.method == "POST" and not session.issued(form.get("csrf", "")):
                raise Forbidden("that form is from another session, so nothing was done", hint="Reload the page.")
            pool = operators_pool if session.token.role == Role.OPERATOR else session.token.role
            if request.method == "GET" and is_search(request.query_params):
                pool = f"{session.token.role} searches"
            if pool != "halt":
                self._rates.spend(session.token.id)
            return await self._pools[pool].blocking(handler, request, form, session)

        return guarded

    def _choose_agent(self, request: Request, form: QueryParams, session: Session) -> Response:
        agents = self._access.agents(session.token)
        if len(agents) == 1:
            return browser.redirect(agent_url(session, agents[0]))
        return self._list_agents(request, form, session)

    def _list_agents(self, request: Request, _: QueryParams, session: Session) -> Response:
        """Lists the agents, starting with those that are halted or need a person."""
        names = self._access.agents(session.token)
        states: list[Status] = []
        not_undone: dict[str, list[str | None]] = {}
        for name in names[:_MOST_STATES_SHOWN]:
            # One agent's damaged records must not hide the others. Its own page says what is wrong.
            with suppress(BackstayError):
                backend = self._access.backend(session.token, name)
                not_undone[name] = [plan.selection.release for plan in overview.still_standing(backend)]
                states.append(backend.call(status))
        states.sort(key=lambda state: (not state.halted, not state.attention, not not_undone[state.agent]))
        others = sorted(set(names) - {state.agent for state in states})
        frame = {"source": f"{session.root}/agents", "live": True, "epoch": "any"}
        return render(request, "agents.html", frame | {"states": states, "not_undone": not_undone, "others": others})

    def _visit(
        self, view: View, action: Action | None, request: Request, form: QueryParams, session: Session
    ) -> Response:
        """Carries out a form's action, if there is one. For a GET or a refused form, shows the page."""
        backend = self._access.backend(session.token, request.path_params["agent"])
        agents = self._access.agents(session.token)
        if backend.agent not in agents:
            raise NoSuchOperation(f"this store has no agent {backend.agent}")
        path, query, is_poll = request.path_params, request.query_params, browser.is_poll(request)
        visit = Visit(session, backend, path, query, form, self._jobs, self.runs_code, agents, is_poll)
        # The page of an error keeps its halt button.
        request.state.visit = visit
        refusal = None
        if action:
            try:
                return self._act(request, visit, action)
            except BackstayError as error:
                refusal = error
                visit.forget_status()
        try:
            page = view(visit)
        except BackstayError as error:
            page, refusal = Page("problem.html", {}), refusal or error
        return page if isinstance(page, Response) else _show(request, visit, page, refusal)

    def _act(self, request: Request, visit: Visit, action: Action) -> Response:
        def act() -> FormResult:
            done = action(visit)
            visit.forget_status()
            return done._replace(state=forms.state_of(visit, done.effect)) if done.message else done

        # A halt is always carried out, and a role that can change nothing must take no lock.
        is_tracked = action is not overview.halt_writes and visit.may("approve")
        done = once(self._access.store, visit, f"{request.scope['path']}?{visit.query}", act) if is_tracked else act()
        response = browser.redirect(done.url)
        if done.message:
            browser.set_session_cookie(request, response, visit.session, browser.NOTICE, forms.to_cookie(done), 60)
        return response


def _show(request: Request, visit: Visit, page: Page, refusal: BackstayError | None) -> Response:
    """Draws a page inside the frame that every page of an agent has."""
    here = browser.page_url(request)
    cookie = "" if visit.is_poll else browser.session_cookie(request, browser.NOTICE)
    notice = forms.from_cookie(visit, cookie) if cookie and not refusal else None
    # A poll names the effect that its page's message is about.
    about = notice.effect if notice else visit.path.get("effect") if refusal else request.headers.get("backstay-poll")
    frame: dict[str, object] = {
        "source": here if page.live else visit.url("pulse", page=here),
        "live": page.live,
        "notice": notice,
        "about": about,
        "state": notice.state if notice else forms.state_of(visit, about),
    }
    try:
        undoing = visit.jobs.at_work(visit.backend.agent)
        frame |= {"status": visit.status, "epoch": visit.status.epoch, "halt": visit.halt, "undoing": undoing}
    except BackstayError as error:
        # Most templates need the status.
        page, refusal = Page("problem.html", {}), refusal or error
    response = render(request, page.template, frame | page.values, refusal or page.problem)
    if cookie:
        browser.set_session_cookie(request, response, visit.session, browser.NOTICE, "", 0)
    return response


def _page_of_form(request: Request, *_: object) -> Response:
    """Redirects from a form's address to its page, since a browser shows that address after a refusal."""
    return browser.redirect(browser.page_url(request, is_form=True))


def _set_theme(request: Request, form: QueryParams, _: Session) -> Response:
    response = browser.redirect(form.get("next"))
    browser.set_cookie(request, response, browser.THEME, quote(form.get("theme", "")[:8]), _YEAR)
    return response


def _not_found(*_: object) -> Response:
    raise NoSuchOperation("there is no such page")


class _SignIn:
    """The handlers that sign in and out."""

    def __init__(self, access: Access, sessions: Sessions, rates: RateLimiter, pools: ThreadPools) -> None:
        self._access = access
        self._sessions = sessions
        self._rates = rates
        self._pools = pools

    async def with_link(self, request: Request, _: QueryParams) -> Response:
        """Signs in with a link. It always redirects, so that the link is never a page's address or a Referer."""
        if request.method == "HEAD":
            return browser.redirect(None)
        link, name = request.path_params["link"], _name_of_browser(request)
        try:
            session = await self._pools["sessions"].blocking(self._sessions.begin_with_link, link, name)
        except TokenRejected:
            return browser.redirect(f"{ROOT}/sign-in?link=spent")
        return _enter(request, session, name)

    async def show_form(self, request: Request, _: QueryParams) -> Response:
        """Shows the sign-in form."""
        return _sign_in_form(request)

    async def with_token(self, request: Request, form: QueryParams) -> Response:
        """Signs in with the token that was pasted into the form."""
        if browser.is_plain_http(request) and not browser.is_local(request):
            hint = "That token has crossed the network unencrypted: revoke it, and put TLS in front of the server."
            return _sign_in_form(request, Forbidden("the console takes plain HTTP only on loopback", hint=hint))
        try:
            token = await self._pools["sessions"].blocking(self._access.authenticate, form.get("token", "").strip())
        except TokenRejected as error:
            # Without its hint, which is for a program's environment.
            return _sign_in_form(request, TokenRejected(error.message))
        self._rates.spend(token.id)
        name = _name_of_browser(request)
        return _enter(request, await self._pools[token.role].blocking(self._sessions.begin, token, name), name)

    def sign_out(self, request: Request, _: QueryParams, session: Session) -> Response:
        """Ends every session of the browser."""
        self._sessions.end(session)
        response = browser.redirect(f"{ROOT}/sign-in")
        browser.set_session_cookie(request, response, session, browser.SESSION, "", 0)
        return response


def _ask_to_sign_in(request: Request) -> Response:
    """Redirects to the sign-in form, which then leads back to this page. A live update gets a 401."""
    if browser.is_poll(request):
        return Response(status_code=401)
    page = browser.page_url(request).removeprefix(ROOT).removeprefix(f"/s/{request.path_params.get('key')}")
    query = {"next": page, "form": "lost"} if request.method == "POST" else {"next": page}
    return browser.redirect(f"{ROOT}/sign-in?{urlencode(query)}")


def _sign_in_form(request: Request, problem: Forbidden | TokenRejected | None = None) -> Response:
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
    """Returns the page to open after signing in, below the session's root."""
    path = request.query_params.get("next", "")
    return path if path.startswith("/agents/") else ""
