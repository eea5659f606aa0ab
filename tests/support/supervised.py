"""A real `backstay exec`, and what its process prints."""

import json
import os
import re
import subprocess
import sys
from functools import cached_property
from pathlib import Path

from tests.support.project import wait_until


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


class Supervised:
    def __init__(self, folder, *arguments, prefix=(), **environment):
        self._out, self._err = (Path(folder).parent / f"{name}-{id(self)}.log" for name in ("out", "err"))
        self._lines_read = 0
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-m", "backstay", "exec", *map(str, arguments)],
                cwd=folder,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                text=True,
            )

    @property
    def log(self):
        return self._err.read_text()

    @property
    def printed(self):
        return self._out.read_text()

    @cached_property
    def port(self):
        """The port of `--listen`."""
        return int(wait_until(lambda: re.search(r"listening on \S+:(\d+)", self.log), 120)[1])

    def next(self):
        """The process's next line, as JSON."""
        try:
            lines = wait_until(lambda: self.printed.split("\n")[self._lines_read : -1])
        except AssertionError:
            raise AssertionError(f"nothing more was printed:\n{self.log}") from None
        self._lines_read += 1
        return json.loads(lines[0])

    def tell(self, line):
        print(line, file=self.process.stdin, flush=True)

    def ask(self, line):
        self.tell(line)
        return self.next()

    def wait(self):
        return self.process.wait(60)

    def close(self):
        self.process.terminate()
        self.process.stdin.close()
        self.wait()

    stop = close
