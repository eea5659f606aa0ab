"""Backups, and what a restored store must not do."""

import json
import shutil
import stat
from contextlib import closing
from pathlib import Path

import pytest

import backstay
from backstay.client import open_backend
from backstay.control.backup import back_up
from backstay.control.verification import verify_ledger
from backstay.server.access import Access
from backstay.store import backups, open_store
from tests.faults.fleet import Fleet
from tests.support.project import AGENT, cases, failure, schema, wait_until
from tests.support.versions import ONE_STORE, OVER_HTTP, save

RECONCILED = ("resume", "--reconciled", "--reason", "I asked the provider")
KEYED = {"launch": {"key": "rerun:{case_ids}"}}


def lose_the_store(project):
    if project.database_url.startswith("postgres"):
        with closing(open_store(project.database_url)) as store:
            store.dialect.drop_schema()
    else:
        shutil.rmtree(Path(project.database_url).parent)


def copy_into_place(project, backup):
    lose_the_store(project)
    Path(project.database_url).parent.mkdir()
    shutil.copy(backup, project.database_url)


def launch(agent, run_id, case):
    with agent.run(run_id, again="replay") as run:
        return run.call("launch", cases(case))


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup.db"


def test_a_backup_under_load_is_whole_and_private(request, tmp_path, store_kind, backup):
    with Fleet(tmp_path, request.getfixturevalue("postgres") if store_kind == "postgres" else None) as fleet:
        sent = {request["key"] for request in list(fleet.provider.requests)}
        back_up(fleet.operator.context.store, backup, "a test")
        fleet.wait_for_traffic()
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert [path.name for path in tmp_path.iterdir() if "backup" in path.name] == ["backup.db"]
    with closing(open_backend(AGENT, str(backup))) as copy, copy.context.read() as tx:
        assert copy.call(verify_ledger).problems == []
        assert sent <= {key for (key,) in tx.rows("SELECT idempotency_key FROM intents")}


def test_a_restore_keeps_everything_and_halts_until_the_operator_says_so(project, provider, backup):
    project.ship()
    agent = project.connect()
    launch(agent, "before", "a \\ \t é🙂")
    save(agent, "saved", {"done": 2**70})
    head = project.json("ledger", "verify")["head"]
    project.cli("backup", backup)
    assert "never replaces" in project.cli("backup", backup, status=2).output
    assert "is in use" in project.cli("restore", backup, status=1).output
    launch(agent, "since", "b")
    tailed = json.loads(project.cli("ledger", "export").stdout.splitlines()[-1])["id"]

    lose_the_store(project)
    assert "is halted" in project.cli("restore", backup).output
    project.cli("ledger", "verify", "--head", head)
    assert "store_sealed" in project.cli("ledger", "export", "--after", tailed).output
    assert project.json("state", "show", "saved")["state"] == {"done": 2**70}
    assert "undone already" in project.cli("compensate", "--release", "r1", "--yes", status=1).output
    with project.connect().run("new") as run:
        assert "restored" in failure(run, "launch", cases("c")).reason
        project.cli("halt")
        assert "--reconciled" in project.cli("resume", status=1).output
        project.cli("resume", "--reconciled", status=2)
        project.cli(*RECONCILED)
        run.call("launch", cases("c"))
    assert launch(project.connect(), "before", "a \\ \t é🙂") == {"job": "job-1"}
    assert (len(provider.requests), provider.cancellations) == (3, [])
    project.ship("Evidence goes on from the restored ids.")
    project.cli("ledger", "verify")


def test_a_surviving_worker_clears_nothing_from_its_cache(project, provider, backup, store_kind):
    project.ship()
    agent = project.connect()
    with agent.run("held") as held:
        plan = held.plan("launch", cases("planned"))
        project.cli("backup", backup)
        assert plan.dispatch().outcome == "SUCCEEDED"
        project.cli("halt")
        project.cli("resume")
        held.call("launch", cases("caches the epoch"))
        lose_the_store(project)
        project.cli("restore", backup)
        project.cli(*RECONCILED)

        assert failure(held, "launch", cases("a")).outcome == "BLOCKED"
    with agent.run("held") as run:
        assert run.intent(plan.id).dispatch().outcome == "STALE"
    assert len(provider.requests) == 2


