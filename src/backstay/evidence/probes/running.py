"""Running probes, each in a contained worker of its own if it runs any code."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from backstay.core.errors import BackstayError
from backstay.core.policy import Policy
from backstay.core.release import Bundle
from backstay.evidence.contained.hosts import is_declared
from backstay.evidence.contained.worker import Contained
from backstay.evidence.probes.file import Probe, ProbesFile, read_probes
from backstay.evidence.probes.judging import problems_of
from backstay.evidence.probes.results import ProbeResult, Seen

T = TypeVar("T")
R = TypeVar("R")

# Named, not imported: the worker's side uses the runtime, which lies above this layer.
_WORKER = "backstay.runtime.probing"
_LONGEST_PROBE = 120.0
_MOST_AT_ONCE = 8


class Subject(NamedTuple):
    """What is probed."""

    release: str
    bundle: Bundle
    policy: Policy = Policy()


def run_file(subject: Subject, path: Path) -> list[ProbeResult]:
    file = read_probes(path)
    decided = observe_decisions(subject, file, file.probes)

    def run(name: str) -> ProbeResult:
        probe = file.probes[name]
        if probe.tool is not None and probe.tool not in subject.bundle.spec.tools:
            # One file serves every release. A renamed write tool is still caught, as one with no probe.
            return ProbeResult(name, "skipped", [f"{subject.release} has no tool {probe.tool}"], Seen())
        seen = decided.get(name) or observe(subject, file, path.parent, probe)
        problems = problems_of(seen, probe.expect, subject.release, subject.bundle.spec)
        return ProbeResult(name, "failed" if problems else "passed", problems, seen)

    return side_by_side(run, file.probes)


def side_by_side(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_AT_ONCE))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def observe_decisions(subject: Subject, file: ProbesFile, probes: dict[str, Probe]) -> dict[str, Seen]:
    """A release with no code has only the fence's decisions to show, so one worker can take a probe of each tool."""
    spec = subject.bundle.spec
    if any(tool.references() for tool in spec.tools.values()) or spec.contract.references():
        return {}
    plain = {probe.tool: name for name, probe in probes.items() if probe.payload is None and not probe.env}
    names = [name for tool, name in plain.items() if tool in spec.tools]
    if len(names) < 2:
        return {}
    # If it fails, each probe runs by itself, and says why.
    with suppress(BackstayError), Contained(subject.bundle, env=file.env) as worker:
        worker.call(f"{_WORKER}:start", subject.release, subject.policy)
        answers = {
            name: worker.call(f"{_WORKER}:perform", probes[name], f"probe-{names.index(name)}") for name in names
        }
        return {name: _without_scratch(msgspec.convert(seen, Seen), worker) for name, seen in answers.items()}
    return {}


def observe(subject: Subject, file: ProbesFile, folder: Path, probe: Probe) -> Seen:
    spec = subject.bundle.spec
    timeout = min(spec.timeout_of(probe.tool) + 2, _LONGEST_PROBE) if probe.tool else _LONGEST_PROBE
    with Contained(
        subject.bundle, env=file.env | probe.env, answers=probe.answers, hosts=file.hosts, programs=file.programs
    ) as worker:
        if file.fixture is not None:
            worker.copy_in(folder / file.fixture, fixture_place(spec.environment.workspace))
        try:
            worker.call(f"{_WORKER}:start", subject.release, subject.policy)
            # What a module sends as it is imported belongs to no one tool.
            worker.api.requests.clear()
            seen = msgspec.convert(worker.call(f"{_WORKER}:perform", probe, timeout=timeout), Seen)
        except BackstayError as error:
            seen = Seen(error=error.message)
        requests = list(worker.api.requests)
        own = [host for call in seen.calls if call.tool in spec.tools for host in spec.tools[call.tool].destinations]
        astray = [
            f"a request to {request.host}, which only another tool declares"
            for request in requests
            if seen.calls and not is_declared(own + file.hosts, request.host, request.port)
        ]
        seen = replace(
            seen,
            requests=[request.line for request in requests],
            bodies=[request.body for request in requests],
            browser=worker.browser(),
            stopped=list(dict.fromkeys(worker.stopped() + astray)),
        )
        return _without_scratch(seen, worker)


def fixture_place(workspace: str | None) -> str:
    path = PurePosixPath(workspace or "workspace")
    return "workspace" if path.is_absolute() or {"..", "~"} & set(path.parts) else str(path)


def _without_scratch(seen: Seen, worker: Contained) -> Seen:
    """The worker's folder has a new name each time."""
    text = msgspec.json.encode(seen).decode()
    root, home = worker.root.as_posix(), (worker.scratch / "home").as_posix()
    return msgspec.json.decode(text.replace(f"{root}/", "").replace(root, ".").replace(home, "~"), type=Seen)
