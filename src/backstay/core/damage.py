"""Checking a release against its digests."""

from collections.abc import Container

from backstay.core.errors import Damaged
from backstay.core.release import Release

_HOW_TO_MEND = "Mend it from the files that it was made of: `backstay release create DIR --reason TEXT`."


def spec_damage(release: Release) -> Damaged | None:
    """The error to raise if a release's prompts, tools and settings are not those that its digest names."""
    if release.spec.digest() == release.digest:
        return None
    return Damaged(f"{release.id} no longer matches its digest", hint=_HOW_TO_MEND)


def file_damage(release: Release, intact: Container[str]) -> Damaged | None:
    """The error to raise if the digest of one of a release's files is not among those of the intact ones."""
    for path, digest in release.spec.stored_files().items():
        if digest not in intact:
            return Damaged(f"the file {path} of {release.id} no longer matches its digest", hint=_HOW_TO_MEND)
    return None
