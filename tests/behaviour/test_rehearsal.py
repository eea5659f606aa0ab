"""Running a release's own code on copies of what is really there."""

import sqlite3
import sys
from contextlib import closing

from backstay.control import promotion
from tests.support.project import CASES, cases, schema
from tests.support.shipping import promote
from tests.support.versions import BOTH_STORES, ONE_STORE, READER, active, save

WORSE = ("--reason", "it got worse")
THREADS = """
    import sqlite3

    def check(path):
        database = sqlite3.connect(path)
        names = [name for (name,) in database.execute("SELECT name FROM threads WHERE form > 1")]
        database.execute("DELETE FROM threads")
        database.commit()
        if names:
            raise ValueError(f"thread {names[0]} has a newer form")

    def lenient(path):
        pass
"""


def refused_promotion(project, **manifest):
    release = project.create("A candidate.", **manifest)
    project.record_eval(release)
    return project.cli("promote", release, "--waive", "probe", "--waive", "workers", *WORSE, status=1).output


@BOTH_STORES
def test_d8_the_older_runtime_rejects_a_migrated_config(project):
    project.write(
        "doctor.py",
        """
        import json, pathlib, sys
        config = pathlib.Path("state/config.json")
        unknown = set(json.loads(config.read_text())) - {"model"} if config.exists() else ()
        sys.exit(f"unknown keys: {', '.join(sorted(unknown))}" if unknown else 0)
        """,
    )
    old = {"runtime": {"check": [sys.executable, "doctor.py"]}, "files": ["doctor.py"]}
    project.ship(**old, environment={"state_path": "state"})
    project.ship("Newer.")
    project.write("state/config.json", {"model": "m", "agents": [], "gateway": {}})
    assert "unknown keys: agents, gateway" in project.cli("rollback", *WORSE, status=1).output
    project.write("state/config.json", {"model": "m"})
    project.cli("rollback", *WORSE)


@BOTH_STORES
def test_d10_a_candidate_that_fails_on_saved_threads_is_not_promoted(project):
    project.ship()
    save(project.connect(), "thread-1", {"finished": []}, finish=True)
    project.write("reading.py", READER)
    said = refused_promotion(project, contract={"state": {"reader": "reading:read"}})
    assert "run thread-1" in said
    assert "KeyError" in said
    assert active(project) == "r1"
    assert project.json("runs", "park", "--unreadable-by", "r2", *WORSE) == {"count": 1}
    project.cli("promote", "r2", "--waive", "probe", "--waive", "workers", *WORSE)


@ONE_STORE
def test_promotion_warns_of_state_that_the_predecessor_could_not_read(project):
    project.ship(contract={"state": {"schema": schema({"done": {"type": "integer"}}, [])}})
    release = project.create(contract={"state": {"schema": schema({"done": {"type": ["integer", "null"]}}, [])}})
    project.record_eval(release)
    said = project.cli("promote", release, "--waive", "probe", *WORSE).output
    assert 'r1 can\'t read, such as {"done":null}' in said


@ONE_STORE
def test_an_outside_check_gets_a_copy_of_a_live_database_and_must_be_able_to_fail(project):
    project.write("threads.py", THREADS)
    project.write("bad.db", "not a database")
    check = {"python": "threads:check", "path": "threads.db", "known_bad": "bad.db"}
    with closing(sqlite3.connect(project.root / "threads.db", isolation_level=None)) as live:
        live.executescript("PRAGMA journal_mode = WAL; CREATE TABLE threads (name, form)")
        project.ship(contract={"checks": {"threads": check}})
        project.ship("Newer.")
        live.execute("INSERT INTO threads VALUES ('t-7', 2)")
        assert "thread t-7 has a newer form" in project.cli("rollback", *WORSE, status=1).output
        assert live.execute("SELECT count(*) FROM threads").fetchall() == [(1,)]
    said = refused_promotion(project, contract={"checks": {"threads": check | {"python": "threads:lenient"}}})
    assert "proves nothing" in said


