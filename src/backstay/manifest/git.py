"""Finding the git commit that a release's files came from."""

import os
import subprocess
from functools import partial
from pathlib import Path
from typing import NamedTuple

from backstay.core.release import Spec
from backstay.manifest.checkout import digests_of


class Commit(NamedTuple):
    """The commit that is checked out in a manifest's folder."""

    id: str
    """The hash, followed by `-dirty` if a file of the release differs from that commit."""
    subject: str


def find_commit(manifest: Path, spec: Spec) -> Commit | None:
    """Returns None if git is not installed, or the manifest is in no repository that has a commit."""
    git = partial(_git, manifest)
    try:
        commit, _, subject = git("log", "-1", "--no-show-signature", "--format=%H %s").strip().partition(" ")
        tracked = set(git("ls-tree", "-r", "-z", "--name-only", "HEAD").split("\0"))
        changed = set(git("diff", "-z", "--name-only", "--relative", "HEAD").split("\0"))
    except (OSError, subprocess.CalledProcessError):
        return None
    # A submodule is listed by its folder alone.
    files = [{path, *map(str, Path(path).parents)} for path in (manifest.name, *digests_of(spec))]
    is_clean = all(names & tracked and not names & changed for names in files)
    return Commit(commit if is_clean else f"{commit}-dirty", subject)


def is_behind(manifest: Path, commit: str) -> bool:
    """Returns whether the checked-out commit is an ancestor of another. False if this clone lacks that one."""
    try:
        _git(manifest, "merge-base", "--is-ancestor", "--end-of-options", "HEAD", commit)
        return _git(manifest, "rev-list", "-1", "--end-of-options", f"HEAD..{commit}") != ""
    except (OSError, subprocess.CalledProcessError):
        return False


def _git(manifest: Path, *words: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(manifest.parent), *words]
    return os.fsdecode(subprocess.run(command, capture_output=True, check=True).stdout)
