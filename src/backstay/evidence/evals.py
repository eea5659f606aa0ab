"""Runs a user's eval command on a release's files, and turns how it ended into a report."""

import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from backstay.child_process import start_process
from backstay.child_process.sandbox import Activity, Sandbox, everything_except
from backstay.core.errors import InvalidInput, Refused
from backstay.core.evidence import Case, EvalReport
from backstay.core.release import Bundle, Release, Spec
from backstay.engine.processes.eval_scope import EVAL_STORE, eval_scope
from backstay.engine.secrets import Secrets
from backstay.evidence.reports import read_report
from backstay.evidence.reports.common import WHOLE_RUN, ParsedReport, build_report, shorten
from backstay.manifest.checkout import checkout
from backstay.manifest.modules import import_roots
from backstay.manifest.secrets import PLACEHOLDER

MAX_COPIED = 100_000
_LEFT_OUT = frozenset({".git", ".backstay", "__pycache__", ".pytest_cache"})
_MARKS_OF_TOOLING = ("pyvenv.cfg", "CACHEDIR.TAG", "conda-meta")
_ALWAYS_COPIED = 2**20
_LARGE_FILES_COPIED = 2**28
"""Bytes in all. Further files of over `_ALWAYS_COPIED` are linked, and so can only be read."""
_WIDEST_COPIED = 1000
_REPORT_OPTIONS = {"pytest": ("--junitxml", "--junit-xml"), "promptfoo": ("-o", "--output")}
_STDERR = 2
_MOST_STOPS_SHOWN = 5


class EvalFolder:
    """The folder that an eval runs in: a checkout of the release, among copies of the project's other files.

    They are copies and not links, since a script that resolves its own path must find the release beside it.
    """

    def __init__(self, bundle: Bundle, root: Path, project: Path | None, of_releases: Collection[str]) -> None:
        """Fills `root`. `of_releases` are the paths of every release: one that this release lacks stays absent."""
        self.root = root
        self._project = project.resolve() if project else None
        self._left = MAX_COPIED
        self._bytes_left = _LARGE_FILES_COPIED
        self.originals = {self._project} if self._project else set()
        """What the command must not change: the project, and whatever its links lead to."""
        checkout(bundle, root)
        self._released = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
        self._taken = {*self._released, *(root / path for path in of_releases)}
        self._holding = {parent for path in self._taken for parent in path.parents}
        if self._project:
            self._copy(self._project, root)
        here = self.place(Path.cwd())
        self.cwd = here if here.is_relative_to(root) else root

    def place(self, path: Path) -> Path:
        """Returns where the command finds what its caller knows by this path."""
        path = Path(os.path.normpath(path.absolute()))
        for spelling in (path, Path(os.path.realpath(path))):
            if self._project and spelling.is_relative_to(self._project):
                return self.root / spelling.relative_to(self._project)
        return path

    def argument(self, text: str) -> str:
        """Returns the argument, with any path made absolute that would mean something else from this folder."""
        option, equals, value = text.partition("=") if text.startswith("-") else ("", "", text)
        path = value.partition("::")[0]
        if not path or "\n" in path:
            return text
        placed = self.place(Path(path))
        # An absolute path in the project that doesn't exist yet is one that the command will write.
        is_output = path.startswith(os.sep) and placed.is_relative_to(self.root)
        is_needed = placed.exists() if os.path.lexists(path) else is_output
        if not is_needed or Path(os.path.normpath(self.cwd / path)) == placed:
            return text
        return f"{option}{equals}{placed}{value[len(path) :]}"

    def changed(self) -> list[str]:
        """Lists the release's files that are no longer as they were checked out."""
        return [
            path.relative_to(self.root).as_posix()
            for path, content in self._released.items()
            if not path.is_file() or path.read_bytes() != content
        ]

    def _copy(self, source: Path, target: Path) -> None:
        entries = list(os.scandir(source))
        if target not in self._holding and _is_bulk(source.name, {entry.name for entry in entries}):
            _link_bulk(source, target, entries)
            return
        self._left -= len(entries)
        if self._left < 0:
            raise InvalidInput(
                f"{self._project} holds more than {MAX_COPIED:,} files to copy for the eval",
                hint="Put an empty CACHEDIR.TAG in each folder of data, which is then linked instead.",
            )
        target.mkdir(exist_ok=True)
        for entry in entries:
            copy = target / entry.name
            if entry.name in _LEFT_OUT or copy in self._taken or Path(entry.path) == self.root.parent:
                continue
            if entry.is_symlink() and copy not in self._holding:
                original = Path(os.path.realpath(entry))
                copy.symlink_to(self.place(original))
                self.originals |= {original} if original.is_file() or original.is_dir() else set()
            elif not os.access(entry, os.R_OK):
                continue
            elif entry.is_dir():
                self._copy(Path(entry.path), copy)
            elif copy in self._holding:
                continue
            elif entry.is_file() and (entry.name.endswith(".py") or self._has_room_for(entry.stat().st_size)):
                shutil.copy2(entry, copy)
            else:
                copy.symlink_to(entry.path)

    def _has_room_for(self, size: int) -> bool:
        if size <= _ALWAYS_COPIED:
            return True
        has_room = size <= self._bytes_left
        self._bytes_left -= size if has_room else 0
        return has_room