@ONE_STORE
def test_a_check_whose_state_is_elsewhere_has_not_passed(project):
    project.write("threads.py", THREADS)
    contract = {"checks": {"threads": {"python": "threads:lenient", "path": "threads.db"}}}
    project.ship(contract=contract)
    assert "--state threads=PATH" in refused_promotion(project, contract=contract)
    promote(project, "r2", "--state", f"threads={project.write('../fetched.db', '')}")
    assert "there is no" in project.cli("rollback", *WORSE, status=1).output
    project.cli("rollback", "--state", "threads=none", *WORSE)
    assert "waived check threads" in project.cli("report", "r2").output


@ONE_STORE
def test_state_saved_while_a_promotion_is_checked_is_seen_under_the_lock(project, monkeypatch):
    project.ship()
    agent = project.connect()
    monkeypatch.setattr(promotion, "_notices", lambda *_: save(agent, "late", {}, finish=True) or ())
    assert "run late" in refused_promotion(project, contract={"state": {"writes": 2, "reads": [2]}})


@BOTH_STORES
def test_rehearse_runs_real_tools_on_recorded_calls_and_sends_nothing(project, provider, monkeypatch):
    monkeypatch.setenv("CLUSTER_TOKEN", "a-production-key")
    project.write(
        "reading.py", "import os\ndef read(state):\n    assert 'production' not in os.environ['CLUSTER_TOKEN']\n"
    )
    tool = {"credentials": {"CLUSTER_TOKEN": []}, "destinations": [provider.url.removeprefix("http://")]}
    project.ship(launch=tool, contract={"state": {"reader": "reading:read"}})
    project.ship(launch=tool | {"schema": schema(CASES | {"sha": {"type": "string"}})})
    with project.connect().run("night") as run:
        run.call("launch", cases("a"))
        run.call("launch", cases("b") | {"sha": "abc"})
        run.save({})
    checks = {check["name"]: check for check in project.json("rehearse", "r1", status=1)["checks"]}
    assert "accepts 1 of 2 recorded calls; its code took 1" in checks["tools.launch"]["detail"]
    assert checks["state"]["status"] == "passed"
    assert "proves nothing" in checks["reader"]["detail"]
    assert len(provider.requests) == 2


@ONE_STORE
def test_a_runtime_credential_reaches_no_reader_and_no_record(project, monkeypatch):
    monkeypatch.setenv("REPLICA", "a-production-key")
    project.write(
        "reading.py", "import os\ndef read(_):\n    raise ValueError('I have ' + os.environ['REPLICA'][:12])\n"
    )
    project.write("asking.py", "import os\ndef ask(_):\n    return 'I opened ' + os.environ['REPLICA']\n")
    project.ship()
    save(project.connect(), "night", {})
    contract = {"state": {"reader": "reading:read"}, "checks": {"replica": {"python": "asking:ask"}}}
    release = project.create(runtime={"credentials": ["REPLICA"]}, contract=contract)

    said = project.cli("rehearse", release, status=1).output

    assert "I have backstay-reh" in said
    assert "I opened [redacted REPLICA]" in said
    assert "a-production" not in said


@ONE_STORE
def test_no_part_of_a_runtime_credential_is_left_where_a_check_s_words_are_cut(project, monkeypatch):
    monkeypatch.setenv("REPLICA", "private\n" * 300)
    project.write("raising.py", "import os\ndef ask(_):\n    raise ValueError(os.environ['REPLICA'])\n")
    project.write("loading.py", "import os\ndef ask(_): ...\nint(os.environ['LOGIN'])\n")
    monkeypatch.setenv("LOGIN", "a-private-login")
    printing = {"command": ["sh", "-c", 'printf %s "$REPLICA"; exit 1']}
    checks = {"raising": {"python": "raising:ask"}, "printing": printing}
    runtime = {"credentials": ["REPLICA", "LOGIN"]}
    first = project.create(runtime=runtime, contract={"checks": checks})
    second = project.create(runtime=runtime, contract={"checks": {"loading": {"python": "loading:ask"}}})

    said = "".join(project.cli("rehearse", release, status=1).output for release in (first, second))

    assert "private" not in said
    assert (said.count("[redacted REPLICA]"), said.count("[redacted LOGIN]")) == (2, 1)
