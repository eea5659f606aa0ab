"""Starts the contained workers that a probes file describes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path, PurePosixPath

from backstay.child_process.fork_server import ForkServer
from backstay.core.errors import BackstayError
from backstay.core.release import Bundle, Spec
from backstay.evidence.contained.databases import ScratchDatabases
from backstay.evidence.contained.fake_api import Answer
from backstay.evidence.contained.worker import Contained
from backstay.evidence.probes import PROBES_NAME
from backstay.evidence.probes.file import Probe, ProbesFile, read_probes
from backstay.manifest.locate import find_manifest

# Every worker imports these sooner or later.
_PRELOADED = ("backstay.evidence.contained.guard", "backstay.store.sqlite", "jsonschema_rs")
# By a name in a release's code, the modules to import once for all workers. None reads a variable as it is imported.
_CLIENTS = {"httpx": ("httpx", "httpcore"), "requests": ("requests",), "urllib": ("urllib.request",)}


class ProbeWorkers:
    """What the workers of one probes file share. `module` is the part of Backstay that they will run."""

    def __init__(self, bundle: Bundle, file: ProbesFile, folder: Path, module: str) -> None:
        self.file = file
        self._bundle = bundle
        self._folder = folder
        self._forks = ForkServer([module, *_PRELOADED, *_clients_of(bundle)])
        self._databases = ScratchDatabases(file.databases, folder)

    @contextmanager
    def open(self, probe: Probe, answers: Sequence[Answer]) -> Iterator[Contained]:
        """Yields a new worker, with its own copy of the fixture and the databases."""
        bundle, file = self._bundle, self.file
        with Contained(
            bundle,
            env=file.env | probe.env,
            answers=answers,
            hosts=file.hosts,
            programs=file.programs,
            databases=self._databases,
            forks=self._forks,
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
def rehearsal_worker(bundle: Bundle, env: dict[str, str], programs: Sequence[str] = ()) -> Iterator[Contained]:
    """Yields a worker that has the databases of the nearest probes file, if they can be made here.

    Most readers need no database, so a broken probes file or a missing server must not stop a rollback.
    """
    with ExitStack() as stack:
        worker = None
        with suppress(BackstayError):
            manifest = find_manifest(Path.cwd())
            if manifest and (path := manifest.with_name(PROBES_NAME)).is_file():
                databases = stack.enter_context(closing(ScratchDatabases(read_probes(path).databases, path.parent)))
                worker = stack.enter_context(Contained(bundle, env=env, programs=programs, databases=databases))
        yield worker or stack.enter_context(Contained(bundle, env=env, programs=programs))
