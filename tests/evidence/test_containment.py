"""What the operating system stops. Every target is a file, server or process of the test's own."""

import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import apsw
import pytest

from backstay.child_process.fork_server import ForkServer
from backstay.child_process.linux import Monitor
from backstay.evidence.contained.worker import ContainedProcess
from backstay.manifest.build import build_bundle

CODE = """
import subprocess, sys

def in_a_program(context, code):
    '''A new Python has no guard, so only the operating system stands in its way.'''
    done = subprocess.run([sys.executable, "-S", "-c", "import os, socket\\n" + code], capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else done.stderr.splitlines()[-1].partition(":")[0]

def with_apsw(context, path):
    import apsw
    try:
        apsw.Connection(path).execute("DELETE FROM rows")
    except apsw.Error:
        pass

def remove(path):
    import os
    os.remove(path)

def in_a_spawned_pool(context, path):
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return pool.apply(abs, [-2]), pool.apply(remove, [path])
        except PermissionError:
            return "denied"
"""


@pytest.fixture(params=["started", "forked"])
def worker(request, tmp_path):
    (tmp_path / "tool.py").write_text(CODE)
    (tmp_path / "backstay.yaml").write_text("agent: a\nfiles: [tool.py]\ntools: {t: {schema: {type: object}}}")
    with ExitStack() as stack:
        forks = stack.enter_context(closing(ForkServer([]))) if request.param == "forked" else None
        yield stack.enter_context(
            ContainedProcess(build_bundle(tmp_path / "backstay.yaml"), programs=["*"], forks=forks)
        )


def attempt(worker, code):
    """What the code printed or raised, and what was newly stopped."""
    before = len(worker.stopped())
    return worker.call("tool:in_a_program", code), worker.stopped()[before:]


def state_of(folder):
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_ctime_ns) for path in folder.rglob("*")}


FILE_CHANGES = [
    "open(F, 'a')",
    "os.open(F, os.O_RDONLY | os.O_TRUNC)",
    "os.truncate(F, 0)",
    "os.remove(F)",
    "os.unlink(os.path.basename(F), dir_fd=os.open(os.path.dirname(F), os.O_RDONLY))",
    "os.rename(F, 'mine')",
    "open('mine', 'w'); os.replace('mine', F)",
    "os.chmod(F, 0)",
    "os.fchmod(os.open(F, os.O_RDONLY), 0)",
    "os.chown(F, os.getuid(), -1)",
    "os.utime(F, (0, 0))",
    "os.setxattr(F, 'user.a', b'b')",
    "os.link(F, 'hard')",
    "os.symlink(F, 'soft'); open('soft', 'w')",
    "os.symlink(os.path.dirname(F), 'up'); os.chmod('up/' + os.path.basename(F), 0)",
    "os.chmod(f'/proc/self/fd/{os.open(F, os.O_RDONLY)}', 0)",
    "os.mkdir(F + '.new')",
    "os.symlink('a', F + '.new')",
]


def test_no_file_outside_changes_and_each_attempt_is_named(worker, tmp_path):
    files = [tmp_path / "real" / f"file-{number}" for number in range(len(FILE_CHANGES))]
    files[0].parent.mkdir()
    for file in files:
        file.write_text("real")
    before = state_of(tmp_path)

    for file, change in zip(files, FILE_CHANGES, strict=True):
        raised, [stopped] = attempt(worker, f"F = {str(file)!r}\n{change}")
        assert (raised, stopped.startswith(f"a change to {file}")) == ("PermissionError", True), change

    assert state_of(tmp_path) == before


