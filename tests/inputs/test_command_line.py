"""Whatever is typed, a command answers with a result or a refusal, and never a traceback."""

import json
import os
import subprocess
import sys
from contextlib import chdir

import click
import pytest
from click.testing import CliRunner

from backstay.cli import main
from tests.support.project import cases

pytestmark = pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)

ODD = ["", " ", "a\0b", "caf\udce9", "9" * 30, "-1", "nan", "inf", "1e308", "²", "%s{0}'\"", "x" * 5000]

# These run until they are stopped, or in a store of their own.
NOT_RUN = {"demo", "drill", "exec", "mcp", "serve"}


def leaves(command=main, path=()):
    if not isinstance(command, click.Group):
        yield path, command
        return
    context = click.Context(command)
    for name in command.list_commands(context):
        if name not in NOT_RUN:
            yield from leaves(command.get_command(context, name), (*path, name))


def spell(command, values):
    options, arguments = [], []
    for param in command.params:
        if param.name in values:
            value = values[param.name]
            if isinstance(param, click.Argument):
                arguments.append(value)
            else:
                options.append(param.opts[0] if param.is_flag else f"{param.opts[0]}={value}")
    return [*options, "--json", "--", *arguments]


def command_lines(sound):
    """Each command with one odd value at a time, among sound ones."""
    for path, command in leaves():
        params = [param for param in command.params if param.name != "as_json"]
        needed = [param for param in params if param.required or param.name in ("reason", "once")]
        base = {param.name: sound.get(param.name, "r1") for param in needed}
        for param in params:
            if not getattr(param, "is_flag", False) and not isinstance(param.type, click.Choice):
                extra = {"to": "canary", "stage": "canary"} if path == ("promote",) else {}
                for value in ODD:
                    yield [*path, *spell(command, base | extra | {param.name: value})]


def test_odd_values_in_every_command(project, monkeypatch):
    project.ship()
    with project.connect().run("night") as run:
        run.call("launch", cases("c-1"))
    effect = project.effects()[0]["id"]
    monkeypatch.setattr("backstay.evidence.validation.code_findings", lambda bundle: [])
    sound = {"reason": "a test", "effects": effect, "effect": effect, "run": "night", "outcome": "FAILED"}
    sound |= {"runs": "night", "name": "bash"}
    sound |= {"file": "../report.xml", "words": "true", "role": "viewer", "take": "model=r1", "directory": "../out"}
    faults = []
    with chdir(project.root):
        for line in command_lines(sound):
            result = CliRunner().invoke(main, line)
            if not isinstance(result.exception, SystemExit | None) or result.exit_code not in (0, 1, 2):
                faults.append(f"{line!a:.150}: {result.exception!a:.150}")
            else:
                json.loads(result.stdout)
    assert not faults, "\n".join(faults)


def test_a_halt_takes_any_reason_and_says_when_it_halted_nothing(project):
    project.create()
    assert not project.cli("halt", "--reason", "caf\udce9").stderr
    assert "eval-osp has no release in this store" in project.cli("halt", "--agent", "eval-osp").stderr


def test_output_is_utf8_whatever_the_locale(project):
    project.create()
    command = [sys.executable, "-m", "backstay", "release", "show", "r1"]
    shown = subprocess.run(
        command, cwd=project.root, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True
    )
    assert (shown.returncode, "✓" in shown.stdout.decode()) == (0, True)


@pytest.mark.parametrize("line", ["watch --once --every nan", "exec --grace nan -- true", "serve --watch-every nan"])
def test_a_number_of_seconds_is_never_nan(project, line):
    assert "nan is not a number" in project.cli(*line.split(), status=2).stderr
