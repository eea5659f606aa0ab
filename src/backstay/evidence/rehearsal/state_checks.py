"""Runs the checks of state that Backstay doesn't hold: a checkpointer, a database, a runtime's config."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import apsw

from backstay.core.checks import Check
from backstay.core.errors import BackstayError, InvalidInput
from backstay.core.release import OutsideCheck
from backstay.core.stored import PROVES_NOTHING
from backstay.core.values import note, storable
from backstay.engine.processes.release_process import Checkout, ReleaseProcess
from backstay.engine.readers import answer_of
from backstay.engine.secrets import Secrets
from backstay.evidence.check_command import run_for_tail
from backstay.evidence.rehearsal.readers import ReaderProcess, without_tool_credentials
from backstay.manifest.functions import describe_error
from backstay.manifest.reading import find_manifest

RUNTIME = "runtime"
_CHECK_SECONDS = 300.0
_OUTPUT_KEPT = 1500
_SQLITE_HEADER = b"SQLite format 3\0"


def run_checks(
    readers: ReaderProcess, root: Path | None, states: Mapping[str, Path | None], *, is_first: bool
) -> list[Check]:
    """Runs each check on a copy of its state. Paths start at `root`, by default the nearest manifest's folder."""
    spec = readers.spec
    root = root or (manifest.parent if (manifest := find_manifest(Path.cwd())) else Path.cwd())
    known = [*spec.contract.checks, RUNTIME] if spec.runtime.check else [*spec.contract.checks]
    for name, path in states.items():
        if name not in known:
            raise InvalidInput(f"{readers.release} has no check {name}", hint=f"It has: {', '.join(known) or 'none'}.")
        if path and not path.exists():
            raise InvalidInput(f"there is no file or folder {path}")

    def source(name: str, path: str | None) -> Path | None:
        return states.get(name) or (root / Path(path).expanduser() if path else None)

    def unchecked(name: str, label: str, absent: Path) -> Check:
        if name in states:
            return Check(label, "waived", f"not checked: the operator says that {absent} doesn't exist yet")
        fix = f"Point at a copy with --state {name}=PATH. If no release has written it yet, add --state {name}=none."
        # Before the first release, nothing under Backstay can have written it.
        return Check(label, "warning" if is_first else "failed", f"not checked: there is no {absent} here", fix)

    checks = []
    for name, check in spec.contract.checks.items():
        label, path = f"check {name}", source(name, check.path)
        absent = path if path and not path.exists() else None
        checks.append(unchecked(name, label, absent) if absent else _check(readers, label, check, path))
    if spec.runtime.check:
        found, absent = _check_runtime(readers, source(RUNTIME, spec.environment.state_path))
        checks.append(unchecked(RUNTIME, RUNTIME, absent) if absent and not found.blocks else found)
    return checks


def _check(readers: ReaderProcess, label: str, check: OutsideCheck, source: Path | None) -> Check:
    release = readers.release
    try:
        with ExitStack() as exits:
            worker: ReleaseProcess = readers.worker
            if source is None:
                # There is nothing to copy, so the check has to reach the state itself.
                env = without_tool_credentials(readers.spec)
                worker = exits.enter_context(ReleaseProcess(readers.bundle, env, read_only=True))
            passed, said = _run_on_copy(worker, check, source)
            accepts_bad = passed and check.known_bad and _run_on_copy(worker, check, worker.root / check.known_bad)[0]
    except BackstayError as error:
        return _could_not_run(label, readers, error)
    if not passed:
        fix = f"Put that state in a form that {release} reads. Backstay doesn't hold it, so it can't park it."
        return Check(label, "failed", f"{release} can't read {check.path or 'its state'}: {said}", fix)
    if accepts_bad:
        fix = "Make the check reject that file, in a new release."
        return Check(label, "warning", f"it accepts {check.known_bad}, so it {PROVES_NOTHING}", fix)
    if check.known_bad is None:
        return Check(label, "warning", f"{said or 'it passed'}; with no known_bad, nothing shows that it can fail")
    return Check(label, "passed", f"{said or 'it passed'}; it rejects {check.known_bad}")


