"""Stores, backups and exports that 0.2.0 really wrote open whole, verify and go on. `record.py` made them."""

import json
import shutil
import tarfile
from pathlib import Path

import httpx
import psycopg
import pytest

from tests.promises.conftest import FROZEN
from tests.support.project import AGENT, cases, failure


def unpack(store_kind, folder):
    with tarfile.open(FROZEN / f"{store_kind}.tar.xz") as archive:
        folder.mkdir()
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture
def project(frozen, cluster, database_url, monkeypatch):
    monkeypatch.setenv("BACKSTAY_URL", database_url)
    return frozen("eval_ops")


@pytest.fixture
def printed(project, store_kind, database_url, tmp_path):
    """Puts 0.2.0's store in place, and gives what 0.2.0 printed about it."""
    kept = unpack(store_kind, tmp_path / "kept")
    if store_kind == "sqlite":
        Path(database_url).parent.mkdir()
        shutil.copy(kept / "store.db", database_url)
    else:
        with psycopg.connect(database_url) as connection:
            connection.execute((kept / "store.sql").read_text())
    return json.loads((kept / "printed.json").read_text()) | {"export": (kept / "export.jsonl").read_text()}


def without_additions(now, before):
    """`now`, less the keys that `before` lacks."""
    if isinstance(now, dict) and isinstance(before, dict):
        return {key: without_additions(value, before[key]) for key, value in now.items() if key in before}
    if isinstance(now, list) and isinstance(before, list) and len(now) == len(before):
        return list(map(without_additions, now, before))
    return now


def connect(project, tmp_path):
    project.cli("release", "checkout", "r1", tmp_path / "r1")
    project.root = tmp_path / "r1"
    return project.connect()


def test_each_command_prints_all_that_it_printed(project, printed):
    for view, before in printed["views"].items():
        assert without_additions(project.json(*view.split()), before) == before, view
    before = [json.loads(line) for line in printed["export"].splitlines()]
    now = [json.loads(line) for line in project.cli("ledger", "export").stdout.splitlines()]
    assert without_additions(now, before) == before


def test_each_release_is_built_again_with_its_digest(project, printed, tmp_path):
    for release in printed["views"]["release list"]:
        project.cli("release", "checkout", release["id"], tmp_path / release["id"])
        again = project.json("release", "create", tmp_path / release["id"], "--reason", "again")
        assert (again["id"], again["digest"]) == (release["id"], release["digest"])


def test_its_runs_go_on_and_nothing_is_sent_twice(project, printed, cluster, tmp_path):
    agent = connect(project, tmp_path)

    with agent.run("done", tenant="acme", again="replay") as run:
        assert (run.load(), run.call("launch_rerun_job", cases("c-1"))) == ({"done": 1}, {"job": "c-1"})
    with agent.run("night", again="continue") as run:
        assert run.load() == {"done": 2}
        assert run.call("launch_rerun_job", cases("c-3")) == {"job": "c-3"}
    with agent.run("lost") as run:
        cluster.jobs_by_key[project.effects("--outcome", "UNKNOWN")[0]["idempotency_key"]] = {"job": "found"}
        assert run.call("launch_rerun_job", cases("lost")) == {"job": "found"}
    with agent.run("asks") as run:
        assert failure(run, "page", {"text": "asks"}).outcome == "AWAITING_APPROVAL"
    with agent.run("approved") as run:
        assert run.call("page", {"text": "approved"}) == {"told": "approved"}
    assert cluster.launched == []

    with agent.run("queued") as run:
        assert (run.payload, run.call("launch_rerun_job", cases("c-5"))) == ({"suite": "smoke"}, {"job": "c-5"})
    with agent.run("new", tenant="beta") as run:
        assert run.release.id == "r3"
    assert project.json("ledger", "verify", "--head", printed["views"]["ledger verify"]["head"])["ok"]


def test_an_operator_finishes_the_incident(project, printed, cluster, server):
    [lost] = project.effects("--outcome", "UNKNOWN")
    cluster.jobs_by_key[lost["idempotency_key"]] = {"job": "lost"}

    project.cli("reconcile")
    project.cli("compensate", "--release", "r2", "--yes")
    project.cli("state", "restore", "s1", "--run", "night", "--reason", "r2 saved it")
    project.cli("rollback", "--reason", "end the canary")

    assert (project.effects("--outcome", "UNKNOWN"), cluster.cancelled) == ([], ["c-3"])
    assert "**Release rolled back: yes.**" in project.cli("report", "r2").stdout
    assert {one["release"]: one["runs"] for one in project.json("health")["releases"]}["r2"] == 1
    headers = {"Authorization": f"Bearer {printed['token']}"}
    assert httpx.post(f"{server.url}/v1/agents/{AGENT}/status", headers=headers, json={}).json()["active"] == "r1"


@pytest.mark.parametrize("written_on", ["sqlite", "postgres"])
def test_a_backup_is_restored_and_an_export_brings_it_up_to_date(project, cluster, tmp_path, written_on):
    kept = unpack(written_on, tmp_path / "kept")
    before = json.loads((kept / "printed.json").read_text())["views"]

    project.cli("restore", kept / "backup.db")
    assert project.effects("--run", "late") == []
    project.cli("restore", "--export", kept / "export.jsonl")
    project.cli("resume", "--reconciled", "--reason", "the export is in")

    def sent(effects):
        return {one["id"]: (one["args"], one["receipt"]) for one in effects if one["outcome"] == "SUCCEEDED"}

    assert sent(project.effects()) == sent(before["effects"])
    assert project.json("ledger", "verify")["ok"]
    with connect(project, tmp_path).run("done", tenant="acme", again="replay") as run:
        assert (run.load(), run.call("launch_rerun_job", cases("c-1"))) == ({"done": 1}, {"job": "c-1"})
    assert cluster.launched == []