def _link_bulk(source: Path, target: Path, entries: list[os.DirEntry[str]]) -> None:
    if source.name != "node_modules":
        target.symlink_to(source, target_is_directory=True)
        return
    # Test runners write their caches here, so the folder itself is real.
    target.mkdir()
    for entry in entries:
        if not entry.name.startswith((".cache", ".vite")):
            (target / entry.name).symlink_to(entry.path)


def _is_bulk(name: str, names: set[str]) -> bool:
    """Says whether a folder holds installed packages, caches or data. Those import nothing of the project's."""
    if name == "node_modules" or not names.isdisjoint(_MARKS_OF_TOOLING):
        return True
    return len(names) > _WIDEST_COPIED and not any(entry.endswith(".py") for entry in names)


def _withheld_credentials(spec: Spec, keep: Collection[str] = ()) -> list[str]:
    """Lists the credentials that only write tools use, less those to keep."""
    tools = spec.tools.values()
    for_reads = {name for tool in tools if tool.effect == "read" for name in tool.credentials}
    return sorted(
        {name for tool in tools for name in tool.credentials} - {*for_reads, *spec.runtime.credentials, *keep}
    )


def run_command(
    release: Release,
    folder: EvalFolder,
    store: Path,
    command: Sequence[str],
    report: Path | None,
    keep: Collection[str],
) -> EvalReport:
    """Runs the command in the folder, where it can't change the project, and returns its report."""
    offered = store.with_name("report.json")
    named = report or _named_report(command)
    places = [*dict.fromkeys([folder.cwd / named, folder.place(named)])] if named else [offered]
    before = [_version(place) for place in places]
    scope = _scope_variables(release, store, keep)
    environment = _environment(folder) | scope | {"BACKSTAY_EVAL_REPORT": str(places[-1])}
    # These runners are asked for a report: their exit status would pass a suite that skips or asserts nothing.
    extra = ["--output", str(offered)] if not named and _runs(command, "promptfoo") and "eval" in command else []
    if not named and _runs(command, "pytest"):
        environment["PYTEST_ADDOPTS"] = f"{os.environ.get('PYTEST_ADDOPTS', '')} --junitxml={shlex.quote(str(offered))}"
    program = folder.argument(command[0]) if os.sep in command[0] else command[0]
    try:
        with eval_scope(scope):
            status = _run_contained([program, *map(folder.argument, command[1:]), *extra], folder, environment)
    except OSError as error:
        raise InvalidInput(f"{command[0]} can't be started: {error.strerror}") from None
    if changed := folder.changed():
        raise Refused(
            f"the command changed {', '.join(changed[:5])}, so what it tested is not {release.id}",
            hint="Have the eval leave the release's files alone.",
        )
    written = next((place for place, old in zip(places, before, strict=True) if _version(place) != old), None)
    if written is None and named and status == 0:
        raise InvalidInput(f"the command wrote no report at {named}", hint="Give --report the file that it writes.")
    if written is None:
        return _report_of_status(release, command, status)
    if named and not (named.exists() and named.samefile(written)):
        named.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(written, named)
    return _report_of_file(release, named or written, status)


@contextmanager
def keeping_report(command: Sequence[str], report: Path | None) -> Iterator[None]:
    """Puts the command's report file back as it was, after a block that runs the command on another release."""
    path = report or _named_report(command)
    content = path.read_bytes() if path and path.is_file() else None
    try:
        yield
    finally:
        if path and content is not None:
            path.write_bytes(content)


