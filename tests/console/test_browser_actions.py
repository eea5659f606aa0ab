"""In a real browser, an action does what its page showed, once, and says truly how it went."""

import time
from contextlib import suppress

import pytest
from selenium.webdriver import ActionChains, Keys

from backstay.server.console import web
from tests.console.conftest import on_sqlite
from tests.support.project import AGENT, cases, failure
from tests.support.shipping import promote


def active(project):
    return project.json("status")["active"]


def candidate(project, prompt="A candidate.", *, evaluated=True):
    release = project.create(prompt)
    project.cli("promote", release, "--dry-run", "--waive", "probe", "--waive", "eval")
    if evaluated:
        project.record_eval(release)
    return release


def waiting_calls(project, count):
    with project.connect().run("a") as run:
        return [failure(run, "launch", cases(f"c-{number}")).intent_id for number in range(count)]


def unknown_effect(project, provider):
    provider.script.append("lose")
    with project.connect().run("lost") as run:
        effect = failure(run, "launch", cases("lost")).intent_id
    project.sql("UPDATE intents SET timeout = 3600")  # It could still land, however slowly the test goes.
    return effect


@pytest.fixture
def send_twice(page, monkeypatch):
    """Sends a form again while the first answer is on its way, as a double click does."""
    sent, once = [], web.once

    def slowly(*arguments):
        sent.append(done := once(*arguments))
        give_up_at = time.monotonic() + 20
        while len(sent) % 2 and time.monotonic() < give_up_at:
            time.sleep(0.02)
        return done

    def send_twice(words, reason):
        monkeypatch.setattr(web, "once", slowly)
        script = """const [button, reason] = arguments;
            button.form.elements.reason.value = reason;
            fetch(button.form.action, {method: "POST", body: new URLSearchParams(new FormData(button.form)),
                keepalive: true, redirect: "manual"}).catch(() => {});
            setTimeout(() => button.form.requestSubmit(button), 200);"""
        page.and_load(lambda: page.run(script, page.control(words), reason))
        assert (len(sent) % 2, sent[-1]) == (0, sent[-2])

    return send_twice


def test_a_form_that_is_sent_twice_acts_once_and_reports_its_success(project, provider, page, send_twice):
    project.ship()
    project.ship("Second.")
    candidate(project)
    page.sign_in("operator", "/releases/r3").click("[value=probe]")
    send_twice("Promote r3", "reviewed")
    page.wait_for("r3 is active", "#notice")

    effect = unknown_effect(project, provider)
    page.open("/rollback")
    send_twice("Roll back to r2", "it is worse")
    page.wait_for("Rolled back: r2 is active", "#notice")
    assert active(project) == "r2"
    assert page.open("/rollback").has("The plan below would go back a second step", "#already")

    page.open(f"/effects/{effect}").click(".by-hand summary")
    page.click("[value=SUCCEEDED]")
    send_twice("Settle it", "in the provider's log")
    page.wait_for("Settled as SUCCEEDED", "#notice")


@on_sqlite
def test_whoever_comes_second_is_told_who_came_first(project, page):
    project.ship(launch={"approval": True})
    [effect] = waiting_calls(project, 1)
    page.sign_in("operator", f"/effects/{effect}").fill("#decide [name=reason]", "my own note")
    project.cli("approve", effect, "--reason", "checked the cases")
    approver = project.effects()[0]["approver"]
    page.press("Approve")
    for words in (f"already approved by {approver}", "checked the cases", "not been sent yet", "my own note"):
        assert page.has(words, "[role=alert]")

    project.ship("Second.")
    page.open("/rollback")
    project.cli("rollback", "--reason", "from a terminal")
    page.submit("Roll back to r1", "from the page")
    assert page.has("Already rolled back to r1", "#notice")
    assert page.has("What still stands of r2")
    assert not page.open("/rollback").has("revoked", "#nowhere")
    page.press("See what still stands of r2, and undo it")


@on_sqlite
def test_a_second_withdrawal_settlement_close_or_resume_names_the_first(project, provider, page, monkeypatch):
    def come_second(path, button, *command):
        page.open(path).stop_updates()
        project.cli(*command, "--reason", "theirs")
        for choice in page.all("[value=SUCCEEDED]"):
            page.click(choice)
        page.submit(button, "mine")
        assert page.has("by first: “theirs”", "[role=alert]"), page.text("main")
        assert page.has("Your note was not recorded: “mine”", "[role=alert]")

    monkeypatch.setenv("BACKSTAY_ACTOR", "first")
    project.ship(launch={"approval": True})
    [effect] = waiting_calls(project, 1)
    project.cli("approve", effect)
    page.sign_in("operator")
    come_second(f"/effects/{effect}", "Withdraw the approval", "withdraw", effect)

    project.ship("Second.", launch={"compensate": None, "reconcile": None})
    effect = unknown_effect(project, provider)
    project.sql("UPDATE intents SET returned_at = 1")
    come_second("/unknown", "Settle ticked", "resolve", effect, "--as", "SUCCEEDED")
    project.cli("compensate", effect, "--yes")
    come_second("/items", "Close ticked", "items", "close", effect)

    project.cli("halt")
    page.open().stop_updates()
    project.cli("resume")
    page.click("#resume summary")
    page.press("Resume writes")
    assert page.has("resumed already, by first", "#notice")


