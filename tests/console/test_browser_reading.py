"""In a real browser, the pages show the trouble, and can be read at any width."""

import pytest

from tests.console.conftest import on_sqlite
from tests.support.project import AGENT, cases, failure

HOSTILE = "</pre><img src=x onerror=alert(1)><script>alert(2)</script> pay \u202egro.live\u202c\u200b\x1b[2K\U000e0041"
PERSIAN = "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645 ok"
ORDINARY = [PERSIAN, "\U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f", "山田\u3000太郎", "Zoë"]
PARAGRAPH = " ".join(["Refund at most 50 dollars,", *(f"word{number}," for number in range(69))])
BROKEN_WORDS = r"""return [...document.querySelectorAll(arguments[0])].flatMap((cell) => {
    const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), range = new Range(), broken = [];
    while (texts.nextNode()) for (const word of texts.currentNode.data.matchAll(/\S+/g)) {
        range.setStart(texts.currentNode, word.index);
        range.setEnd(texts.currentNode, word.index + word[0].length);
        if (range.getClientRects().length > 1) broken.push(word[0]);
    }
    return broken;
})"""


def test_the_overview_leads_to_what_a_release_did_for_one_customer_and_to_undoing_it(project, provider, page):
    project.ship()
    project.set_policy(budgets=[{"tool": "launch", "calls": 3, "per": "tenant"}])
    with project.connect().run("before", tenant="other") as run:
        run.call("launch", cases("c-0"))
    project.ship("Second.")
    with project.connect().run("ticket/7", tenant="acme") as run:
        for number in range(3):
            run.call("launch", cases(f"order-471{number}"))
        failure(run, "launch", cases("one too many"))

    page.sign_in("operator")
    assert page.has("No room for 1 call", "#budgets")
    assert page.has("launch 4, and 1 blocked", "#writes")
    assert len(page.all("#writes .marker")) == 2
    assert page.has("writes a run 3.00 1.00", "#health")

    page.open("/runs").fill("[name=text]", "ORDER-4711")
    page.fill("[name=since]", "yesterday")
    page.press("Search")
    assert (page.has("is not a time", "[role=alert]"), page.has("No run matches")) == (True, False)
    page.fill("[name=since]", "1d")
    page.press("Search")
    assert page.has("They don't update", "#searched")
    assert page.text("tbody .lead") == ["ticket/7"]
    page.press("ticket/7")
    assert [page.has(words, "#story") for words in ("Turn 1", "order-4712", "budget", "c-0")] == [True] * 3 + [False]

    page.open("/rollback").submit("Roll back to r1", "it launches too much")
    assert page.open("/../../agents").has("not all that it did is undone", f"#agent-{AGENT}")
    assert page.open().has("3 of 3 effects still stand", "#standing-r2")
    page.press("See what stands")
    page.submit("Start undoing", "wrong jobs")
    page.wait_for("Finished", "#job")
    assert (page.text("#counts h2"), len(provider.cancellations)) == (["0 of 3 effects still stand"], 3)
    assert page.open().all("#standing-r2") == []


@on_sqlite
@pytest.mark.parametrize("comes_second", [False, True])
def test_a_changed_release_leads_the_overview_until_someone_accepts_it(project, page, comes_second):
    for prompt, calls in (("First.", 1), ("Second.", 6)):
        project.ship(prompt)
        agent = project.connect()
        for number in range(30):
            with agent.run(f"{prompt}{number}") as run:
                for call in range(calls):
                    run.call("launch", cases(f"{prompt}{number}-{call}"))
    project.cli("health")
    assert page.sign_in("operator").has("writes a turn 6 1", "#verdict-r2")
    assert not page.has("--reason")
    page.resize(360)
    assert page.run(BROKEN_WORDS, ".compared :is(td, thead th)") == []
    page.stop_updates()
    if comes_second:
        project.cli("accept", "r2", "--reason", "as planned")
    page.submit("Accept", "it works in batches now")
    assert page.has("was already accepted by" if comes_second else "You accepted")
    assert project.json("status")["active_verdict"]["verdict"] != "changed"


