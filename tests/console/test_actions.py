"""Forms, as a browser with no script posts them."""

import re
from contextlib import suppress

import pytest

from backstay.control.releases import list_releases
from backstay.core.errors import Refused
from backstay.engine.releases import get_bundle
from backstay.manifest.diff import ComponentChange
from backstay.server.console.release_code import PromotedCode
from backstay.server.console.side_by_side import MOST_ROWS, tables
from backstay.server.console.visit import PAGE
from tests.console.conftest import Visitor
from tests.support.project import AGENT, cases, failure, wait_until
from tests.support.server import ServerThread

on_sqlite = pytest.mark.parametrize("store_kind", ["sqlite"])

READER = """
    def read(state):
        return state["done"]
"""
WAITS_TO_CANCEL = """
    import pathlib, time
    import cluster

    def cancel(effect):
        while cluster._post("/find", {{"key": effect.idempotency_key}})["job"] != {first!r}:
            if pathlib.Path({gate!r}).exists():
                break
            time.sleep(0.02)
        return cluster.cancel(effect)
"""
LOSES_ITS_ANSWER = """
    import os
    import backstay

    def cancel(effect):
        raise ConnectionResetError

    def find(effect):
        return backstay.Found({"asked": os.environ["PROVIDER_IS_BACK"]})
"""


def active(project):
    return project.json("status")["active"]


@on_sqlite
def test_a_rollback_applies_the_plan_that_was_shown_or_shows_the_new_one(project, visitor):
    project.ship()
    project.ship("Second.")
    operator = visitor("operator")
    shown = operator.page("/rollback")
    project.ship("Third.")
    again = operator.submit(shown, "confirm", reason="r2 is bad")
    assert (again.status_code, active(project)) == (409, "r3")
    assert all(text in again.text for text in ("plan changed", "Roll back from r3 to r2", 'value="r2 is bad"'))

    cancelling = operator.page("/rollback?in_flight=cancel")
    project.connect().submit("queued meanwhile", {})
    assert operator.submit(cancelling, "confirm", reason="x").status_code == 409

    assert "Rolled back: r2 is active" in operator.submit(again, "confirm", reason="r3 is bad").text
    # A second click, or a second operator with the same page, goes no step further.
    assert "Rolled back: r2 is active" in operator.submit(again, "confirm", reason="r3 is bad").text
    assert "Already rolled back to r2" in operator.submit(again, "confirm", reason="in other words").text
    assert active(project) == "r2"


@on_sqlite
def test_a_rollback_runs_the_targets_reader_and_parks_nothing_unannounced(project, visitor):
    project.write("reading.py", READER)
    project.ship(contract={"state": {"writes": 1, "reader": "reading:read"}})
    project.ship("Second.")
    with suppress(KeyError), project.connect().run("renamed") as run:
        run.save({"finished": 2})
        raise KeyError
    operator = visitor("operator")
    shown, parking = operator.page("/rollback"), operator.page("/rollback?park=on")
    assert operator.submit(parking, "confirm", reason="x").status_code == 409
    refused = operator.submit(shown, "confirm", reason="x")
    assert (refused.status_code, active(project), "run renamed" in refused.text) == (409, "r2", True)

    done = operator.submit(operator.page("/rollback?park=on"), "confirm", reason="x")
    assert "1 run parked" in done.text
    assert (active(project), project.run_status("renamed")) == ("r1", "PARKED")


@on_sqlite
def test_state_outside_backstay_is_judged_by_the_rehearsal_on_record_and_never_on_the_server(project, visitor):
    project.write("checking.py", "def opens(path):\n    assert path.read_text() == 'old', 'it has been migrated'\n")
    project.write("migrated.txt", "new")
    state = project.write("../state.txt", "old")
    check = {"python": "checking:opens", "path": str(state), "known_bad": "migrated.txt"}
    project.ship(contract={"checks": {"profile": check}})
    project.ship("Second.")
    operator = visitor("operator")
    state.write_text("new")
    project.cli("rehearse", "r1", status=1)
    state.unlink()
    assert operator.act("/rollback/rehearse").status_code == 409
    plan = operator.page("/rollback").text
    assert ("it has been migrated" in plan, 'id="confirm"' in plan) == (True, False)


@on_sqlite
def test_a_promotion_is_of_what_was_reviewed_and_no_candidates_code_is_handed_out(project, server, visitor):
    project.ship()
    project.record_eval(project.create("A candidate."))
    project.cli("validate", "r2")
    operator = visitor("operator")
    shown = operator.page("/releases/r2")
    form = {"waive": "probe", "reason": "x", "to": "canary", "ramp": "5%, 25%, 100%"}
    project.ship("Shipped meanwhile.")
    again = operator.submit(shown, "promotion", **form)
    assert "The live releases changed after r2 was reviewed" in again.text

    access = server.server.access
    backend = access.backend(access.authenticate(server.token("operator")), AGENT)
    assert PromotedCode(backend, allowed=True).call(get_bundle, "r1").spec.agent == AGENT
    for release, allowed in (("r2", True), (backend.call(list_releases)[1].digest, True), ("r1", False)):
        with pytest.raises(Refused, match="code"):
            PromotedCode(backend, allowed=allowed).call(get_bundle, release)

    assert operator.submit(again, "promotion", **form | {"ramp": "nan"}).status_code == 400
    assert "r2 is the canary, on 5% of runs, then 25%, then 100%" in operator.submit(again, "promotion", **form).text
    assert "Roll back from r2 to r3" in operator.page("/rollback").text