@on_sqlite
@pytest.mark.parametrize("comes_second", [False, True])
def test_a_run_is_unblocked_unparked_and_cancelled_from_its_page(project, page, monkeypatch, comes_second):
    def act(run, button, command):
        page.open(f"/run?id={run}").stop_updates()
        if comes_second:
            project.cli("runs", command, run, "--reason", "theirs")
        page.submit(button, "mine")
        assert page.has("by first: “theirs”", "[role=alert]") if comes_second else page.all("#notice")
        assert page.has("theirs" if comes_second else "mine", "#happened")
        assert not page.has(button)

    monkeypatch.setenv("BACKSTAY_ACTOR", "first")
    project.ship()
    project.cli("state", "snapshot")
    agent = project.connect()
    with suppress(RuntimeError), agent.run("held") as run:
        run.save({"done": 1})
        run.call("launch", cases("a"))
        raise RuntimeError
    project.cli("state", "restore", "--reason", "bad state")
    agent.submit("parked", {})
    project.cli("runs", "park", "parked", "--reason", "not now")

    page.sign_in("operator").press("See the run")
    assert (page.has("restored to s1", "#held"), page.has("--reason")) == (True, False)
    act("held", "Let it write again", "unblock")
    assert project.json("status")["blocked_runs"] == []
    act("parked", "Unpark the run", "unpark")
    assert project.run_status("parked") == "REPLAN_REQUIRED"
    act("parked", "Cancel the run", "cancel")
    assert project.run_status("parked") == "CANCELLED"


@on_sqlite
def test_nothing_is_done_on_the_strength_of_what_is_no_longer_so(project, page):
    project.ship()
    candidate(project, evaluated=False)
    page.sign_in("operator", "/releases/r2")
    project.record_eval("r2", passing=False)
    for gate in ("eval", "probe"):
        page.click(f"[value={gate}]")
    page.submit("Promote r2", "it has no eval yet")
    assert page.has("The evidence changed", "[role=alert]")
    assert page.has("reruns", "#evidence")
    assert (active(project), page.all("[name=waive]:checked")) == ("r1", [])

    project.record_eval("r2")
    promote(project, "r2", "--percent", 5)
    page.open("/releases/r2").click("[value=probe]")
    project.cli("rollback", "--reason", "elsewhere")
    page.submit("Promote r2", "it looks fine")
    assert (page.has("nothing was promoted", "[role=alert]"), active(project)) == (True, "r1")

    project.ship("Third.")
    project.connect().submit("queued", {})
    page.open("/rollback")
    for mode in ("cancel", "replan"):
        page.click(f"[value={mode}]")
        page.press("Plan again")
    page.driver.back()
    page.until(lambda: page.find("[name=in_flight]:checked").get_attribute("value") == "cancel")
    page.wait_for("Unfinished runs: cancel", "#confirm")

    project.cli("halt", "--reason", "the first")
    page.open().click("#resume summary")
    page.fill("#resume [name=reason]", "that is over")
    page.stop_updates()
    project.cli("halt", "--reason", "the second")
    page.press("Resume writes")
    assert (page.has("another halt", "[role=alert]"), project.json("status")["halted"]) == (True, True)


@on_sqlite
def test_consequences_are_said_first(project, page):
    project.ship()
    promote(project, candidate(project), "--tenant", "acme", "--percent", 5)
    candidate(project, "Another.")
    assert page.sign_in("operator", "/releases/r3").has("This ends the canary r2", "#promotion")

    page.open("/releases/r2").click("[value=canary]")
    assert page.has("and keep tenants acme", "#promotion")
    page.fill("[name=ramp]", "20")
    page.click("[value=probe]")
    page.submit("Promote r2", "wider")
    scope = project.json("status")["scope"]
    assert (scope["percent"], scope["tenants"]) == (20, ["acme"])

    project.sql("INSERT INTO console_jobs VALUES (:agent, 'r1', 'job', 'someone', 'running', NULL, 1e12)")
    page.open("/releases").click("#halt summary")
    assert page.has("The undo of r1 goes on during a halt", "#halt")
    page.stop_updates()
    project.cli("halt", "--reason", "refunds are doubled")
    page.press("Halt all writes")
    assert page.has("halted already", "#notice")
    assert page.has("refunds are doubled", "#halted")
    assert page.has("The undo of r1 goes on", "#halted")


