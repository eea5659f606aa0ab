"""What can stand between a worker and its database: Backstay's server, and PgBouncer."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.postgres import free_port, unprivileged
from tests.support.project import wait_until


class ServerProcess:
    def __init__(self, database_url):
        self._env = os.environ | {"BACKSTAY_URL": database_url}
        self.port = free_port()
        self.start()

    def start(self):
        options = ["--port", str(self.port), "--watch-every", "0", "--rate", "100000", "--json"]
        command = [sys.executable, "-m", "backstay", "serve", *options]
        self.process = subprocess.Popen(command, env=self._env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.url = json.loads(self.process.stdout.readline())["url"]

    def close(self):
        self.process.kill()
        self.process.communicate()


class PgBouncer:
    """In transaction mode, with fewer server connections than there are clients."""

    SIZE = 4

    def __init__(self, postgres):
        self.port = free_port()
        self._folder = Path(tempfile.mkdtemp(prefix="backstay-pgbouncer-"))
        self._folder.chmod(0o755)
        (self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=postgres\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = transaction\ndefault_pool_size = {self.SIZE}\nmax_client_conn = 1000\n"
            "server_round_robin = 1\n"
        )
        self.start()

    def start(self):
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        assert program, "the tests need the `pgbouncer` package"
        command = [program, self._folder / "pgbouncer.ini"]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd="/", **unprivileged())
        wait_until(self._listens)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def close(self):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