def _check_runtime(readers: ReaderProcess, source: Path | None) -> tuple[Check, Path | None]:
    """Runs the runtime's check command. It returns the result, and the state's path if there is none there.

    The command finds a copy of `environment.state_path` where the manifest says, inside the checkout.
    """
    spec, root = readers.spec, readers.worker.root
    inside = (root / (spec.environment.state_path or "")).resolve()
    place = inside if root in inside.parents and not inside.exists() else None
    if place is None and not any("{path}" in argument for argument in spec.runtime.check):
        # The command would never look at the copy, which can be very large.
        source = None
    absent = source if source and not source.exists() else None
    try:
        passed, said = _run_on_copy(
            readers.worker, OutsideCheck(command=spec.runtime.check), None if absent else source, place
        )
    except BackstayError as error:
        return _could_not_run(RUNTIME, readers, error), absent
    if not passed:
        fix = f"Put the config back as the runtime of {readers.release} has it, from a backup or by hand."
        return Check(RUNTIME, "failed", said, fix), absent
    return Check(RUNTIME, "passed", f"`{shlex.join(spec.runtime.check)}` passed"), absent


def _could_not_run(label: str, readers: ReaderProcess, error: BackstayError) -> Check:
    detail = Secrets(readers.spec).text(f"it could not be run: {error.message}")
    return Check(label, "failed", detail, error.hint or f"Run this where the code of {readers.release} runs.")


def _run_on_copy(
    worker: ReleaseProcess, check: OutsideCheck, source: Path | None, place: Path | None = None
) -> tuple[bool, str]:
    with tempfile.TemporaryDirectory(dir=worker.root.parent, ignore_cleanup_errors=True) as scratch:
        copy = None
        if source:
            _copy(source, copy := place or Path(scratch, source.resolve().name))
        passed, said = worker.call(
            f"{__name__}:_run", check.python, check.command, copy and str(copy), timeout=_CHECK_SECONDS
        )
    return passed, note(said.replace(f"{scratch}{os.sep}", "").replace(f"{worker.root}{os.sep}", ""))


def _copy(source: Path, destination: Path) -> None:
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, destination, copy_function=_copy_file, ignore_dangling_symlinks=True)
        else:
            _copy_file(str(source), str(destination))
    except (OSError, apsw.Error) as error:
        raise InvalidInput(f"{source} can't be copied: {error}") from None


def _copy_file(source: str, destination: str) -> None:
    """Copies a file. A live SQLite database is copied as of one moment, with what its log holds."""
    database, _, ending = source.rpartition("-")
    if not Path(source).is_file() or (ending in ("wal", "shm", "journal") and _is_database(database)):
        return
    if not _is_database(source):
        shutil.copyfile(source, destination)
        return
    with (
        closing(apsw.Connection(source, apsw.SQLITE_OPEN_READONLY)) as live,
        closing(apsw.Connection(destination)) as copy,
    ):
        live.set_busy_timeout(10_000)
        with copy.backup("main", live, "main") as backup:
            backup.step()
        # Closing then leaves one file, with no log beside it.
        copy.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _is_database(path: str) -> bool:
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def _run(child: Checkout, reference: str | None, command: list[str], path: str | None) -> tuple[bool, str]:
    if reference is None:
        return _run_command(child, command, path or "")
    function, secrets = child.loader.contract_function(child.spec, reference), Secrets(child.spec)
    try:
        answer = answer_of(function, Path(path) if path else None)
    except Exception as error:
        return False, secrets.text(storable(describe_error(error)))[:_OUTPUT_KEPT]
    if answer is False:
        return False, "it returned False"
    return True, secrets.text(answer) if isinstance(answer, str) else ""


def _run_command(child: Checkout, command: list[str], path: str) -> tuple[bool, str]:
    arguments = [argument.replace("{path}", path) for argument in command]
    environment = os.environ | {"BACKSTAY_STATE_PATH": path}
    status, tail = run_for_tail(child, arguments, _OUTPUT_KEPT, environment)
    if status == 0:
        return True, ""
    return False, f"`{shlex.join(command)}` exited with {status}: {tail}"
