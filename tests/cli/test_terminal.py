"""Completion in a real bash; tables and progress on a real terminal."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click
import pytest

from tests.support.project import cases

pytestmark = pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)

_TAB = """
eval "$(backstay completion bash)"
for line in "$@"; do
    IFS=, read -a COMP_WORDS <<< "backstay,${line// /,},"
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMPREPLY=()
    _backstay_completion backstay
    echo "${COMPREPLY[*]}"
done
"""


def offered(project, *lines):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", "-c", _TAB, "bash", *lines]
    done = subprocess.run(command, cwd=project.root, env=environment, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return [line.split() for line in done.stdout.splitlines()]


def test_tab_completes_ids_from_the_store_and_creates_none(project):
    project.describe()
    assert offered(project, "rollback ") == [[]]
    assert not Path(project.database_url).exists()

    project.ship(launch={"approval": True})
    project.create("Another.")
    agent = project.connect()
    for name in ("night-1", "night-$(reboot)"):
        with agent.run(name) as run:
            run.plan("launch", cases(name)).dispatch()
    rejected, waiting = (effect["id"] for effect in project.effects())
    project.cli("reject", rejected)

    expected = {
        "rollback --dr": ["--dry-run"],
        "release diff r1 ": ["r2", "r1"],
        "why ": [waiting, rejected],
        "approve ": [waiting],
        "effects --outcome unk": ["UNKNOWN"],
        "runs cancel ni": ["night-1"],
        "rollback --agent another ": [],
    }
    assert dict(zip(expected, offered(project, *expected), strict=True)) == expected


def on_a_terminal(project, *args, stream, **variables):
    """Starts a command, and returns a function that waits for all that it draws on that stream."""
    ours, theirs = pty.openpty()
    streams = {"stdout": subprocess.DEVNULL, stream: theirs}
    environment = os.environ | {"TERM": "xterm"} | variables
    process = subprocess.Popen([sys.executable, "-m", "backstay", *args], cwd=project.root, env=environment, **streams)
    os.close(theirs)

    def drawn():
        text = b""
        # Linux raises at the end of a terminal's output.
        with suppress(OSError):
            while more := os.read(ours, 4096):
                text += more
        os.close(ours)
        assert process.wait() == 0
        return text.decode()

    return drawn


def test_a_table_shortens_free_text_to_fit_the_terminal_and_keeps_its_ids(project):
    project.ship()
    with project.connect().run("night") as run:
        run.call("launch", cases("c" * 100))

    lines = click.unstyle(on_a_terminal(project, "effects", stream="stdout", COLUMNS="110")()).splitlines()

    assert max(map(len, lines)) == 110 < max(map(len, project.cli("effects").stdout.splitlines()))
    assert lines[1].startswith(project.effects()[0]["id"])


def test_progress_shows_on_a_terminal_and_never_with_json(project):
    project.write("slow.py", "import time\ntime.sleep(1.2)\ndef launch(case_ids): pass\n")
    project.create(launch={"python": "slow:launch"})

    started = [on_a_terminal(project, "validate", "r1", *more, stream="stderr") for more in ([], ["--json"])]
    for_a_person, as_json = (drawn() for drawn in started)

    assert "backstay validate (1 s)" in for_a_person
    assert for_a_person.endswith("\x1b[2K"), "the line is not cleared"
    assert as_json == ""
