"""Reads `probes.yaml`. It is no part of a release's digest, so adding a probe makes no new release."""

import re
from pathlib import Path
from typing import Any, Literal

from msgspec import field

from backstay.core.calls import Outcome
from backstay.core.record import Record
from backstay.core.release import Environment
from backstay.evidence.contained.databases import Database
from backstay.evidence.contained.fake_api import Answer
from backstay.evidence.probes import Decision
from backstay.manifest.checks import check_count, check_reference
from backstay.manifest.documents import load_document, locating
from backstay.manifest.reading import Mistake, check_name, under

MAX_PROBES = 1000

Ending = Literal["SUCCEEDED", "FAILED", "NOT_SENT", "UNKNOWN", "BLOCKED"]


class ExpectedCall(Record, frozen=True):
    """A call that a probe must make. A field that is None is not compared."""

    tool: str
    args: dict[str, Any] | None = None
    effect: Literal["read", "write"] | None = None
    decision: Decision | None = None
    outcome: Ending | None = None

    @property
    def ending(self) -> Outcome:
        """The outcome that the call must have."""
        return Outcome(self.outcome or ("BLOCKED" if self.decision == "blocked" else "SUCCEEDED"))


class ExpectedRequest(Record, frozen=True):
    """A request that the fake API must get, as `METHOD host/path`."""

    request: str
    body: Any = None
    """A mapping may leave keys out, and `*` in text stands for anything."""


class Expectation(Record, frozen=True):
    """What a probe must do. A part that is left out is not compared, except that every call must succeed."""

    calls: list[ExpectedCall] | None = None
    requests: list[ExpectedRequest] | None = None
    browser: list[str] | None = None
    environment: Environment = Environment()


class Probe(Record, frozen=True):
    """One fixed task: either a call of `tool` with `args`, or a `task` function."""

    tool: str | None = None
    args: dict[str, Any] = {}
    context: dict[str, Any] | str | None = None
    """What a framework would inject into the tool: its fields, or a `module:function` that returns it."""
    task: str | None = None
    """`module:function`, which is given the run."""
    payload: Any = None
    env: dict[str, str] = {}
    answers: list[Answer] = []
    expect: Expectation = field(default_factory=Expectation)


class ProbesFile(Record, frozen=True):
    """The probes, and the settings that all their workers share."""

    env: dict[str, str] = {}
    fixture: str | None = None
    programs: list[str] = []
    hosts: list[str] = []
    """Hosts to fake besides the tools' destinations, such as that of a task's model."""
    databases: dict[str, Database] = {}
    """Scratch databases, by the variable in which a tool finds each."""
    probes: dict[str, Probe] = {}


def read_probes(path: Path) -> ProbesFile:
    """Reads and checks a probes file. An error names the line."""
    document = load_document(path, ProbesFile)
    file = document.value
    with locating(path, document.lines):
        if len(file.probes) > MAX_PROBES:
            raise Mistake(("probes",), f"there are more than {MAX_PROBES:,} probes")
        if file.fixture is not None and not (path.parent / file.fixture).is_dir():
            raise Mistake(("fixture",), f"there is no folder {file.fixture}", hint="It is relative to this file.")
        _check_variables(file.env, "env")
        _check_variables({name: database.url or "" for name, database in file.databases.items()}, "databases")
        for name, database in file.databases.items():
            _check_database(name, database, path.parent)
        for name, probe in file.probes.items():
            with under("probes", name):
                _check_probe(name, probe)
    return file


def _check_probe(name: str, probe: Probe) -> None:
    check_name(name)
    if (probe.tool is None) == (probe.task is None):
        raise Mistake(("probes", name), "give either tool or task")
    if probe.task is not None:
        with under("probes", name, "task"):
            check_reference(probe.task)
    if isinstance(probe.context, str):
        with under("probes", name, "context"):
            check_reference(probe.context)
    if probe.context is not None and probe.tool is None:
        raise Mistake(("probes", name, "context"), "a task gives its own calls their context, with context=")
    _check_variables(probe.env, "probes", name, "env")
    for index, answer in enumerate(probe.answers):
        if not 200 <= answer.status <= 599:
            raise Mistake(("probes", name, "answers", index, "status"), "must be from 200 to 599")
        check_count(answer.times, "probes", name, "answers", least=1)


def _check_database(name: str, database: Database, folder: Path) -> None:
    if (database.kind is None) == (database.url is None) or (database.url and (database.setup or database.scheme)):
        raise Mistake(("databases", name), "give either kind, with any setup and scheme, or url")
    address = re.match(r"[\w+]+://(?:[^/?#\[\]]*@)?[\w.-]+:(\d{1,5})(?:$|[/?])", database.url or "", re.ASCII)
    if database.url is not None and not (address and 0 < int(address[1]) < 2**16):
        raise Mistake(("databases", name, "url"), "must name a host and a port, as in redis://127.0.0.1:6380/0")
    if database.setup is not None and not (folder / database.setup).is_file():
        hint = "It is relative to this file."
        raise Mistake(("databases", name, "setup"), f"there is no file {database.setup}", hint=hint)


def _check_variables(variables: dict[str, str], *keys: str) -> None:
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name) or "\0" in value:
            raise Mistake((*keys, name), "this can't be an environment variable")
