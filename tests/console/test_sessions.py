"""Who gets in, and what a form must carry."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from backstay.core.errors import StoreUnavailable
from backstay.server.console import sessions
from backstay.server.console.pages import effects, overview
from backstay.server.console.visit import Visit
from backstay.server.console.web import PAGES
from tests.console.conftest import HOME, Visitor
from tests.support.project import AGENT
from tests.support.server import ServerThread

on_sqlite = pytest.mark.parametrize("store_kind", ["sqlite"])


def is_signed_in(visitor):
    return visitor.page().url.path.endswith("/agents/" + AGENT)


def test_a_link_works_once_on_any_replica_and_signing_out_ends_its_token(project, server, visitor, monkeypatch):
    project.create()
    link = server.server.console.sign_in_path("on-call")
    assert project.json("token", "list") == []
    first, second = visitor(), visitor()
    first.head(link)
    cookie = first.get(link).history[0].headers.get_list("set-cookie")[-1]
    assert all(part in cookie for part in ("HttpOnly", "SameSite=lax", "Path=/console/s/"))
    assert "has been used" in second.get(link).text
    assert (is_signed_in(first), is_signed_in(second)) == (True, False)
    assert not any(value in str(project.sql("SELECT * FROM console_sessions")) for value in first.cookies.values())

    replica = ServerThread(project.database_url)
    try:
        with Visitor(replica.url) as elsewhere:
            elsewhere.cookies = first.cookies
            assert "All writes are halted" in elsewhere.act("/halt", reason="from the other replica").text
            elsewhere.act("/console/sign-out")
    finally:
        replica.close()
    assert not is_signed_in(first)
    assert [(token["name"], token["state"]) for token in project.json("token", "list")] == [("on-call", "revoked")]

    monkeypatch.setattr(sessions, "LINK_SECONDS", -1)
    assert "has expired" in second.get(server.server.console.sign_in_path("on-call")).text


def test_a_session_ends_with_its_token_or_its_time(project, visitor):
    project.create()
    for ending in ("tokens SET revoked_at = 1", "tokens SET expires_at = 1", "console_sessions SET expires_at = 1"):
        operator = visitor("operator")
        page = operator.page()
        assert is_signed_in(operator)
        project.sql(f"UPDATE {ending}")
        csrf = page.text.partition('name="csrf" value="')[2][:64]
        assert "nothing was done" in operator.post(f"{HOME}/halt", data={"csrf": csrf}).text
    assert not project.json("status")["halted"]


def test_every_page_needs_a_session_for_its_agent_and_every_form_its_csrf_token_and_its_role(project, visitor):
    project.ship()
    project.ship("Another prompt.", launch={"approval": True})
    with project.connect().run("a") as run:
        effect = run.plan("launch", {"case_ids": []}).dispatch().intent_id
    nobody, stranger, viewer, agent = (
        visitor(),
        visitor("operator", agent="another"),
        visitor("viewer"),
        visitor("agent"),
    )
    operator = visitor("operator")
    csrf = operator.page().text.partition('name="csrf" value="')[2][:64]
    ledger = project.sql("SELECT max(id) FROM events")
    query, fields = "?release=r1&before=1&after=r2&id=a", {"reason": "x", "decision": "approve", "outcome": "FAILED"}
    for template, (_, actions) in PAGES.items():
        path = template.format(release="r1", effect=effect)
        shown = viewer.page(path + (query.replace("=1", "=r1") if "compare" in path else query))
        assert shown.status_code == 200, shown.text
        assert "default-src 'none'" in shown.headers["content-security-policy"]
        assert "unsafe" not in shown.headers["content-security-policy"]
        assert nobody.page(path).url.path == "/console/sign-in"
        assert stranger.page(path).status_code == 403
        for action in (f"{path}/{name}{query}" for name in actions):
            assert {each.act(action, **fields).status_code for each in (viewer, agent)} == {403}, action
            assert nobody.post(HOME.replace("/console", operator.root) + action).url.path == "/console/sign-in"
            assert operator.get(HOME + action).url.path == shown.url.path.replace(viewer.root, operator.root)
            assert operator.post(HOME + action, data=fields).status_code == 403
            assert operator.post(HOME + action, data=fields | {"csrf": "é" * 64}).status_code == 403
            for headers in ({"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
                assert operator.post(HOME + action, data=fields | {"csrf": csrf}, headers=headers).status_code == 403
    assert project.sql("SELECT max(id) FROM events") == ledger


@on_sqlite
def test_every_route_has_the_content_policy_and_all_but_signing_in_need_a_session(project, server, visitor):
    project.ship()
    nobody, operator = visitor(), visitor("operator")
    public = ("/", "/console/", "/console/static/{name}", "/console/link/{link}", "/console/sign-in")
    for route in server.server.console.routes():
        method = "POST" if "POST" in route.methods else "GET"
        values = dict.fromkeys(route.param_convertors, "icon.svg") | {"key": operator.root[-32:], "agent": AGENT}
        path = route.path_format.format(**values)
        answer = nobody.request(method, path)
        assert "default-src 'none'" in answer.headers["content-security-policy"], path
        if route.path not in public:
            assert answer.url.path == "/console/sign-in", path
            assert method == "GET" or "another session" in operator.post(path).text, path


@on_sqlite
def test_signing_in_stays_on_this_site_and_off_plain_http(project, server, visitor):
    project.create()
    guest, token = visitor(), {"token": server.token("viewer")}
    assert guest.sign_in("backstay_wrong").status_code == 401
    assert guest.post("/console/sign-in", data=token, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403

    def sign_in(origin, query=""):
        headers = {"Origin": origin, "Sec-Fetch-Site": "same-origin"}
        return guest.post(f"/console/sign-in{query}", data=token, headers=headers, follow_redirects=False)

    assert "unencrypted" in sign_in("http://backstay.example").text
    assert "Secure" in sign_in("https://backstay.example").headers["set-cookie"]
    assert "elsewhere" not in sign_in(server.url, "?next=//elsewhere.example/console/").headers["location"]


@on_sqlite
def test_refused_halts_and_wrong_links_do_not_hold_up_an_operator(project, server, visitor, monkeypatch):
    project.ship()
    agent, operator, release, real = visitor("agent"), visitor("operator"), threading.Event(), overview.needs_a_person
    busy = threading.Semaphore(0)

    def slow_for_agents(visit):
        if visit.session.token.role == "agent":
            busy.release()
            release.wait(60)
        return real(visit)

    monkeypatch.setattr(overview, "needs_a_person", slow_for_agents)
    csrf = agent.page("/releases").text.partition('name="csrf" value="')[2][:64]
    with ThreadPoolExecutor(4) as threads:
        refused = [threads.submit(agent.post, f"{HOME}/halt", data={"csrf": csrf}) for _ in range(4)]
        try:
            assert all(busy.acquire(timeout=60) for _ in refused)
            assert "All writes are halted" in operator.act("/halt").text
            assert not any(each.done() for each in refused)
        finally:
            release.set()
    with server.store.write("", "a test"):
        assert "has been used" in visitor().get("/console/link/wrong").text


@on_sqlite
def test_slow_searches_hold_up_no_other_page(project, visitor, monkeypatch):
    project.ship()
    operator, searching, release, real = visitor("operator"), threading.Event(), threading.Event(), effects.list_page

    def slowly(*arguments, **values):
        searching.set()
        release.wait(60)
        return real(*arguments, **values)

    monkeypatch.setattr(effects, "list_page", slowly)
    with ThreadPoolExecutor(4) as threads:
        searches = [threads.submit(operator.page, "/effects?text=rare") for _ in range(4)]
        try:
            assert searching.wait(60)
            assert all(operator.page("/releases").is_success for _ in range(3))
            assert not any(each.done() for each in searches)
        finally:
            release.set()
    assert all("No effect matches" in each.result().text for each in searches)


@on_sqlite
def test_a_page_whose_status_cannot_be_read_says_why(project, visitor, monkeypatch):
    def fail(visit):
        raise StoreUnavailable("the store went away")

    project.ship()
    operator = visitor("operator")
    monkeypatch.setattr(Visit, "status", property(fail))
    for path in ("/runs", "/approvals", "/releases"):
        page = operator.page(path)
        assert (page.status_code, "store went away" in page.text, "Halt all writes" in page.text) == (503, True, True)


def test_bad_input_gets_a_page_that_says_why_and_can_still_halt(project, visitor):
    project.ship()
    operator = visitor("operator")
    wrong = {
        "/releases/r9": "r9",
        "/releases?before=x": "can&#39;t be",
        "/releases?before=" + "9" * 30: "whole number",
        "/compare": "release",
        "/effects?outcome=%3Cb%3E": "&lt;b&gt;",
        "/effects?run=%00": "NUL",
        "/effects/%ff": "\ufffd",
        "/rollback?in_flight=x": "replan, drain, cancel",
        "/rollback?waive=policy": "can&#39;t be waived",
        "/compensation?effect=x": "x",
    }
    for path, cause in wrong.items():
        page = operator.page(path)
        assert page.status_code == 400, path
        assert cause in page.text.partition('role="alert"')[2].partition("</section>")[0], path
        assert "Halt all writes" in page.text
    assert operator.page("/console/agents/nobody").status_code in (403, 404)
    assert operator.page("/console/static/..%2fweb.py").url.path == "/console/sign-in"
    assert operator.act("/resume", reason="x" * 300_000).status_code == 413
    assert operator.act("/halt", reason="a\0b", next="/console/\r\nSet-Cookie: a=b").history[0].status_code == 303
    assert project.json("status")["halted"]
