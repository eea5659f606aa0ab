import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from backstay.runtime.live_files import LiveFiles, digest_of
from tests.support.project import cases, failure, wait_until


def test_d12_a_data_file_is_live_while_code_and_prompts_are_drafts(project):
    project.write("config.json", '{"limit": 1}\n')
    project.write("helper.py", "")
    project.ship(files=["config.json", "helper.py"])
    agent = project.connect()
    with agent.run("a") as run:
        project.write("system.md", "A draft.")
        project.write("helper.py", "# A draft.")
        (project.root / "config.json").write_bytes(b'\xef\xbb\xbf{"limit": 1}\r\n')
        run.call("launch", cases("a"))

        project.write("config.json", '{"limit": 1}\n')
        run.call("launch", cases("b"))
        project.write("config.json", '{"limit": 2}\n')
        refusal = failure(run, "launch", cases("c"))
        assert refusal.outcome == "BLOCKED"
        assert "config.json was edited" in refusal.reason
        assert [drift["release"] for drift in project.json("status")["drift"]] == ["r1"]

        project.write("config.json", '{"limit": 1}\n')
        run.call("launch", cases("c"))
        (project.root / "config.json").unlink()
        assert "config.json was removed" in failure(run, "launch", cases("d")).reason
    agent.close()
    assert project.json("status")["drift"] == []


def test_one_workers_drift_holds_the_others_until_that_worker_sees_it_end(project, tmp_path):
    project.write("config.json", "1")
    project.ship(files=["config.json"])
    project.cli("release", "checkout", "r1", tmp_path / "other")
    project.spawn("input()", cwd=tmp_path / "other", BACKSTAY_LEASE="1.5")
    wait_until(lambda: [worker for worker in project.json("status")["workers"] if worker["release"]])
    (tmp_path / "other/config.json").write_text("2")
    wait_until(lambda: project.json("status")["drift"])
    with project.connect().run("a") as run:
        assert failure(run, "launch", cases("a")).outcome == "BLOCKED"
        (tmp_path / "other/config.json").write_text("1")
        wait_until(lambda: not project.json("status")["drift"])
        run.call("launch", cases("a"))


def test_a_look_at_the_disk_that_began_before_an_edit_vouches_for_no_later_write(project, provider, monkeypatch):
    project.write("config.json", "1")
    project.ship(files=["config.json"])
    looked, proceed, changes = threading.Event(), threading.Event(), LiveFiles.changes

    def slow_changes(files):
        found = changes(files)
        looked.set()
        proceed.wait(30)
        return found

    with project.connect().run("a") as run, ThreadPoolExecutor(5) as threads:
        monkeypatch.setattr(LiveFiles, "changes", slow_changes)
        threads.submit(run.call, "launch", cases("before"))
        looked.wait(30)
        project.write("config.json", "2")
        later = [threads.submit(failure, run, "launch", cases(f"after {number}")) for number in range(4)]
        wait_until(lambda: all(call.running() for call in later))
        proceed.set()
        assert {call.result().outcome for call in later} == {"BLOCKED"}
    assert [request["args"] for request in provider.requests] in ([], [cases("before")])


@pytest.mark.parametrize("change", ["edit", "edit by a hard link", "swap", "relink", "remove"])
def test_a_change_shows_after_any_number_of_clean_looks(tmp_path, monkeypatch, change):
    monkeypatch.setattr("backstay.runtime.live_files._COARSEST_TICK_NS", -1)
    for folder, content in (("one", "1"), ("two", "2")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "limit").write_text(content)
    root, file = tmp_path / "current", tmp_path / "one/limit"
    root.symlink_to("one")
    (tmp_path / "alias").hardlink_to(file)
    files = LiveFiles(root, {"limit": digest_of(file)}, [])
    assert [files.changes() for _ in range(3)] == [{}] * 3

    wait_until(lambda: tmp_path.touch() or tmp_path.stat().st_ctime_ns > file.stat().st_ctime_ns)
    if change == "swap":
        (tmp_path / "two/limit").replace(file)
    elif change == "relink":
        root.unlink()
        root.symlink_to("two")
    elif change == "remove":
        file.unlink()
    else:
        (file if change == "edit" else tmp_path / "alias").write_text("2")
    assert [files.changes() for _ in range(2)] == [{"limit": "removed" if change == "remove" else "edited"}] * 2
