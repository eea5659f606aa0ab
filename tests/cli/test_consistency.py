"""The commands are alike in flags, help, lists and errors, and whatever tells a user to run one spells it right."""

import pkgutil
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import click
import pytest

from backstay.cli import commands, ids, invocation, main
from tests.support.project import cases

ROOT = Path(__file__).parents[2]


def leaves(command, path=()):
    context = click.Context(command)
    if not isinstance(command, click.Group):
        yield " ".join(path), command
        return
    for name in command.list_commands(context):
        yield from leaves(command.get_command(context, name), (*path, name))


COMMANDS = dict(leaves(main))
OPTIONS = [(path, param) for path, one in COMMANDS.items() for param in one.params if isinstance(param, click.Option)]


def flags(path):
    return {flag for param in COMMANDS[path].params for flag in (*param.opts, *param.secondary_opts)} | {"--help"}


def test_every_command_is_listed_documented_and_takes_json():
    names = main.list_commands(click.Context(main))
    modules = [import_module(f"{commands.__name__}.{one.name}") for one in pkgutil.iter_modules(commands.__path__)]
    defined = [name.removesuffix("_command") for one in modules for name in vars(one) if name.endswith("_command")]
    assert sorted(names) == sorted(defined)
    manual = (ROOT / "docs/commands.md").read_text()
    assert [name for name in names if not re.search(rf"`{name}\b", manual)] == []
    assert [path for path in COMMANDS if not {"--json", "--agent"} <= flags(path)] == []
    assert [path for path in COMMANDS if path.endswith((" list", "effects")) and "--limit" not in flags(path)] == []


def test_help_is_in_whole_sentences_and_says_what_repeats():
    texts = [(path, one.help) for path, one in COMMANDS.items()] + [(path, one.help) for path, one in OPTIONS]
    assert [(path, text) for path, text in texts if not re.fullmatch(r"[A-Z0-9].*\.", text.split("\n")[0])] == []
    assert [(path, one.name) for path, one in OPTIONS if one.multiple != one.help.endswith(" Repeats.")] == []


def test_a_flag_takes_the_same_thing_everywhere():
    takes = defaultdict(set)
    for path, option in OPTIONS:
        takes[option.opts[0]].add(option.is_flag or option.make_metavar(click.Context(COMMANDS[path])))
    # These are plain words, which each command uses in its own sense.
    assert {flag for flag, kinds in takes.items() if len(kinds) > 1} == {"--from", "--keep", "--state", "--to"}


def test_every_id_completes():
    named = re.compile(r"(release|before|after|good|bad|effect|run|tool|snapshot|bridge)s?")
    params = [(path, param) for path, one in COMMANDS.items() for param in one.params if named.fullmatch(param.name)]
    plain = [(path, param.name) for path, param in params if not isinstance(param.type, ids.Id)]
    assert plain == [("ledger export", "after")]


def test_every_command_that_a_message_or_the_manual_quotes_exists_with_those_flags():
    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.html"), *ROOT.glob("docs/*.md"), ROOT / "README.md"]
    groups, quoted, wrong = {path.split()[0] for path in COMMANDS}, 0, []
    for source in sources:
        start = r"(?:`|^(?:\$ )?)" if source.suffix == ".md" else r"[`\">]"
        for line in re.findall(rf"{start}backstay ([a-z][^`\n<#]*)", source.read_text(), re.MULTILINE):
            words = re.findall(r"[\w-]+", line.partition(" -- ")[0])
            path = next((path for path in (" ".join(words[:2]), words[0]) if path in COMMANDS), None)
            used = {word for word in words if re.match(r"--\w", word)}
            quoted += 1
            if not (used <= flags(path) if path else words[0] in groups and len(words) == 1):
                wrong.append(f"{source.name}: {line}")
    assert (quoted > 200, wrong) == (True, [])


@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
def test_a_mistake_in_usage_reads_like_any_other_error(project):
    for line in (["rolback"], ["--nope"], ["why"], ["effects", "--outcome", "lost"], ["why", "no-such-effect"]):
        cause, hint = project.cli(*line, status=2).stderr.splitlines()
        assert re.fullmatch(r"error: [a-z].*[^.]", cause)
        assert re.match(r"  .*`backstay ", hint)
    assert "'rollback'" in project.cli("rolback", status=2).stderr
    assert "put `--` before" in project.cli("eval", "run", "r1", "pytest", "-q", status=2).stderr
    assert project.json("why", status=2)["message"] == "missing argument 'EFFECT'"


def test_lists_are_oldest_first_and_cut_alike(project, monkeypatch):
    monkeypatch.setattr(invocation, "SHOWN", 2)
    monkeypatch.setattr(invocation, "MAX_PAGE", 2)
    lists = ["effects", "runs list", "items list", "release list", "state list", "token list"]
    project.describe()
    for line in [*lists, "bridge list"]:
        assert re.fullmatch(r"No [a-z ]+s\.\n", project.cli(*line.split()).stdout)

    project.ship(launch={"compensate": None})
    agent = project.connect()
    for name in "cba":
        with agent.run(name) as run:
            run.call("launch", cases(name))
        project.cli("state", "snapshot")
        project.cli("token", "create", "--role", "agent")
    project.create("Second.")
    project.create("Third.")
    project.cli("compensate", "--release", "r1", "--yes")

    for words in map(str.split, lists):
        every = project.json(*words)
        made = [item.get("created_at") or item["effect"]["created_at"] for item in every]
        assert (len(every), made) == (3, sorted(made)), words
        assert project.json(*words, "--limit", 1) == every[-1:]
        assert project.json(*words, "--limit", 5) == every
        heading, *rows = project.cli(*words).stdout.splitlines()
        assert [row.split()[0] for row in (heading, *rows[:2])] == ["ID", every[1]["id"], every[2]["id"]]
        assert rows[-1].startswith("These are the latest 2;")