@ONE_STORE
def test_a_backup_copied_into_place_is_halted_and_repeats_no_epoch_or_release(project, provider, backup, monkeypatch):
    project.ship("One.")
    agent, epochs = project.connect(), set()
    project.cli("backup", backup)
    for prompt in ("Forgotten.", "Also r2."):
        copy_into_place(project, backup)
        assert project.json("status")["halted"]
        project.cli("resume", status=1)
        wait_until(lambda: project.sql("SELECT {now}")[0][0] > max(epochs, default=0) / 1e6 + 1)
        project.cli(*RECONCILED)
        assert project.ship(prompt) == "r2"
        epochs.add(project.json("status")["epoch"])
        with agent.run("night") as run:
            assert run.release.prompts["system"] == prompt
    assert len(epochs) == 2


def dispatch(project, run_id, case):
    with project.connect().run(run_id) as run:
        return run.plan("launch", cases(case)).dispatch()


def export(project, name="export.jsonl"):
    return project.write(name, project.cli("ledger", "export").stdout)


def test_an_export_shows_what_was_forgotten_and_those_runs_repeat_nothing(project, provider, backup):
    read = {"look": {"python": "cluster:launch", "schema": schema(), "effect": "read"}}
    project.ship(tools=read)
    project.ship("Worse.", tools=read)
    agent = project.connect()
    save(agent, "known", {})
    leaked, kept = (project.json("token", "create", "--role", "operator") for _ in range(2))
    project.cli("backup", backup)
    launch(agent, "known", "a")
    launch(agent, "forgotten", "b")
    with agent.run("reads") as run:
        run.call("look", cases("c"))
    project.cli("rollback", "--reason", "it got worse")
    project.cli("token", "revoke", leaked["id"])
    newer = project.root / "export.jsonl"
    newer.write_text(project.cli("ledger", "export").stdout, encoding="utf-8-sig", newline="\r\n")
    lose_the_store(project)

    forgotten = project.json("restore", backup, "--export", newer, "--export", newer)["forgotten"]
    assert [(effect["run"], effect["args"]) for effect in forgotten["effects"]] == [
        ("known", cases("a")),
        ("forgotten", cases("b")),
    ]
    assert [action["kind"] for action in forgotten["actions"]] == ["rolled_back", "token_revoked"]
    assert "rolled_back" in project.cli("restore", "--export", newer).output
    project.cli("restore", "--trust-token", leaked["id"], status=2)
    with closing(open_store(project.database_url)) as store:
        with pytest.raises(backstay.BackstayError, match="revoked"):
            Access(store, store).authenticate(kept["token"])
        project.cli("restore", "--trust-token", kept["id"])
        assert Access(store, store).authenticate(kept["token"]).id == kept["id"]

    project.cli(*RECONCILED)
    with pytest.raises(backstay.OutcomeError, match="forgotten some of its effects"):
        launch(project.connect(), "known", "a")
    with pytest.raises(backstay.Refused, match="cancelled"):
        launch(agent, "forgotten", "b")
    assert len(provider.requests) == 3
    project.cli("runs", "unblock", "known", "--reason", "a is done")
    launch(agent, "known", "d")