def _run_contained(command: list[str], folder: EvalFolder, environment: dict[str, str]) -> int:
    scratch, activity = folder.root.parent, Activity()
    sandbox = Sandbox([str(scratch), *everything_except(folder.originals)])
    environment = environment | _writable_folders(scratch, folder.originals)
    with start_process(command, sandbox, activity, cwd=folder.cwd, env=environment, stdout=_STDERR) as process:
        try:
            return process.wait()
        except BaseException:
            process.kill()
            raise
        finally:
            for what in list(dict.fromkeys(activity.stopped))[:_MOST_STOPS_SHOWN]:
                print(f"backstay: stopped {ascii(what)[1:-1]}", file=sys.stderr)


def _writable_folders(scratch: Path, originals: Collection[Path]) -> dict[str, str]:
    """Returns stand-ins for the home and temporary folders, where they hold the project and so take no new entry."""
    variables = {}
    for name, real in (("HOME", os.environ.get("HOME")), ("TMPDIR", tempfile.gettempdir())):
        if real and any(original.is_relative_to(Path(real).resolve()) for original in originals):
            (stand_in := scratch / name.lower()).mkdir()
            for entry in Path(real).absolute().iterdir() if name == "HOME" else ():
                (stand_in / entry.name).symlink_to(entry)
            variables[name] = str(stand_in)
    return variables


def _scope_variables(release: Release, store: Path, keep: Collection[str]) -> dict[str, str]:
    """Returns what every worker and gateway of the eval needs, whatever environment it is started with."""
    return {
        # Set, and not removed, so that a module can read one and a .env file can't put the real one back.
        **dict.fromkeys(_withheld_credentials(release.spec, keep), PLACEHOLDER),
        EVAL_STORE: str(store),
        "BACKSTAY_URL": str(store),
        "BACKSTAY_RELEASE": release.id,
        "BACKSTAY_RELEASE_DIGEST": release.digest,
        "BACKSTAY_MIGRATIONS": ",".join(release.spec.contract.migrations),
    }


def _environment(folder: EvalFolder) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != "BACKSTAY_TOKEN"}
    paths = [*import_roots(folder.root), *filter(None, inherited.get("PYTHONPATH", "").split(os.pathsep))]
    return inherited | {
        "PYTHONPATH": os.pathsep.join(paths),
        # Its cache knows a provider by its own file, so it would answer with another release's outputs.
        "PROMPTFOO_CACHE_ENABLED": "false",
        "PWD": str(folder.cwd),
    }


def _runs(command: Sequence[str], program: str) -> bool:
    return any(Path(word).name.partition("@")[0] == program for word in command)


def _named_report(command: Sequence[str]) -> Path | None:
    """Returns the report that the command line of a known runner asks for."""
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    options = [option for program, names in _REPORT_OPTIONS.items() if _runs(command, program) for option in names]
    files = [Path(value) for option, value in pairwise(words) if option in options]
    return next((file for file in files if file.suffix in (".xml", ".json")), None)


def _version(path: Path) -> tuple[int, int, int] | None:
    """Returns a file's inode, time and size, which tell a new report from one that an earlier run left."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_ctime_ns, stat.st_size


def _report_of_status(release: Release, command: Sequence[str], status: int) -> EvalReport:
    secrets = Secrets(release.spec)
    text = secrets.text(shlex.join([Path(command[0]).name, *command[1:]]))
    case = Case(WHOLE_RUN, "passed") if status == 0 else Case(WHOLE_RUN, "failed", _describe_exit(status))
    return build_report(ParsedReport("exit status", f"command:{shorten(text)}", [case], [release.digest]), secrets)


def _report_of_file(release: Release, path: Path, status: int) -> EvalReport:
    report = read_report(path, Secrets(release.spec))
    cases = list(report.cases)
    if status and not any(case.status in ("failed", "errored") for case in cases):
        cases.append(Case(WHOLE_RUN, "errored", _describe_exit(status)))
    return replace(report, cases=cases, release_digest=report.release_digest or release.digest)


def _describe_exit(status: int) -> str:
    return f"the command was ended by signal {-status}" if status < 0 else f"the command exited with {status}"