def test_compensation_goes_on_in_the_background_and_any_replica_shows_and_stops_it(
    project, provider, visitor, tmp_path
):
    gate = tmp_path / "gate"
    project.write("waiting.py", WAITS_TO_CANCEL.format(first="job-4", gate=str(gate)))
    project.ship(launch={"compensate": "waiting:cancel"})
    with project.connect().run("a") as run:
        assert [run.call("launch", cases(f"c-{number}")) for number in range(4)][-1]["job"] == "job-4"
    operator, path = visitor("operator"), "/compensation?release=r1"
    shown = operator.page(path)
    for _ in range(2):
        operator.submit(shown, "start", reason="wrong jobs")

    replica = ServerThread(project.database_url)
    try:
        with Visitor(replica.url) as elsewhere:
            elsewhere.cookies = operator.cookies
            wait_until(lambda: all(text in elsewhere.page(path).text for text in ("1 undone", "1 being undone")))
            assert "Stopping after the one in flight" in elsewhere.submit(elsewhere.page(path), "stop").text
    finally:
        gate.touch()
        replica.close()
    wait_until(lambda: "Stopped." in operator.page(path).text)
    assert len(provider.cancellations) == 2

    project.sql("UPDATE console_jobs SET state = 'running', held_until = 1")
    assert "Interrupted" in operator.page(path).text
    operator.submit(operator.page(path), "start", reason="the rest")
    wait_until(lambda: "Finished." in operator.page(path).text)
    assert len(provider.cancellations) == 4
    assert len(project.sql("SELECT id FROM events WHERE kind = 'compensation_started'")) == 2


@on_sqlite
def test_unknowns_are_settled_calls_rejected_and_open_items_closed(project, provider, server, visitor):
    asks = {"python": "cluster:launch", "schema": {"type": "object"}, "approval": True}
    project.ship(launch={"compensate": None}, tools={"asks": asks})
    agent, unknown = project.connect(), []
    for name in "ab":
        provider.script.append("lose")
        with agent.run(name) as run:
            unknown.append(failure(run, "launch", cases(name)).intent_id)
            waiting = failure(run, "asks", {"name": name}).intent_id
    operator = visitor("operator")
    assert "Rejected by approver#" in re.sub(
        "<.*?>", "", visitor("approver").act(f"/effects/{waiting}/decide", decision="reject").text
    )

    console = server.server.console
    console.runs_code = False
    assert operator.act(f"/effects/{unknown[0]}/reconcile").status_code == 409
    console.runs_code = True
    assert "settled it as SUCCEEDED" in operator.act(f"/effects/{unknown[0]}/reconcile").text

    page, fields = operator.page(f"/effects/{unknown[1]}"), {"outcome": "SUCCEEDED", "reason": "saw it"}
    for receipt in ("{job", "[" * 5000):
        assert operator.submit(page, "resolve", receipt=receipt, **fields).status_code == 400
    assert (
        "9223372036854775807" in operator.submit(page, "resolve", receipt='{"job": 9223372036854775807}', **fields).text
    )

    path = f"/compensation?effect={unknown[1]}"
    operator.submit(operator.page(path), "start", reason="a mistake")
    wait_until(lambda: unknown[1] in operator.page("/items").text)
    operator.submit(operator.page(f"/effects/{unknown[1]}"), "close", reason="phoned them")
    assert "No item is open" in operator.page("/items").text


@on_sqlite
def test_the_provider_can_be_asked_about_a_compensation(project, visitor, monkeypatch):
    project.write("losing.py", LOSES_ITS_ANSWER)
    project.ship(launch={"compensate": "losing:cancel", "reconcile_compensation": "losing:find"})
    with project.connect().run("a") as run:
        run.call("launch", cases("c-1"))
    project.json("compensate", "--release", "r1", "--yes", status=1)
    [unknown] = project.effects("--outcome", "UNKNOWN")
    monkeypatch.setenv("PROVIDER_IS_BACK", "1")
    operator = visitor("operator")
    assert "settled it as SUCCEEDED" in operator.submit(operator.page(f"/effects/{unknown['id']}"), "reconcile").text


def test_paging_reaches_every_effect_once_in_both_directions(project, visitor):
    project.ship()
    agent = project.connect()
    with agent.run("another") as run:
        run.plan("launch", cases("other"))
    with agent.run("a&b") as run:
        for number in range(2 * PAGE + 1):
            run.plan("launch", cases(f"c-{number}"))
    viewer = visitor("viewer")

    def walk(page, direction):
        pages = [page]
        while link := re.search(f'id="{direction}" href="(.*?)"', pages[-1].text):
            pages.append(viewer.get(link[1].replace("&amp;", "&")))
        return pages[-1], [re.findall(r'id="effect-(\w+)"', each.text) for each in pages]

    last, older = walk(viewer.page("/effects?run=a%26b"), "older")
    assert [len(ids) for ids in older] == [PAGE, PAGE, 1]
    every = sorted((effect["id"] for effect in project.effects() if effect["run"] == "a&b"), reverse=True)
    assert [effect_id for ids in older for effect_id in ids][:100] == every[:100]
    assert walk(last, "newer")[1] == older[::-1]


def test_a_diff_takes_no_line_of_content_for_a_header_and_says_when_it_is_cut():
    lines = ["--- a/p", "+++ b/p", "@@ -1,2 +1,2 @@", "--- a/gone", "+++ b/come", " @@ -1 +1 @@"]
    long = ["--- /dev/null", "+++ b/q", f"@@ -0,0 +1,{MOST_ROWS} @@", *["+x"] * MOST_ROWS]
    cut, whole = tables([ComponentChange("q", "added", long), ComponentChange("p", "changed", lines)])
    texts = [["".join(text for text, _ in side.parts) for side in (row.before, row.after)] for row in whole.rows]
    assert texts == [["-- a/gone", "++ b/come"], ["@@ -1 +1 @@"] * 2]
    assert (cut.is_cut, whole.is_cut) == (True, False)