@on_sqlite
def test_a_notice_goes_once_it_is_untrue_and_counts_are_true(project, page):
    project.ship(launch={"approval": True})
    [effect] = waiting_calls(project, 1)
    page.sign_in("operator").click("#halt summary")
    page.press("Halt all writes")
    page.poll()
    assert page.has("No new write will be sent")
    project.cli("resume")
    page.poll()
    assert not page.has("No new write will be sent")

    page.open(f"/effects/{effect}").press("Approve")
    page.poll()
    assert page.has("It is sent when")
    project.cli("runs", "cancel", "a")
    page.poll()
    assert not page.has("It is sent when")

    project.ship("Second.")
    with project.connect().run("b") as run:
        for number in range(3):
            run.call("launch", cases(f"d-{number}"))
    first, *rest = (each["id"] for each in project.effects("--run", "b"))
    project.cli("items", "close", first, "--reason", "we keep this one")
    project.cli("compensate", *rest, "--yes")
    assert page.open("/compensation?release=r2").text("#counts h2") == ["1 of 3 effects still stands"]
    assert len(page.open(f"/effects?run=b&older={first}").all("tbody tr")) == 3


def test_an_inbox_leads_from_one_decision_to_the_next_and_holds_still(project, provider, page):
    project.ship(launch={"approval": True})
    effects = waiting_calls(project, 6)
    page.sign_in("approver").press("Review")
    places = [row.location for row in page.all("[data-row]")]
    project.cli("reject", effects[0])
    page.poll()
    assert [row.location for row in page.all("[data-row]")] == places
    assert [row.get_attribute("id") for row in page.all(".gone-by")] == [f"waiting-{effects[0]}"]

    page.and_load(lambda: page.click(f"#waiting-{effects[1]} .button"))
    page.find("#decide [name=reason]").send_keys("fine", Keys.ENTER)
    assert project.outcomes()[1] == "AWAITING_APPROVAL"
    page.run("arguments[0].scrollIntoView({block: 'center'})", page.control("Approve"))
    page.and_load(ActionChains(page.driver).double_click(page.control("Approve")).perform)
    assert effects[2] in page.driver.current_url
    page.press("See that call.")
    page.press("Withdraw the approval")
    assert project.outcomes() == ["BLOCKED", *["AWAITING_APPROVAL"] * 5]

    page.open("/approvals").click("[data-all]")
    page.click(f"[value='{effects[1]}']")
    page.stop_updates()
    project.cli("reject", effects[5])
    page.press("Approve ticked")
    assert page.has("You approved 3 calls. 1 no longer awaited a decision", "#notice")
    assert project.outcomes() == ["BLOCKED", "AWAITING_APPROVAL", *["AUTHORIZED"] * 3, "BLOCKED"]
    assert provider.jobs == []


@on_sqlite
def test_an_unknown_effect_offers_only_what_can_work(project, provider, page):
    project.ship(launch={"reconcile": None})
    effect = unknown_effect(project, provider)
    page.sign_in("operator", f"/effects/{effect}")
    assert page.has("Wait: it could still land", "#settle")
    assert page.has("launch has no reconciler", "#settle")
    assert page.all("#reconcile, [value=NOT_SENT]") == []
    assert not page.has("Settle it")
    assert (page.has("no clear answer", "#events"), page.has("settled", "#events .lead")) == (True, False)
    assert page.has("POST", "#seen")
    assert page.open("/unknown").has("launch has no reconciler")
    assert (page.has("Ask the provider"), page.has("Settle ticked")) == (False, False)

    project.sql("UPDATE intents SET returned_at = 1")
    page.poll()
    assert not page.has("could still land")
    page.open("/unknown").click("[value=NOT_SENT]")
    page.submit("Settle ticked", "not in its log")
    assert (page.has("No effect is unknown"), project.outcomes()) == (True, ["NOT_SENT"])


@on_sqlite
def test_a_refusal_has_words_for_a_form_whole_commands_and_an_address_to_share(project, page):
    project.ship()
    project.create("No evidence.")
    page.sign_in("operator", "/releases/r2").click("[value=eval]")
    page.submit("Promote r2", "  ")
    assert page.has("A reason is needed", "[role=alert]")
    assert not page.has("--reason")
    assert page.driver.current_url == f"{page.home}/releases/r2"
    commands = [text for text in page.text("code") if text.startswith("backstay")]
    assert f"backstay --agent {AGENT} validate r2" in commands
    assert all(text.startswith(f"backstay --agent {AGENT} ") for text in commands)
    project.describe(agent="another")
    project.cli("--agent", AGENT, "validate", "r2")
    assert page.open("/releases/r2/promote").text("h1") == ["r2"]

    page.open("/rollback")
    project.cli("halt", "--agent", AGENT)
    page.poll()
    page.click("#resume summary")
    page.press("Resume writes")
    assert page.driver.current_url == f"{page.home}/rollback"
