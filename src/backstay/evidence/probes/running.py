"""Starts the contained workers that a probes file describes, and runs each probe in one."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from backstay.child_process.fork_server import ForkServer
from backstay.child_process.sandbox import is_turned_off, require_containment
from backstay.core.errors import BackstayError
from backstay.core.outcomes import is_declared
from backstay.core.policy import Policy
from backstay.core.release import Bundle, Spec
from backstay.evidence.contained.databases import ScratchDatabases
from backstay.evidence.contained.fake_api import Answer
from backstay.evidence.contained.worker import ContainedProcess
from backstay.evidence.probes import AT_IMPORT, PROBES_NAME, ProbeResult, Seen
from backstay.evidence.probes.file import Probe, ProbesFile, read_probes
from backstay.evidence.probes.judging import fail_writes_that_only_get, problems_of
from backstay.manifest.checkout import checkout_files
from backstay.manifest.reading import find_manifest

# Every worker imports these sooner or later.
_PRELOADED = ("backstay.evidence.contained.guard", "backstay.store.sqlite", "jsonschema_rs")
# By a name in a release's code, the modules to import once for all workers. None reads a variable as it is imported.
_CLIENTS = {"httpx": ("httpx", "httpcore"), "requests": ("requests",), "urllib": ("urllib.request",)}
T = TypeVar("T")
R = TypeVar("R")
# Named, not imported: the worker's side uses the runtime, which lies above this layer.
_WORKER = "backstay.runtime.probing"
_LONGEST_PROBE = 120.0
_MOST_AT_ONCE = 8


class ProbeWorkers:
    """What the workers of one probes file share. `module` is the part of Backstay that they will run."""

    def __init__(self, bundle: Bundle, file: ProbesFile, folder: Path, module: str = _WORKER) -> None:
        self.file = file
        self._bundle = bundle
        self._folder = folder
        self._files = checkout_files(bundle)
        self._forks = ForkServer([module, *_PRELOADED, *_clients_of(bundle)])
        self._databases = ScratchDatabases(file.databases, folder)

    @contextmanager
    def open(self, probe: Probe, answers: Sequence[Answer]) -> Iterator[ContainedProcess]:
        """Yields a new worker, with its own copy of the fixture and the databases."""
        bundle, file = self._bundle, self.file
        with ContainedProcess(
            bundle,
            env=file.env | probe.env,
            answers=answers,
            hosts=file.hosts,
            programs=file.programs,
            databases=self._databases,
            forks=self._forks,
            files=self._files,
            runs_code=runs_code(bundle.spec, probe),
        ) as worker:
            if file.fixture is not None:
                worker.copy_in(self._folder / file.fixture, _fixture_place(bundle.spec.environment.workspace))
            yield worker

    def close(self) -> None:
        """Stops the servers that the workers shared."""
        self._forks.close()
        self._databases.close()


def _clients_of(bundle: Bundle) -> Iterator[str]:
    own = {PurePosixPath(part).stem for path in bundle.spec.stored_files() for part in path.split("/")}
    for name, modules in _CLIENTS.items():
        imports = re.compile(rb"(import|from|,) %s\b" % name.encode())
        if name not in own and any(map(imports.search, bundle.blobs.values())):
            yield from modules


def runs_code(spec: Spec, probe: Probe) -> bool:
    """Tells whether the probe's worker loads any of the user's code."""
    return bool(probe.task or any(tool.references() for tool in spec.tools.values()) or spec.contract.references())


def _fixture_place(workspace: str | None) -> str:
    path = PurePosixPath(workspace or "workspace")
    return "workspace" if path.is_absolute() or {"..", "~"} & set(path.parts) else str(path)


@contextmanager
def rehearsal_worker(bundle: Bundle, env: dict[str, str], programs: Sequence[str] = ()) -> Iterator[ContainedProcess]:
    """Yields a worker that has the databases of the nearest probes file, if they can be made here.

    Most readers need no database, so a broken probes file or a missing server must not stop a rollback.
    """
    with ExitStack() as stack:
        worker = None
        with suppress(BackstayError):
            manifest = find_manifest(Path.cwd())
            if manifest and (path := manifest.with_name(PROBES_NAME)).is_file():
                databases = stack.enter_context(closing(ScratchDatabases(read_probes(path).databases, path.parent)))
                worker = stack.enter_context(ContainedProcess(bundle, env=env, programs=programs, databases=databases))
        yield worker or stack.enter_context(ContainedProcess(bundle, env=env, programs=programs))


class ProbedRelease(NamedTuple):
    """The release to probe, and the policy that its calls are judged by."""

    release: str
    bundle: Bundle
    policy: Policy = Policy()


def run_file(subject: ProbedRelease, path: Path) -> list[ProbeResult]:
    """Runs and judges every probe of the file. It raises `NoContainment` if their code can't be run here."""
    file = read_probes(path)
    if any(runs_code(subject.bundle.spec, probe) for probe in file.probes.values()):
        require_containment()
    workers = ProbeWorkers(subject.bundle, file, path.parent)

    def run(name: str) -> ProbeResult:
        probe = file.probes[name]
        if probe.tool is not None and probe.tool not in subject.bundle.spec.tools:
            # One file serves every release. A renamed write tool is still caught, as one with no probe.
            return ProbeResult(name, "skipped", [f"{subject.release} has no tool {probe.tool}"], Seen())
        seen = decided.get(name) or observe(subject, workers, probe)
        problems = problems_of(seen, probe.expect, subject.release, subject.bundle.spec)
        return ProbeResult(name, "failed" if problems else "passed", problems, seen)

    with closing(workers):
        decided = observe_decisions(subject, workers, file.probes)
        return fail_writes_that_only_get(map_in_threads(run, file.probes))


