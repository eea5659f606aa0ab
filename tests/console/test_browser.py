"""The console in real Chromium."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

import backstay
from tests.console.conftest import HOME
from tests.support.project import AGENT, cases, failure

on_sqlite = pytest.mark.parametrize("store_kind", ["sqlite"])
expect.set_options(timeout=30_000)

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
HOSTILE = "</pre><img src=x onerror=alert(1)><script>alert(2)</script> pay \u202egro.live\u202c\u200b\x1b[2K\U000e0041"


def sign_in(page, server, role, path=""):
    page.goto(server.url + HOME + path)
    page.get_by_label("Token").fill(server.token(role))
    page.keyboard.press("Enter")
    page.wait_for_url(lambda url: url.endswith(f"/agents/{AGENT}{path}") and "/console/s/" in url)
    return page


def home(page):
    return page.url.partition("/agents/")[0] + f"/agents/{AGENT}"


def poll_now(page):
    page.evaluate("refresh()")


def test_an_agent_proposes_wider_permissions_and_only_an_operator_promotes_and_rolls_back(
    project, provider, new_page, monkeypatch, tmp_path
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
    as_agent = new_page()
    as_agent.goto(f"{served['url']}{HOME}/releases/r2")
    as_agent.get_by_label("Token").fill(tokens["agent"])
    as_agent.get_by_role("button", name="Sign in").click()
    expect(as_agent.get_by_text("Promoting needs a token with the role operator")).to_be_visible()
    form = {"csrf": as_agent.locator("[name=csrf]").first.input_value(), "against": "r1", "reason": "trust me"}
    assert as_agent.request.post(f"{as_agent.url}/promote", form=form).status == 403

    # The operator follows the link, and reviews it. With no evidence it is refused, and each gap has its command.
    page = new_page()
    page.goto(served["link"])
    assert page.url == home(page)
    assert page.evaluate("[document.cookie, document.referrer]") == ["", ""]
    page.get_by_role("link", name="r2").click()
    expect(page.locator("#widened li")).to_have_text(
        ["launch reaches billing.example", "launch no longer needs approval"]
    )
    expect(page.locator("[id='change-prompts.system'] .code.come")).to_have_text("+Re-run everything.")
    page.get_by_label("Reason").fill("reviewed the new host")
    page.get_by_role("button", name="Promote r2").click()
    expect(page.get_by_role("alert")).to_contain_text("Promoting r2 was refused")
    expect(page.locator("#promote")).to_contain_text("backstay validate r2")
    expect(page.get_by_label("Reason")).to_have_value("reviewed the new host")

    monkeypatch.setenv("BACKSTAY_TOKEN", tokens["ci"])
    project.cli("validate", "r2")
    project.record_eval("r2")
    page.goto(f"{home(page)}/releases/r2")
    page.get_by_label("Waive probe").check()
    page.get_by_label("Reason").fill("reviewed the new host")
    page.get_by_role("button", name="Promote r2").click()
    expect(page.locator("#notice")).to_have_text("r2 is active.")
    assert str(os.getpid()) in loaders.read_text().split()
    assert str(server.pid) not in loaders.read_text().split()

    monkeypatch.setenv("BACKSTAY_TOKEN", tokens["agent"])
    with project.connect().run("tonight") as run:
        for number in range(3):
            run.call("launch", cases(f"c-{number}"))
        planned = run.plan("launch", cases("c-late"))

        page.get_by_role("link", name="Plan a rollback").click()
        expect(page.locator("h1")).to_have_text("Roll back from r2 to r1")
        expect(page.locator("#plan")).to_contain_text("3 launch by r2: reversible, owned by eval-infra")
        page.get_by_label("Reason").fill("it re-runs everything")
        page.get_by_role("button", name="Roll back to r1").click()
        expect(page.locator("#counts h2")).to_have_text("3 of 3 effects still stand")
        assert planned.dispatch().outcome == "STALE"

    page.get_by_label("Reason").fill("wrong jobs")
    page.get_by_role("button", name="Start undoing").click()
    expect(page.locator("#job")).to_contain_text("Finished")
    expect(page.locator("#counts h2")).to_have_text("0 of 3 effects still stand")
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
def test_an_approver_reads_the_exact_arguments_on_a_phone_with_no_script(project, provider, server, new_page):
    project.ship(HOSTILE, launch={"approval": True})
    with project.connect().run("<i>run</i>") as run:
        waiting = failure(run, "launch", cases(HOSTILE, "x" * 300)).intent_id
        page = sign_in(new_page(java_script_enabled=False, viewport={"width": 360, "height": 740}), server, "approver")
        page.get_by_role("link", name="Review").click()
        page.get_by_role("link", name="launch").click()

        shown = page.locator("#exact").inner_text()
        assert "<script>alert(2)</script> pay ⟦U+202E⟧gro.live⟦U+202C⟧⟦U+200B⟧\\u001b[2K⟦U+E0041⟧" in shown
        assert "x" * 300 in shown
        expect(page.locator("#odd")).to_be_visible()
        page.get_by_label("Note").press("Enter")
        assert project.outcomes() == ["AWAITING_APPROVAL"]
        page.get_by_role("button", name="Approve").click()
        expect(page.locator("#authority")).to_contain_text("Approved by approver#")
        run.call("launch", cases(HOSTILE, "x" * 300))
    assert len(provider.jobs) == 1

    project.create("Plain words.")
    paths = ("", "/effects", f"/effects/{waiting}", "/releases", "/releases/r1", "/compare?before=r1&after=r2")
    for path in (*paths, "/rollback", "/compensation?release=r1"):
        assert page.goto(home(page) + path).ok
        assert page.locator("main :is(img, script, i)").count() == 0, path
        assert not set("\u202e\u200b\x1b\U000e0041") & set(page.content()), path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


@on_sqlite
def test_live_updates_keep_what_is_being_typed_and_say_when_they_stop(project, provider, server, new_page):
    project.ship()
    page = sign_in(new_page(), server, "operator")
    expect(page.locator("#calm")).to_be_visible()
    page.keyboard.press("h")
    page.keyboard.type("half a reason, 1 of 2")

    provider.script.append("lose")
    with project.connect().run("a") as run:
        unknown = failure(run, "launch", cases("c-1")).intent_id
    expect(page.locator("#needs")).to_contain_text("1 effect UNKNOWN")
    page.keyboard.type(", and the rest")
    page.keyboard.press("Enter")
    expect(page.locator("#halted")).to_contain_text("All writes are halted: half a reason, 1 of 2, and the rest")
    assert project.json("status")["halted"]

    page.goto(f"{home(page)}/effects/{unknown}")
    page.get_by_label("Reason").press_sequentially("the provider's log")
    project.cli("resume")
    poll_now(page)
    expect(page.locator("#halted p")).to_have_count(0)
    expect(page.get_by_label("Reason")).to_be_focused()
    project.cli("reconcile")
    poll_now(page)
    expect(page.locator("#heading")).to_contain_text("SUCCEEDED")
    expect(page.get_by_label("Reason")).to_have_value("the provider's log")
    expect(page.get_by_label("Reason")).to_be_focused()

    page.goto(f"{home(page)}/releases/r1")
    project.cli("halt", "--reason", "again")
    poll_now(page)
    expect(page.locator("#outdated")).to_be_visible()
    expect(page.locator("[aria-current]")).to_have_text("Releases")
    server.stop()
    poll_now(page)
    expect(page.locator("#stalled")).to_contain_text("Live updates have stopped: the server doesn't answer")
    expect(page.locator("#freshness")).to_be_hidden()
    server.start()
    poll_now(page)
    expect(page.locator("#stalled")).to_be_hidden()
    project.cli("token", "revoke", project.json("token", "list")[0]["id"])
    poll_now(page)
    expect(page.locator("#stalled")).to_contain_text("you are signed out")


@on_sqlite
def test_a_live_page_comes_to_equal_a_fresh_one(project, server, new_page):
    project.ship()
    page = sign_in(new_page(), server, "viewer")
    agent = project.connect()
    with agent.run("before") as run:
        run.call("launch", cases("c-1"))
    poll_now(page)
    page.locator("#latest .lead a").focus()
    project.record_eval(project.create("Another prompt."))
    project.cli("promote", "r2", "--percent", 50, "--waive", "probe", "--reason", "a test")
    for number in range(12):
        try:
            with agent.run(f"run-{number}") as run:
                if run.release.id == "r2":
                    raise backstay.Failed("the canary fails")
        except backstay.Failed:
            pass
    poll_now(page)
    expect(page.locator("#latest .lead a")).to_be_focused()
    # The top of a chart is all runs failing, and its bottom is none.
    for line, height in (("ours", "0.0"), ("theirs", "72.0")):
        assert page.locator(f"polyline.{line}").first.get_attribute("points").endswith(f"240.0,{height}")
    patched = page.locator("main").inner_text()
    page.reload()
    assert page.locator("main").inner_text() == patched


@on_sqlite
def test_another_port_gets_no_cookie_and_a_shared_address_still_opens_signed_in(project, server, new_page):
    received = []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.headers["Cookie"] or "")
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Set-Cookie", "backstay_session=junk; Path=/console")
            self.end_headers()

    project.ship()
    page = sign_in(new_page(), server, "operator")
    own = page.url
    with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour:
        threading.Thread(target=neighbour.serve_forever, args=[0.01], daemon=True).start()
        for path in (HOME, "/console/s/"):
            page.goto(f"http://127.0.0.1:{neighbour.server_port}{path}")
        neighbour.shutdown()
    assert set(received) == {"", "backstay_session=junk"}

    for shared in (HOME, f"/console/s/{'0' * 32}/agents/{AGENT}"):
        page.goto(f"{server.url}{shared}/effects?outcome=UNKNOWN", wait_until="commit")
        page.wait_for_url(f"{own}/effects?outcome=UNKNOWN")
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url(f"{server.url}/console/sign-in?next=")
    expect(page.get_by_label("Token")).to_be_visible()
