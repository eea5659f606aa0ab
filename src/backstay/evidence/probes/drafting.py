"""Drafts `probes.yaml` from what a release really does."""

import io
import json
import os
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from backstay.core.calls import Outcome
from backstay.core.canonical import without_defaults
from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.evidence.probes import Seen
from backstay.evidence.probes.file import Expectation, ExpectedCall, ExpectedRequest, Probe, ProbesFile, read_probes
from backstay.evidence.probes.guesses import ProbeGuesses, sample_arguments
from backstay.evidence.probes.judging import problems_of
from backstay.evidence.probes.running import (
    ProbedRelease,
    ProbeWorkers,
    map_in_threads,
    observe,
    observe_decisions,
)
from backstay.manifest.reading import MAX_DOCUMENT_BYTES, read_text, suggest

_HEADING = """\
# Each probe runs a tool's real code against a fake API. `expect` was recorded from one release:
# read it, correct what is wrong, and commit it. Editing this file makes no new release.
"""
_MOST_GUESSES = 12
_LONGEST_TEXT = 500
_LONGEST_LINE = 70


class DraftedProbe(Record, frozen=True):
    """A probe that was added to the file, or recorded again."""

    name: str
    probe: Probe
    problems: list[str]
    """If there are any, the probe was saved with nothing recorded."""
    seen: Seen


def draft_probes(
    subject: ProbedRelease,
    path: Path,
    again: Collection[str] = (),
    hosts: Collection[str] = (),
    may_be_read: Callable[[DraftedProbe], object] | None = None,
) -> list[DraftedProbe]:
    """Adds a probe for each write tool that has none, and records `expect` where it is missing or named in `again`.

    The file need not exist. Its comments and its other probes are kept, and `hosts` are added to its own.
    A probe for which `may_be_read` is true passes whether its tool is a read or a write.
    """
    file = read_probes(path) if path.exists() else ProbesFile()
    file = replace(file, hosts=list(dict.fromkeys([*file.hosts, *hosts])))
    tools = subject.bundle.spec.tools
    if unknown := [name for name in again if name not in file.probes]:
        raise InvalidInput(f"{path} has no probe {unknown[0]}", hint=suggest(unknown[0], file.probes))
    wanted = {
        name: probe
        for name, probe in file.probes.items()
        if (name in again or probe.expect == Expectation()) and probe.tool in (None, *tools)
    }
    probed = {tool for probe in file.probes.values() for tool in _tools_sent(probe)}
    for name, tool in tools.items():
        if tool.effect == "write" and name not in probed:
            arguments = sample_arguments(tool.schema, subject.policy.arguments.get(name))
            names = (f"{name}-{number}" if number > 1 else name for number in range(1, len(file.probes) + 2))
            wanted[next(free for free in names if free not in file.probes)] = Probe(name, arguments)
    workers = ProbeWorkers(subject.bundle, file, path.parent)

    def draft(name: str) -> DraftedProbe:
        seen = decided.get(name)
        if seen and not problems_of(seen, Expectation(), subject.release, subject.bundle.spec):
            return DraftedProbe(name, replace(wanted[name], expect=_expectation(seen, seen)), [], seen)
        return _record(subject, workers, name, wanted[name])

    with closing(workers):
        decided = observe_decisions(subject, workers, wanted)
        drafts = map_in_threads(draft, wanted)
    drafts = [_with_any_effect(each) if may_be_read and may_be_read(each) else each for each in drafts]
    if drafts:
        _save(path, file, drafts)
    return drafts


def _with_any_effect(drafted: DraftedProbe) -> DraftedProbe:
    expect = drafted.probe.expect
    calls = expect.calls and [replace(call, effect=None) for call in expect.calls]
    return replace(drafted, probe=replace(drafted.probe, expect=replace(expect, calls=calls)))


def _tools_sent(probe: Probe) -> list[str | None]:
    calls = probe.expect.calls
    return [probe.tool] if calls is None else [call.tool for call in calls if call.ending != Outcome.BLOCKED]


