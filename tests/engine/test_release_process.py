import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from backstay.child_process import ChildError
from backstay.core.errors import Refused
from backstay.engine.processes.release_process import ReleaseProcess
from backstay.manifest.build import build_bundle

TOOLS = """
import os, sys, time
print("backstay {noise")
def go(do):
    os.write(1, b'backstay {"kind":"returned","value":0}\\n')
    assert sys.stdin.read() == ""
    if do == "exit": sys.exit(3)
    if do == "crash": os.kill(os.getpid(), 9)
    if do == "hang": time.sleep(60)
    if do == "raise": raise KeyError("oops")
    return {"pid": os.getpid(), "cwd": os.getcwd(), "big": 2**63 - 1, "who": os.environ.get("WHO")}
"""
CALLS = """
def call(context, do, name="t"):
    return context.loader.tool(context.spec, name).function(do=do)
async def later(context, value):
    return value
"""


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    (tmp_path / "calls.py").write_text(CALLS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "tools.py").write_text(TOOLS)
    manifest = tmp_path / "backstay.yaml"
    manifest.write_text("agent: a\nmodel: {id: m}\ntools: {t: {python: 'tools:go', schema: {}}}")
    return build_bundle(manifest)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def test_one_child_runs_the_stored_code_for_many_calls(bundle, tmp_path):
    (tmp_path / "tools.py").write_text("raise SystemExit('the newer code')")
    with ReleaseProcess(bundle) as process:
        first = process.call("calls:call", "")
        assert (first["cwd"], first["big"]) == (str(process.root), 2**63 - 1)
        assert process.call("calls:later", ["é\n" * 100_000]) == ["é\n" * 100_000]
        with pytest.raises(Refused, match="no tool other"):
            process.call("calls:call", "", "other")
        with pytest.raises(ChildError, match="KeyError: 'oops'") as raised:
            process.call("calls:call", "raise")
        with pytest.raises(ChildError) as missing:
            process.call("calls:missing")
        assert (raised.value.started, missing.value.started) == (True, False)
        assert process.call("calls:call", "") == first
    assert not is_running(first["pid"])
    assert not process.root.exists()


def test_environment_and_folder(bundle):
    with ReleaseProcess(bundle, os.environ | {"WHO": "me"}, keep_cwd=True) as process:
        answer = process.call("calls:call", "")
    assert (answer["who"], answer["cwd"]) == ("me", str(Path.cwd()))


@pytest.mark.parametrize(("do", "cause"), [("exit", "exited"), ("crash", "exited"), ("hang", "timeout")])
def test_a_lost_child_is_reported_and_replaced(bundle, do, cause):
    with ReleaseProcess(bundle) as process:
        pid = process.call("calls:call", "")["pid"]
        with pytest.raises(ChildError) as caught:
            process.call("calls:call", do, timeout=0.2 if do == "hang" else 30)
        assert (caught.value.cause, caught.value.started) == (cause, True)
        assert not is_running(pid)
        assert process.call("calls:call", "")["pid"] != pid


def test_a_child_that_cannot_start_ran_nothing(bundle):
    with ReleaseProcess(bundle, os.environ | {"PYTHONHASHSEED": "bad"}) as process, pytest.raises(ChildError) as caught:
        process.call("calls:call", "")
    assert (caught.value.cause, caught.value.started) == ("exited", False)
    assert "PYTHONHASHSEED" in caught.value.output


PARENT = """
import pathlib, sys
from backstay.engine.processes.release_process import ReleaseProcess
from backstay.manifest.build import build_bundle
with ReleaseProcess(build_bundle(pathlib.Path(sys.argv[1]))) as process:
    print(process.call("calls:call", "")["pid"], flush=True)
    process.call("calls:call", "hang")
"""


@pytest.mark.usefixtures("bundle")
def test_the_child_dies_with_its_parent(tmp_path):
    command = [sys.executable, "-c", PARENT, tmp_path / "backstay.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"TMPDIR": str(tmp_path)}) as parent:
        pid = int(parent.stdout.readline())
        time.sleep(0.2)
        assert is_running(pid)
        parent.kill()
    deadline = time.monotonic() + 20
    while is_running(pid):
        assert time.monotonic() < deadline
        time.sleep(0.05)
