import json
import os
import subprocess
import sys


def backstay(*args, cwd, **environment):
    command = [sys.executable, "-m", "backstay", *args]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, encoding="utf-8")


def test_b_the_demo_tells_the_whole_story_in_a_store_of_its_own(tmp_path):
    theirs = {"BACKSTAY_URL": str(tmp_path / "production.db"), "BACKSTAY_AGENT": "another"}
    done = backstay("demo", "--json", "--keep", "kept", cwd=tmp_path, **theirs)
    assert done.returncode == 0, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]
    scenes = {scene["name"]: scene["steps"] for scene in json.loads(done.stdout)["scenes"]}

    def counts(scene, *names):
        return [[step["counts"][name] for name in names] for step in scenes[scene] if step["type"] == "cluster"]

    def said(scene):
        return "\n".join(line for step in scenes[scene] for line in step.get("output", [step.get("said", "")]))

    assert "39 SUCCEEDED, 1 UNKNOWN" in said("regress")
    assert "40 replayed" in said("reconcile")
    for scene in ("regress", "reconcile"):
        assert counts(scene, "running", "launch_requests") == [[40, 100]]
    assert all(text in said("flood") for text in ("r2 has changed in", "writes a turn", "80 BLOCKED"))
    for scene in ("flood", "rollback"):
        assert counts(scene, "running", "launch_requests") == [[200, 260]]
    assert all(text in said("revert") for text in ("r3 has no eval record", "eval_set_sha", "16 tuples: 2 passed, 14"))
    assert all(text in said("rollback") for text in ("200 effects still stand", "this worker can't serve r1"))
    assert counts("compensate", "running", "cancelled", "cancel_requests") == [[0, 200, 200]] * 2
    assert "wednesday, suite 1, under r1: 2 SUCCEEDED" in said("recover")

    ledger = backstay("ledger", "export", cwd=tmp_path / "kept").stdout
    promotions = [event["facts"] for event in map(json.loads, ledger.splitlines()) if event.get("kind") == "promoted"]
    assert [(facts["release"], facts["waived"]) for facts in promotions] == [("r1", []), ("r2", [])]

    again = backstay("demo", "--keep", "kept", cwd=tmp_path)
    assert (again.returncode, "is not empty" in again.stderr) == (2, True)