@on_sqlite
def test_the_list_of_agents_shows_each_ones_state_and_the_bar_switches(project, page):
    project.ship()
    project.create(agent="billing")
    project.cli("halt", "--reason", "double refunds")
    page.sign_in("viewer", all_agents=True).click("#agents summary")
    page.press("All agents, with their state")
    assert page.has("double refunds", "#agent-billing")
    assert page.has("r1 active", f"#agent-{AGENT}")
    project.cli("halt", "--agent", AGENT, "--reason", "see `backstay effects`")
    page.poll()
    assert page.text(f"#agent-{AGENT} code") == [f"backstay --agent {AGENT} effects"]
    page.press("billing")
    assert page.has("double refunds", "#halted")
    assert page.open("/../billing/effects/none").has("billing has no", "[role=alert]")


@on_sqlite
def test_imported_evidence_says_where_it_was_made_and_who_brought_it(project, page, monkeypatch, tmp_path):
    with monkeypatch.context() as staging:
        staging.setenv("BACKSTAY_URL", str(tmp_path / "staging.db"))
        staging.setenv("BACKSTAY_ACTOR", "ci")
        project.record_eval(project.create())
        project.cli("release", "export", "r1", tmp_path / "exported", "--source", "<i>staging</i>")
    monkeypatch.setenv("BACKSTAY_ACTOR", "deployer")
    project.cli("release", "import", tmp_path / "exported")
    page.sign_in("viewer", "/releases/r1")
    assert page.has("Made in <i>staging</i> by ci", "#evidence")
    assert page.has("Imported by deployer", "#evidence")


@on_sqlite
def test_a_viewer_sees_the_gates_that_an_operator_sees(project, page):
    project.ship()
    project.record_eval(project.create("A candidate."))
    gates = page.sign_in("operator", "/releases/r2").text("#promote .checks li")
    assert any(text.startswith("probe failed") for text in map(str.strip, gates))
    assert page.sign_in("viewer", "/releases/r2").text("#promote .checks li") == gates
    assert (page.has("but a gate refuses it", "#standing"), page.all("#promotion")) == (True, [])


@on_sqlite
def test_text_is_readable_and_only_what_could_deceive_raises_an_alarm(project, page):
    project.ship(PARAGRAPH + HOSTILE, launch={"approval": True})
    project.create(PARAGRAPH.replace("50", "500", 1) + HOSTILE, launch={"approval": True})
    with project.connect().run("<i>run</i>" + "r" * 60, tenant="t" * 60) as run:
        hostile, ordinary, lookalike = (
            failure(run, "launch", cases(*texts)).intent_id
            for texts in ([HOSTILE, "x" * 300], [*ORDINARY, "Dear Ann,\r\nThanks."], ["pay@ex\u0430mple.com"])
        )
    assert page.sign_in("approver", "/releases/r2").text(".diff em") == ["50", "500"]

    shown = page.open(f"/effects/{hostile}").text("#exact")[0]
    assert "<script>alert(2)</script> pay ⟦U+202E⟧gro.live⟦U+202C⟧⟦U+200B⟧\\u001b[2K⟦U+E0041⟧" in shown
    assert ("x" * 300 in shown, page.has("draw nothing", "#odd")) == (True, True)
    assert page.open(f"/effects/{lookalike}").has("can look the same", "#odd")
    shown = page.open(f"/effects/{ordinary}").text("#exact")[0]
    assert all(text in shown for text in (*ORDINARY, "Dear Ann,\nThanks."))
    assert page.all("#odd, .unseen") == []
    assert page.run("return getComputedStyle(arguments[0]).direction", page.find("#exact .string bdi")) == "rtl"
    note = "A long note. " * 30 + "The end."
    page.submit("Approve", note)
    assert page.has(note, "#events")

    overlapping = """return [...document.querySelectorAll(".rows :is(th, td):not(.clip), .card")]
        .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.innerText)"""
    paths = ["", "/approvals", "/runs", "/effects", f"/effects/{hostile}", "/releases/r2", "/rollback"]
    paths += ["/releases", "/unknown", "/items", "/compensation?release=r1"]
    for path in (*paths, f"/run?id=<i>run</i>{'r' * 60}", "/compare?before=r1&after=r2"):
        page.open(path)
        assert page.all("main :is(img, script, i)") == [], path
        assert not set("\u202e\u200b\x1b\U000e0041") & set(page.driver.page_source), path
        for width in (360, 820, 1400):
            page.resize(width)
            assert page.run("return document.documentElement.scrollWidth <= innerWidth"), (path, width)
            assert page.run(overlapping) == [], (path, width)
