import pkgutil
import re
from pathlib import Path

import click

from backstay.cli import commands, main

ROOT = Path(__file__).parents[2]


def leaves(command, path=()):
    context = click.Context(command)
    if not isinstance(command, click.Group):
        yield " ".join(path), command
        return
    for name in command.list_commands(context):
        yield from leaves(command.get_command(context, name), (*path, name))


def test_every_command_is_listed_documented_and_takes_json():
    names = main.list_commands(click.Context(main))
    assert sorted(names) == sorted(module.name for module in pkgutil.iter_modules(commands.__path__))
    manual = (ROOT / "docs/commands.md").read_text()
    assert [name for name in names if not re.search(rf"`{name}\b", manual)] == []

    for path, command in leaves(main):
        options = [param for param in command.params if isinstance(param, click.Option)]
        assert {"--json", "--agent"} <= {option.opts[0] for option in options}, path
        assert command.help, path
        assert [option.name for option in options if not option.help] == [], path


def test_a_mistyped_command_gets_its_near_match_and_a_prefix_is_completed(backstay, monkeypatch):
    assert "'rollback'" in backstay("rolback", status=2).stderr

    monkeypatch.setenv("_BACKSTAY_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", "backstay rollback --dr")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert backstay().stdout == "plain,--dry-run\n"
