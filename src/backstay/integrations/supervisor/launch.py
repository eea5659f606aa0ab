"""Works out how a release's process is launched: its arguments, its variables and the folders that outlive it."""

import os
import posixpath
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from backstay.core.errors import InvalidInput, Refused
from backstay.core.release import Environment, Spec
from backstay.core.workers import environment_differences
from backstay.integrations.openclaw import resolve
from backstay.manifest.checkout import digests_of
from backstay.manifest.modules import import_roots
from backstay.manifest.openclaw import read_config

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")


@dataclass(frozen=True)
class SupervisedCommand:
    """The command as it was typed. Its paths were meant for one folder, and are used in another."""

    words: tuple[str, ...]
    project: Path
    typed_in: Path

    def arguments(self, release: str, spec: Spec, checkout: Path = Path()) -> list[str]:
        """Returns the words to run. A file of the release becomes the checkout's copy, and any other stays put."""
        files = digests_of(spec)

        def moved(word: str, is_program: bool) -> str:
            if is_program and os.sep not in word:
                return word  # It is looked up on PATH.
            option, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
            path = Path(os.path.normpath(self.typed_in / value))
            inside = path.relative_to(self.project).as_posix() if path.is_relative_to(self.project) else ""
            if inside in files:
                return f"{option}{equals}{checkout / inside}"
            if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
                return word
            if inside.endswith(_SCRIPTS) and not is_program:
                raise InvalidInput(
                    f"{inside} is not part of {release}, so it would not roll back",
                    hint="Add it to `files` in the manifest, and release that.",
                )
            return f"{option}{equals}{path}"

        return [moved(word, is_program=index == 0) for index, word in enumerate(self.words)]

    def uses_this_python(self) -> bool:
        """Whether the program is in the same environment as the Python that runs `exec`."""
        found = shutil.which(self.words[0])
        return found is not None and Path(found).absolute().parent == Path(sys.executable).parent


@dataclass(frozen=True)
class ProcessSetup:
    """The folders and variables that a release's process gets."""

    mounts: dict[str, Path]
    """Folders of the checkout that are links to persistent ones."""
    environment: Environment
    """The release's `environment`, as the process will really have it."""
    variables: dict[str, str]
    """The environment variables to add to the process's."""
    available: frozenset[str]
    """Variables that the process will find set."""


def process_setup(spec: Spec, project: Path, checkout: Path) -> ProcessSetup:
    """Works out a process's setup. Raises `Refused` if the runtime would use other folders than the release names."""
    declared = {name: written for name in ("workspace", "state_path") if (written := getattr(spec.environment, name))}
    persistent = {name: _persistent_path(project, written) for name, written in declared.items()}
    wanted = replace(spec.environment, **{name: str(path) for name, path in persistent.items()})
    mounts = {posixpath.normpath(at): persistent[name] for name, at in declared.items() if _is_below_the_project(at)}
    environment, variables, seen = Environment(), {}, dict(os.environ)
    if config := spec.runtime.openclaw:
        usual_state = persistent.get("state_path") or _persistent_path(project, "~/.openclaw")
        real = resolve(read_config(checkout / config), os.environ, checkout, usual_state)
        state = _outside(checkout, project, real.state_path, mounts)
        workspaces = [_outside(checkout, project, path, mounts) for path in real.workspaces.values()]
        for name, path in zip(real.workspaces, workspaces, strict=True):
            mounts[posixpath.join(posixpath.dirname(config), name)] = path
        persistent, seen = {"workspace": workspaces[0], "state_path": state}, real.variables
        environment = Environment(browser_profile=real.browser_profile, network=real.network)
        variables = {
            "OPENCLAW_CONFIG_PATH": str(checkout / config),
            "OPENCLAW_STATE_DIR": str(state),
            # Or it would hand a restart to a detached process, and replace itself in an update.
            "OPENCLAW_NO_RESPAWN": "1",
            "OPENCLAW_SUPERVISOR_MODE": "external",
        }
    environment = replace(environment, **{name: str(path) for name, path in persistent.items()})
    if differences := environment_differences(environment, wanted):
        raise Refused(
            f"OpenClaw would not run as the release says: {'; '.join(differences)}",
            hint="Unset the variable that moves it, or correct `environment` in the manifest and release that.",
        )
    variables |= {f"BACKSTAY_{name.upper()}": str(path) for name, path in persistent.items()}
    if spec.entry:
        # The checkout holds the whole agent, so it must outrank a copy that is installed.
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*import_roots(checkout), os.environ.get("PYTHONPATH")]))
    # A folder inside another is reached through that one's link.
    mounts = {name: path for name, path in mounts.items() if not any(name.startswith(f"{up}/") for up in mounts)}
    return ProcessSetup(mounts, environment, variables, frozenset(name for name, value in seen.items() if value))


def must_run_alone(spec: Spec) -> bool:
    """Returns whether a process of this release can't run beside one of another release.

    OpenClaw and a browser lock their folders, and a persistent folder can hold only one release's copy of a file.
    """
    persistent = filter(None, (spec.environment.workspace, spec.environment.state_path))
    folders = tuple(f"{posixpath.normpath(folder)}/" for folder in persistent)
    has_files_there = any(path.startswith(folders) for path in (*digests_of(spec), *spec.runtime.watch))
    return bool(spec.runtime.openclaw or spec.environment.browser_profile or has_files_there)


def _is_below_the_project(written: str) -> bool:
    folder = posixpath.normpath(written)
    return not folder.startswith(("~", "/")) and folder.partition("/")[0] not in (".", "..")


def _persistent_path(project: Path, written: str) -> Path:
    return Path(os.path.normpath(project / os.path.expanduser(written)))  # noqa: PTH111 - it must not raise on ~nobody


def _outside(checkout: Path, project: Path, path: Path, mounts: dict[str, Path]) -> Path:
    """Moves a path that is inside the checkout to the project, or it would be deleted with the checkout."""
    if not path.is_relative_to(checkout):
        return path
    inside = path.relative_to(checkout)
    if not inside.parts:
        raise Refused("OpenClaw's workspace or state would be the checkout itself", hint="Give it a folder of its own.")
    return mounts.setdefault(inside.as_posix(), project / inside)
