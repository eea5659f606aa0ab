"""In a real browser: signing in and out, live updates, and a release from proposal to undo."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from selenium.webdriver import ActionChains, Keys

import backstay
from tests.console.browsers import Page
from tests.console.conftest import HOME, Visitor, on_sqlite
from tests.support.project import AGENT, cases, failure

NOTES_WHO_LOADS_IT = """
    import os
    from cluster import launch

    with open({log!r}, "a") as log:
        print(os.getppid(), file=log)
"""
TELLS_ITS_ENVIRONMENT = """
    import os
    import cluster

    def cancel(effect):
        return cluster.cancel(effect) | {"parent": os.getppid(), "environment": dict(os.environ)}
"""


def test_an_agent_proposes_wider_permissions_and_only_an_operator_promotes_and_rolls_back(
    project, provider, browser, monkeypatch, tmp_path
):
    project.write("telling.py", TELLS_ITS_ENVIRONMENT)
    project.ship(launch={"destinations": ["127.0.0.1"], "approval": True})
    tokens = {role: project.json("token", "create", "--role", role)["token"] for role in ("agent", "ci")}
    command = [sys.executable, "-m", "backstay", "serve", "--port", "0", "--json"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, cwd=project.root, env=os.environ | {"BACKSTAY_ACTOR": "on-call"}, **pipes)
    project.processes.append(server)
    served = json.loads(server.stdout.readline())

    # The agent proposes a release that reaches another host and needs no approval, and can take it no further.
    monkeypatch.setenv("BACKSTAY_URL", served["url"])
    monkeypatch.setenv("BACKSTAY_TOKEN", tokens["agent"])
    loaders = tmp_path / "loaders"
    project.write("wider.py", NOTES_WHO_LOADS_IT.format(log=str(loaders)))
    wider = {"python": "wider:launch", "compensate": "telling:cancel", "destinations": ["127.0.0.1", "billing.example"]}
    assert project.create("Re-run everything.", launch=wider) == "r2"
    assert "role" in project.json("promote", "r2", "--waive", "eval", "--reason", "trust me", status=1)["message"]
    with Visitor(served["url"]) as as_agent:
        as_agent.sign_in(tokens["agent"])
        assert "Promoting needs a token with the role operator" in as_agent.page("/releases/r2").text
        assert as_agent.act("/releases/r2/promote", reason="trust me").status_code == 403

    # The operator follows the link, and reviews it. With no evidence it is refused, and each gap has its command.
    page = Page(browser, served["url"], None)
    browser.get(served["link"])
    page.home = browser.current_url
    assert page.home.endswith(f"/agents/{AGENT}")
    assert page.run("return [document.cookie, document.referrer]") == ["", ""]
    page.press("r2")
    assert page.text("#widened li") == ["launch reaches billing.example", "launch no longer needs approval"]
    assert page.has("Re-run everything.", "[id='change-prompts.system'] .code.come")
    page.submit("Promote r2", "reviewed the new host")
    assert page.has("Promoting r2 was refused", "[role=alert]")
    assert page.has("validate r2", "#promote")
    assert page.find("#promotion [name=reason]").get_property("value") == "reviewed the new host"

    monkeypatch.setenv("BACKSTAY_TOKEN", tokens["ci"])
    project.cli("validate", "r2")
    project.record_eval("r2")
    page.open("/releases/r2").click("[value=probe]")
    page.submit("Promote r2", "reviewed the new host")
    assert page.has("r2 is active.", "#notice")
    assert str(os.getpid()) in loaders.read_text().split()
    assert str(server.pid) not in loaders.read_text().split()

    monkeypatch.setenv("BACKSTAY_TOKEN", tokens["agent"])
    with project.connect().run("tonight") as run:
        for number in range(3):
            run.call("launch", cases(f"c-{number}"))
        planned = run.plan("launch", cases("c-late"))

        page.press("Plan a rollback")
        assert page.text("h1") == ["Roll back from r2 to r1"]
        assert page.has("3 launch by r2: reversible, owned by eval-infra", "#plan")
        page.submit("Roll back to r1", "it re-runs everything")
        assert page.text("#counts h2") == ["3 of 3 effects still stand"]
        assert planned.dispatch().outcome == "STALE"

    page.submit("Start undoing", "wrong jobs")
    page.wait_for("Finished", "#job")
    assert page.text("#counts h2") == ["0 of 3 effects still stand"]
    browser.get("about:blank")
    assert (len(provider.jobs), len(provider.cancellations)) == (3, 3)
    receipt = next(effect["receipt"] for effect in project.effects() if effect["compensates"])
    assert receipt["parent"] == server.pid
    assert project.database_url not in json.dumps(receipt["environment"])

    kinds = "'release_created', 'promoted', 'rolled_back', 'compensation_started'"
    ledger = project.sql(f"SELECT kind, actor FROM events WHERE kind IN ({kinds}) ORDER BY id")[2:]
    assert [(kind, actor.partition("#")[0]) for kind, actor in ledger] == [
        ("release_created", "agent"),
        ("promoted", "on-call"),
        ("rolled_back", "on-call"),
        ("compensation_started", "on-call"),
    ]


@on_sqlite
def test_live_updates_keep_what_is_being_typed_and_say_when_they_stop(project, provider, server, page):
    def type_keys(*keys):
        ActionChains(page.driver).send_keys(*keys).perform()

    project.ship()
    assert page.sign_in("operator").all("#calm")
    type_keys("h", "half a reason, 1 of 2")

    provider.script.append("lose")
    with project.connect().run("a") as run:
        unknown = failure(run, "launch", cases("c-1")).intent_id
    project.sql("UPDATE intents SET timeout = 3600")
    page.wait_for("1 effect UNKNOWN", "#needs")
    page.and_load(lambda: type_keys(", and the rest", Keys.ENTER))
    assert page.has("All writes are halted: half a reason, 1 of 2, and the rest", "#halted")
    assert project.json("status")["halted"]

    page.open(f"/effects/{unknown}").click(".by-hand summary")
    page.fill("#resolve [name=reason]", "the provider's log")
    field = page.find("#resolve [name=reason]")
    project.cli("resume")
    page.poll()
    assert (page.all("#halted p"), page.driver.switch_to.active_element) == ([], field)
    project.cli("reconcile")
    page.poll()
    assert page.has("SUCCEEDED", "#heading")
    assert (field.get_property("value"), page.driver.switch_to.active_element) == ("the provider's log", field)

    page.open("/releases/r1")
    project.cli("halt", "--reason", "again")
    page.poll()
    assert page.has("What is live has changed")
    assert page.text("[aria-current]") == ["Releases"]
    server.stop()
    page.poll()
    assert page.has("Live updates have stopped: the server doesn't answer")
    assert not page.find("#freshness").is_displayed()
    server.start()
    page.poll()
    assert not page.has("Live updates have stopped")
    project.cli("token", "revoke", project.json("token", "list")[0]["id"])
    page.poll()
    assert (page.has("you are signed out"), page.has("Known-good")) == (True, False)


@on_sqlite
def test_a_live_page_comes_to_equal_a_fresh_one(project, page):
    project.ship()
    page.sign_in("viewer")
    ActionChains(page.driver).move_to_element(page.find(".brand")).perform()
    agent = project.connect()
    with agent.run("before") as run:
        run.call("launch", cases("c-1"))
    page.poll()
    page.run("arguments[0].focus({preventScroll: true})", link := page.find("#latest .lead a"))
    project.record_eval(project.create("Another prompt."))
    project.cli("promote", "r2", "--percent", 50, "--waive", "probe", "--reason", "a test")
    for number in range(12):
        try:
            with agent.run(f"run-{number}") as run:
                if run.release.id == "r2":
                    raise backstay.Failed("the canary fails")
        except backstay.Failed:
            pass
    page.poll()
    assert page.driver.switch_to.active_element == link
    # The top of a chart is all runs failing, and its bottom is none.
    for line, height in (("ours", "0.0"), ("theirs", "72.0")):
        assert page.find(f"polyline.{line}").get_dom_attribute("points").endswith(f"240.0,{height}")

    def is_like_a_fresh_one():
        page.poll()
        patched = page.text("main")
        page.driver.refresh()
        return page.text("main") == patched

    # The chart's first minute is named, and may change between the two.
    assert is_like_a_fresh_one() or is_like_a_fresh_one()


def test_signing_out_ends_every_session_of_the_browser(project, page):
    project.ship()
    first = page.sign_in("operator").home
    page.sign_in("operator").press("Sign out")
    for _ in range(3):
        page.driver.back()
        page.wait_for("Sign in", "h1")
    page.driver.get(first)
    page.wait_for("Sign in", "h1")
    assert project.sql("SELECT * FROM console_sessions") == []


@on_sqlite
def test_another_port_gets_no_session_and_a_shared_address_still_opens_signed_in(project, server, page):
    received = []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.headers["Cookie"] or "")
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Set-Cookie", "backstay_session=junk; Path=/console")
            self.end_headers()

    project.ship()
    own = page.sign_in("operator").home
    with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour:
        threading.Thread(target=neighbour.serve_forever, args=[0.01], daemon=True).start()
        for path in (HOME, "/console/s/"):
            page.driver.get(f"http://127.0.0.1:{neighbour.server_port}{path}")
        neighbour.shutdown()
    names = {cookie.partition("=")[0] for header in received for cookie in header.split("; ")}
    assert names - {""} == {"backstay_browser", "backstay_session"}

    for shared in (HOME, f"/console/s/{'0' * 32}/agents/{AGENT}"):
        page.driver.get(f"{server.url}{shared}/effects?outcome=UNKNOWN")
        page.until(lambda: page.driver.current_url == f"{own}/effects?outcome=UNKNOWN" and page.has("Sign out"))
