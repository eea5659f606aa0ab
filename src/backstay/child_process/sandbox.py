"""What a contained process may do, and whether this machine can enforce that."""

import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from backstay.core.errors import Refused
from backstay.core.record import Record

UNCONTAINED = "BACKSTAY_UNCONTAINED"
"""The variable that `--uncontained` sets to 1."""


class Sandbox(Record, frozen=True):
    """The limits on a process and on all that it starts. It may read whatever its user may."""

    writable: list[str]
    """The files and folders that it may change, with no symbolic link in their paths."""
    reachable: list[str] | None = None
    """Each `IP:PORT` or Unix socket that it may connect to. None leaves the network and other processes open."""


@dataclass
class Activity:
    """What contained processes tried, in order."""

    stopped: list[str] = field(default_factory=list)
    """A description of each action that was denied."""
    reached: list[str] = field(default_factory=list)
    """The address of each connection that was allowed."""


class NoContainment(Refused):
    """This machine can't contain a process, and the user has not chosen to do without."""


def enforced(sandbox: Sandbox) -> Sandbox | None:
    """Returns the sandbox to apply, or None if the user turned containment off."""
    require_containment()
    return None if is_turned_off() else sandbox


def require_containment() -> None:
    """Raises `NoContainment` unless a release's code can be contained or the user turned containment off."""
    if not is_turned_off() and (reason := why_unavailable()):
        raise NoContainment(
            f"the release's code was not run, because this machine can't contain it ({reason}). Use Linux 5.13 or "
            "later with Landlock, or pass --uncontained if the code can reach nothing that matters from here"
        )


def is_turned_off() -> bool:
    """Tells whether the user chose to run code uncontained."""
    return os.environ.get(UNCONTAINED) == "1"


@cache
def why_unavailable() -> str | None:
    """Says what this machine lacks, or returns None if it can contain a process."""
    if sys.platform != "linux":
        return "it doesn't run Linux"
    from backstay.child_process.linux import missing_support

    return missing_support()


def everything_except(protected: Collection[Path]) -> list[str]:
    """Lists the paths that cover the file system, less `protected`.

    Landlock can only allow, so the folders above a protected path are left out, and their other entries listed.
    """
    above = {parent for path in protected for parent in path.parents}

    def cover(path: Path) -> Iterator[str]:
        if path in protected or os.path.islink(path):  # noqa: PTH114 (it doesn't raise)
            return
        if path not in above:
            yield str(path)
        elif os.access(path, os.R_OK) and path.is_dir():
            for entry in path.iterdir():
                yield from cover(entry)

    return list(cover(Path("/")))
