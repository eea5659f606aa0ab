"""Runs a test in a network namespace that has nothing but loopback, for programs that might call home."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from functools import wraps
from pathlib import Path

import pytest

_ROOT = Path(__file__).parents[2]
_INSIDE = "TESTS_IN_NAMESPACE"
_UNSHARE = ["unshare", "--map-root-user", "--net"]
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def unavailable(why):
    if os.environ.get("CI") == "true":
        pytest.fail(why)
    pytest.skip(why)


def without_network(test, prepare):
    """Runs the test again inside the namespace, with its servers. It must take the `request` fixture.

    `prepare` is given that request while there is still a network, and returns the test's environment.
    """

    @wraps(test)
    def run(request, **fixtures):
        if os.environ.get(_INSIDE):
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
            return test(request, **fixtures)
        if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
            unavailable("this test only runs in a network namespace, and `unshare` can't make one here")
        command = [*_UNSHARE, sys.executable, "-m", __name__, request.node.nodeid, "-q", "-p", "no:cacheprovider"]
        environment = prepare(request) | {_INSIDE: "1"}
        done = subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "1 passed" in done.stdout
        return None

    return pytest.mark.timeout(900)(run)


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    sys.exit(pytest.main(sys.argv[1:]))