def map_in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Maps the function over the items, as many at once as there are cores, and keeps their order."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_AT_ONCE))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def observe_decisions(subject: ProbedRelease, workers: ProbeWorkers, probes: dict[str, Probe]) -> dict[str, Seen]:
    """Runs one probe of each tool in a single worker, if the release has no code and so can leave no trace."""
    spec = subject.bundle.spec
    if runs_code(spec, Probe()):
        return {}
    plain = {probe.tool: name for name, probe in probes.items() if probe.payload is None and not probe.env}
    names = [name for tool, name in plain.items() if tool in spec.tools]
    if len(names) < 2:
        return {}
    # If it fails, each probe runs by itself, and says why.
    with suppress(BackstayError), workers.open(Probe(), ()) as worker:
        worker.call(f"{_WORKER}:start", subject.release, subject.policy)
        answers = {
            name: worker.call(f"{_WORKER}:perform", probes[name], f"probe-{names.index(name)}") for name in names
        }
        return {name: _without_scratch(msgspec.convert(seen, Seen), worker) for name, seen in answers.items()}
    return {}


def observe(subject: ProbedRelease, workers: ProbeWorkers, probe: Probe) -> Seen:
    """Runs one probe in a new worker."""
    spec, file = subject.bundle.spec, workers.file
    timeout = min(spec.timeout_of(probe.tool) + 2, _LONGEST_PROBE) if probe.tool else _LONGEST_PROBE
    with workers.open(probe, probe.answers) as worker:
        at_import = None
        try:
            worker.call(f"{_WORKER}:start", subject.release, subject.policy)
            at_import = worker.stopped()
            # What a module sends as it is imported belongs to no one tool.
            worker.forget_traffic()
            seen = msgspec.convert(worker.call(f"{_WORKER}:perform", probe, timeout=timeout), Seen)
        except BackstayError as error:
            seen = Seen(error=error.message)
        requests = list(worker.api.requests)
        own = [host for call in seen.calls if call.tool in spec.tools for host in spec.tools[call.tool].destinations]
        misdirected = [
            f"a request to {request.host}, which only another tool declares"
            for request in requests
            if seen.calls and not is_declared(own + file.hosts, request.host, request.port)
        ]
        stopped = [
            what + AT_IMPORT * (at_import is None or what in at_import) for what in worker.stopped()
        ] + misdirected
        connections = worker.connections()
        if connections.faked and not requests and not stopped:
            stopped = [f"a connection to {connections.faked[0]}, on which no HTTP request arrived"]
        seen = replace(
            seen,
            requests=[request.line for request in requests],
            bodies=[request.body for request in requests],
            browser=worker.browser(),
            stopped=list(dict.fromkeys(stopped)),
            databases=connections.databases,
            uncontained=is_turned_off() and runs_code(spec, probe),
        )
        return _without_scratch(seen, worker)


def _without_scratch(seen: Seen, worker: ContainedProcess) -> Seen:
    """Takes the worker's folder out of every path, since it has a new name each time."""
    text = msgspec.json.encode(seen).decode()
    root, home = worker.root.as_posix(), (worker.scratch / "home").as_posix()
    return msgspec.json.decode(text.replace(f"{root}/", "").replace(root, ".").replace(home, "~"), type=Seen)
