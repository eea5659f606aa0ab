"""The console's routes, and what every request goes through: its session, its rate, and an answer for any error."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from urllib.parse import quote

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from backstay.client.wire import Forbidden, NoSuchOperation
from backstay.core.errors import BackstayError
from backstay.engine.operations import Role
from backstay.server.access import Access
from backstay.server.console import browser
from backstay.server.console.jobs import Jobs
from backstay.server.console.pages import compensation, effects, overview, releases, rollback
from backstay.server.console.rendering import HEADERS, render, static_file
from backstay.server.console.sessions import ROOT, Session, Sessions
from backstay.server.console.signing_in import SigningIn, ask_to_sign_in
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
_SESSION = "/s/{key}"
_YEAR = 365 * 86400


class Console:
    def __init__(self, access: Access, rates: Rates, *, runs_code: bool) -> None:
        self._access = access
        self._rates = rates
        self._sessions = Sessions(access)
        self._jobs = Jobs(access)
        # An operator's halt waits behind no slow page, a page behind no rehearsal, and neither behind another role.
        self._lanes = Lanes("sessions", "halt", "forms", "pages", *Role)
        self._signing_in = SigningIn(access, self._sessions, rates, self._lanes)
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
            self._route("GET", "/link/{link}", self._signing_in.with_link),
            self._route("GET", "/sign-in", self._signing_in.show_form),
            self._route("POST", "/sign-in", self._signing_in.with_token),
            self._route("GET", _SESSION, self._signed_in("pages", self._choose_agent)),
            self._route("POST", f"{_SESSION}/sign-out", self._signed_in("forms", self._signing_in.sign_out)),
            self._route("POST", f"{_SESSION}/theme", self._signed_in("pages", _set_theme)),
        ]
        for path, (view, actions) in PAGES.items():
            path = _SESSION + "/agents/{agent}" + path
            found.append(self._route("GET", path, self._signed_in("pages", partial(self._visit, view, None))))
            for name, action in actions.items():
                handler = self._signed_in("halt" if name == "halt" else "forms", partial(self._visit, view, action))
                found.append(self._route("POST", f"{path}/{name}", handler))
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

    def _signed_in(self, operators_lane: str, handler: SignedInHandler) -> Handler:
        async def guarded(request: Request, form: QueryParams) -> Response:
            secret = browser.session_cookie(request, browser.SESSION)
            session = await self._lanes["sessions"].blocking(self._sessions.find, secret) if secret else None
            if session is None:
                return ask_to_sign_in(request)
            request.state.session = session
            if request.method == "POST" and not session.issued(form.get("csrf", "")):
                raise Forbidden("that form is from another session, so nothing was done", hint="Reload the page.")
            lane = operators_lane if session.token.role == Role.OPERATOR else session.token.role
            if lane != "halt":
                self._rates.spend(session.token.id)
            return await self._lanes[lane].blocking(handler, request, form, session)

        return guarded

    def _choose_agent(self, request: Request, _: QueryParams, session: Session) -> Response:
        agents = self._access.agents(session.token)
        if len(agents) == 1:
            return browser.redirect(agent_url(session, agents[0]))
        return render(request, "agents.html", {"agents": agents})

    def _visit(
        self, view: View, action: Action | None, request: Request, form: QueryParams, session: Session
    ) -> Response:
        backend = self._access.backend(session.token, request.path_params["agent"])
        if backend.agent not in self._access.agents(session.token):
            raise NoSuchOperation(f"this store has no agent {backend.agent}")
        visit = Visit(session, backend, request.path_params, request.query_params, form, self._jobs, self.runs_code)
        # The page of an error keeps its halt button.
        request.state.visit = visit
        refusal = None
        if action:
            try:
                return _after(request, session, action(visit))
            except BackstayError as error:
                refusal = error
                visit.forget_status()
        try:
            page = view(visit)
        except BackstayError as error:
            page, refusal = Page("problem.html", {}), refusal or error
        if isinstance(page, Response):
            return page
        values = page.values | {
            "source": browser.page_url(request) if page.live else visit.url("pulse"),
            "live": page.live,
        }
        with suppress(BackstayError):
            values["status"] = visit.status
        return render(request, page.template, values, refusal)


def _after(request: Request, session: Session, done: Done) -> Response:
    response = browser.redirect(done.url)
    if done.message:
        browser.set_session_cookie(request, response, session, browser.NOTICE, quote(done.message[:300]), 60)
    return response


def _set_theme(request: Request, form: QueryParams, _: Session) -> Response:
    response = browser.redirect(form.get("next"))
    browser.set_cookie(request, response, browser.THEME, quote(form.get("theme", "")[:8]), _YEAR)
    return response


def _not_found(*_: object) -> Response:
    raise NoSuchOperation("there is no such page")