def test_forgotten_effects_hold_their_business_keys_and_are_undone_once(project, provider, backup):
    def call(run_id, case):
        with project.connect().run(run_id, tenant="acme") as run:
            return run.plan("launch", cases(case)).dispatch()

    project.ship(**KEYED)
    before = call("before", "before")
    with project.connect().run("planning", tenant="acme") as run:
        plan = run.plan("launch", cases("planned"))
        project.cli("backup", backup)
        plan.dispatch()
    provider.script.append("lose")
    sent = {case: call(case, case) for case in ("lost", "done", "undone", "freed", "private")}
    project.cli("compensate", before.intent_id, sent["undone"].intent_id, "--yes")
    project.cli("free", sent["freed"].intent_id, "--reason", "it may be sent again")
    project.ship("Later.", **KEYED)
    call("later", "later")
    exports = [export(project, "1.jsonl")]
    project.cli("ledger", "erase", "--run", "private", "--reason", "asked to")
    exports.append(export(project, "2.jsonl"))
    taking_in = ("--export", exports[0], "--export", exports[1])
    lose_the_store(project)

    effects = project.json("restore", backup, *taking_in)["forgotten"]["effects"]
    assert [effect["run"] for effect in effects if effect["left_out"]] == ["later"]
    project.create("Another r2.", **KEYED)
    assert "the store lacks r2" in project.cli("restore", *taking_in).output
    assert project.create("Later.", **KEYED) == "r3"
    assert [effect["left_out"] for effect in project.json("restore", *taking_in)["forgotten"]["effects"]] == [None]
    assert [effect["run"] for effect in project.effects("--release", "r3")] == ["later"]
    assert project.json("why", sent["private"].intent_id)["args"] is None
    assert [found["outcome"] for found in project.json("reconcile")] == ["SUCCEEDED"]
    project.cli(*RECONCILED)

    cases_sent = ("planned", "lost", "done", "private", "later", "freed", "undone", "before")
    again = {case: call(f"{case} again", case) for case in cases_sent}
    assert [case for case, result in again.items() if not result.replayed] == ["freed", "undone", "before"]
    assert again["done"].receipt == sent["done"].receipt
    project.cli("compensate", before.intent_id, sent["undone"].intent_id, sent["done"].intent_id, "--yes")
    assert [request["job"] for request in provider.cancellations] == ["job-5", "job-1", "job-4"]
    project.cli("ledger", "verify")


def test_an_export_settles_what_the_backup_knows_only_as_unknown(project, provider, backup):
    project.ship(launch=KEYED["launch"] | {"reconcile": None})
    provider.script.extend(["lose", "drop"])
    landed, dropped = (dispatch(project, case, case).intent_id for case in ("landed", "dropped"))
    project.cli("backup", backup)
    project.cli("resolve", landed, "--as", "SUCCEEDED", "--receipt", '{"job": "job-1"}', "--reason", "it is there")
    project.cli("resolve", dropped, "--as", "NOT_SENT", "--reason", "it is not")
    dispatch(project, "again", "dropped")
    newer = export(project)
    lose_the_store(project)

    assert project.json("restore", backup, "--export", newer)["agents"][0]["unknown"] == 0
    project.cli(*RECONCILED)
    project.cli("compensate", "--release", "r1", "--yes")
    assert [request["job"] for request in provider.cancellations] == ["job-3", "job-1"]
    project.cli("ledger", "verify")


@ONE_STORE
def test_an_effect_that_is_put_back_late_leaves_the_key_with_a_newer_one(project, provider, backup):
    project.ship(**KEYED)
    project.cli("backup", backup)
    project.ship("Worse.", **KEYED)
    dispatch(project, "worse", "a")
    project.cli("rollback", "--reason", "it got worse")
    project.cli("compensate", "--release", "r2", "--yes")
    dispatch(project, "mended", "a")
    newer = export(project)
    lose_the_store(project)

    project.cli("restore", backup, "--export", newer)
    project.create("Worse.", **KEYED)
    assert "2 effects back on the ledger" in project.cli("restore", "--export", newer).output
    project.cli(*RECONCILED)
    assert dispatch(project, "retry", "a").receipt == {"job": "job-2"}