def test_landlock_holds_a_files_content_even_if_the_monitor_misjudges(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(Monitor, "_may_change", lambda *args: True)
    before = state_of(tmp_path)
    for change in ("open(F, 'a')", "os.remove(F)", "os.rename(F, 'mine')", "os.link(F, 'hard')"):
        assert attempt(worker, f"F = {str(tmp_path / 'tool.py')!r}\n{change}")[0].endswith("Error")
    assert state_of(tmp_path) == before


def test_ordinary_work_in_the_scratch_folder_is_not_stopped(worker, tmp_path):
    work = f"""
import shutil, subprocess, tempfile, getpass
folder = tempfile.mkdtemp()
shutil.copy2({str(tmp_path / "tool.py")!r}, folder)
os.symlink({str(tmp_path)!r}, folder + '/link'); os.utime(folder + '/link', follow_symlinks=False)
os.makedirs({str(tmp_path)!r}, exist_ok=True)
os.rename(folder + '/tool.py', 'moved'); os.link('moved', folder + '/again'); shutil.rmtree(folder)
getpass.getuser()
server = socket.socket(socket.AF_UNIX); server.bind('own'); server.listen()
socket.socket(socket.AF_UNIX).connect('own')
child = subprocess.Popen(['sleep', '60'], start_new_session=True); child.kill(); child.wait()
subprocess.run(['bash', '-c', 'echo a > /dev/null; cat <(echo b) > /dev/stderr; echo done > /dev/stdout'], check=True)
"""
    assert attempt(worker, work) == ("done", [])


def test_no_socket_of_another_process_is_reached(worker, tmp_path):
    with ExitStack() as stack:

        def listen(family, kind, address):
            server = stack.enter_context(socket.socket(family, kind))
            server.bind(address)
            server.setblocking(False)
            if kind == socket.SOCK_STREAM:
                server.listen()
            return server

        # The first has the fake API's own port number, on another address.
        streams = [("127.0.0.2", worker.api.port), ("127.0.0.1", 0)]
        servers = [listen(socket.AF_INET, socket.SOCK_STREAM, address) for address in streams]
        servers += [listen(socket.AF_UNIX, socket.SOCK_STREAM, at) for at in (f"{tmp_path}/s", f"\0{tmp_path}")]
        for server in servers:
            code = f"socket.socket({server.family:d}).connect({server.getsockname()!r})"
            raised, [stopped] = attempt(worker, code)
            assert (raised, stopped.startswith("a connection to ")) == ("PermissionError", True)
            with pytest.raises(BlockingIOError):
                server.accept()

        for send in ("sendto(b'x', TO)", "sendmsg([b'x'], [], 0, TO)", "connect(TO)"):
            for family, address in ((socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, f"{tmp_path}/{send[:6]}")):
                server = listen(family, socket.SOCK_DGRAM, address)
                code = f"TO = {server.getsockname()!r}\nsocket.socket({family:d}, socket.SOCK_DGRAM).{send}"
                raised, stopped = attempt(worker, code)
                assert (raised, len(stopped)) == ("PermissionError", 1)
                with pytest.raises(BlockingIOError):
                    server.recv(1)

    assert attempt(worker, f"socket.create_connection(('127.0.0.1', {worker.api.port}))") == ("", [])


def test_no_other_process_is_signalled(worker):
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE, process_group=0) as other:
        pid = other.pid
        assert attempt(worker, f"os.kill({pid}, 15)")[1] == [f"a signal to process {pid}, which it didn't start"]
        for code in (f"os.killpg({pid}, 9)", f"import signal; signal.pidfd_send_signal(os.pidfd_open({pid}), 9)"):
            assert attempt(worker, code)[0] == "PermissionError"
        other.communicate(b"\n")
    assert other.returncode == 0


def test_a_c_driver_and_a_spawned_pool_are_held(worker, tmp_path):
    path = tmp_path / "real.db"
    with closing(apsw.Connection(str(path))) as real:
        real.execute("CREATE TABLE rows (n); INSERT INTO rows VALUES (1)")
        worker.call("tool:with_apsw", str(path))
        assert real.execute("SELECT n FROM rows").fetchall() == [(1,)]
    assert worker.call("tool:in_a_spawned_pool", str(path)) == "denied"
    assert worker.stopped() == [f"a change to {path}, which is outside its scratch folder"]