def _record(subject: ProbedRelease, workers: ProbeWorkers, name: str, probe: Probe) -> DraftedProbe:
    guesses = ProbeGuesses(probe)
    for _ in range(_MOST_GUESSES):
        seen = observe(subject, workers, tried := guesses.probe)
        problems = problems_of(seen, Expectation(), subject.release, subject.bundle.spec)
        if not problems:
            # A second run tells what is fixed from what is an id or a time.
            expect = _expectation(seen, observe(subject, workers, tried))
            return DraftedProbe(name, replace(tried, expect=expect), [], seen)
        if seen.stopped or not guesses.learn(problems[0], answered=bool(seen.requests)):
            break
    return DraftedProbe(name, tried, problems, seen)


def _expectation(seen: Seen, again: Seen) -> Expectation:
    """Returns what two runs of a probe have in common."""
    calls = [
        ExpectedCall(call.tool, call.args if call in again.calls else None, call.effect, call.decision)
        for call in seen.calls
    ]
    requests = None
    if len(seen.requests) == len(again.requests):
        pairs = zip(seen.requests, again.requests, seen.bodies, again.bodies, strict=True)
        requests = [ExpectedRequest(_fixed_path(a, b), _fixed(body, other)) for a, b, body, other in pairs]
    browser = _fixed(seen.browser, again.browser) if seen.browser and len(seen.browser) == len(again.browser) else None
    environment = seen.environment if seen.environment == again.environment else Expectation().environment
    return Expectation(calls, requests, browser, environment)


def _fixed_path(line: str, other: str) -> str:
    steps, others = line.split("/"), other.split("/")
    return "/".join(_fixed(steps, others)) if len(steps) == len(others) else f"{steps[0]}/*"


def _fixed(value: Any, other: Any) -> Any:
    """Returns the value, with `*` for each part that differs in `other` or is very long."""
    if isinstance(value, dict) and isinstance(other, dict):
        return {key: _fixed(item, other[key]) for key, item in value.items() if key in other}
    if isinstance(value, list) and isinstance(other, list) and len(value) == len(other):
        return list(map(_fixed, value, other))
    return value if value == other and len(str(value)) <= _LONGEST_TEXT else "*"


def _save(path: Path, file: ProbesFile, drafts: list[DraftedProbe]) -> None:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width, yaml.allow_duplicate_keys = True, 1 << 16, False
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = read_text(path, MAX_DOCUMENT_BYTES) if path.exists() else _HEADING
    document = yaml.load(text)
    stream = io.StringIO()
    if document is None:
        stream.write(text.rstrip("\n") + "\n")
        document = CommentedMap()
    if file.hosts != (document.get("hosts") or []):
        document["hosts"] = _styled(file.hosts)
    entries = document["probes"] = document.get("probes") or CommentedMap()
    for draft in drafts:
        old = without_defaults(file.probes.get(draft.name, Probe()))
        entry = entries.setdefault(draft.name, CommentedMap())
        for key, value in without_defaults(draft.probe).items():
            if value != old.get(key):
                entry[key] = _styled(value)
    yaml.dump(document, stream)
    # Beside it and then moved, so that an interruption leaves the old file whole.
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    partial.write_text(stream.getvalue(), encoding="utf-8")
    partial.replace(target)


def _styled(value: Any) -> Any:
    """Returns the value for ruamel.yaml to write, on one line if it is short."""
    styled: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        styled = CommentedMap((key, _styled(item)) for key, item in value.items())
    elif isinstance(value, list):
        styled = CommentedSeq(map(_styled, value))
    else:
        return DoubleQuotedScalarString(value) if isinstance(value, str) and not value.isprintable() else value
    lists_mappings = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if len(json.dumps(value)) <= _LONGEST_LINE and not lists_mappings:
        styled.fa.set_flow_style()
    return styled