@ONE_STORE
def test_what_was_closed_or_erased_since_the_backup_is_not_compensated(project, provider, backup):
    project.ship()
    known = dispatch(project, "known", "a").intent_id
    with project.connect().run("private") as run:
        plan = run.plan("launch", cases("a-private-case"))
        project.cli("backup", backup)
        plan.dispatch()
    project.cli("items", "close", known, dispatch(project, "forgotten", "b").intent_id, "--reason", "undone by hand")
    project.cli("ledger", "erase", plan.id, "--reason", "asked to")
    newer = export(project)
    lose_the_store(project)

    project.cli("restore", backup, "--export", newer)
    project.cli("restore", "--export", newer)
    project.cli(*RECONCILED)
    assert project.json("compensate", "--release", "r1")["counts"] == {"irreversible": 1, "closed": 2}
    events = project.cli("ledger", "export").stdout
    assert (events.count("undone by hand"), events.count("a-private-case")) == (2, 0)
    project.cli("ledger", "verify")


@ONE_STORE
def test_another_store_s_export_is_refused(project, provider, backup, monkeypatch, tmp_path):
    project.ship(**KEYED)
    project.cli("backup", backup)
    with monkeypatch.context() as patched:
        patched.setenv("BACKSTAY_URL", str(tmp_path / "staging.db"))
        project.ship(**KEYED)
        dispatch(project, "trial", "a")
        staging = export(project)
    lose_the_store(project)

    assert "another store" in project.cli("restore", backup, "--export", staging, status=2).output
    project.cli(*RECONCILED)
    assert not dispatch(project, "real", "a").replayed


@ONE_STORE
def test_a_release_id_that_an_earlier_restore_gave_out_again_is_not_mistaken(project, provider, backup):
    project.ship()
    project.cli("backup", backup)
    project.ship("Forgotten.")
    first = export(project, "first.jsonl")
    lose_the_store(project)
    project.cli("restore", backup)
    project.cli(*RECONCILED)
    assert project.ship("Also r2.") == "r2"
    project.cli("backup", later := backup.with_name("later.db"))
    dispatch(project, "night", "a")
    second = export(project, "second.jsonl")
    lose_the_store(project)

    project.cli("restore", later, "--export", first, "--export", second)
    assert [effect["release"] for effect in project.effects()] == ["r2"]


def test_a_database_restored_by_other_means_is_halted_in_place(project, provider):
    project.ship()
    provider.script.append("lose")
    with project.connect().run("night") as run:
        failure(run, "launch", cases("a"))
        assert project.json("restore", "--in-place")["agents"][0]["unknown"] == 1
    project.cli("resume", status=1)
    project.cli(*RECONCILED)
    project.cli("ledger", "verify")
    assert project.json("restore")["agents"] == []


@ONE_STORE
def test_a_damaged_or_interrupted_backup_leaves_nothing_behind(project, backup, monkeypatch):
    project.ship()
    project.cli("backup", backup)
    whole = backup.read_bytes()
    with monkeypatch.context() as patched:
        patched.setattr(backups, "copy", lambda *args: (_ for _ in ()).throw(KeyboardInterrupt))
        project.cli("backup", backup.with_name("second.db"), status=130)
    assert list(backup.parent.glob("*second*")) == []

    lose_the_store(project)
    for damaged in (whole[: len(whole) // 2], b"", b"not a database" * 100):
        backup.write_bytes(damaged)
        assert str(backup) in project.cli("restore", backup, status=2).output
    backup.write_bytes(whole)
    said = project.cli("restore", backup, "--export", project.write("cut.jsonl", '{"id": 1'), status=2).output
    assert "line 1" in said
    assert project.json("status")["halted"]


@OVER_HTTP
def test_no_token_allows_a_backup(project, backup):
    project.describe()
    assert "database's URL" in project.cli("backup", backup, status=2).output


@ONE_STORE
def test_a_worker_watches_the_files_of_the_release_that_has_the_id_now(project, provider, backup):
    project.ship("One.")
    project.cli("backup", backup)
    assert project.ship("With no data file.") == "r2"
    agent = project.connect()
    launch(agent, "before", "a")

    copy_into_place(project, backup)
    project.cli(*RECONCILED)
    project.write("config.json", "1")
    assert project.ship("With one.", files=["config.json"]) == "r2"
    with agent.run("after") as run:
        project.write("config.json", "2")
        assert "config.json was edited" in failure(run, "launch", cases("b")).reason
