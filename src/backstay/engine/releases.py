"""Fetches a release and its files, for workers and operators."""

from backstay.core.errors import InvalidInput
from backstay.core.release import Bundle, Release, file_damage
from backstay.core.values import storable
from backstay.engine.operations import Context, Role, operation
from backstay.store import releases


@operation(Role.VIEWER)
def get_release(context: Context, release: str) -> Release:
    """A release, by id or by digest."""
    with context.read() as tx:
        return context.catalog.verified(tx, release)


@operation(Role.VIEWER)
def get_bundle(context: Context, release: str) -> Bundle:
    """A release with its stored files."""
    with context.read() as tx:
        found = context.catalog.verified(tx, release)
        bundle = Bundle(found.spec, releases.blobs(tx, found.spec.stored_files().values()))
    if damage := file_damage(found, bundle.blobs):
        raise damage
    return bundle


@operation(Role.VIEWER)
def get_file(context: Context, digest: str) -> bytes:
    """A stored file's content."""
    with context.read() as tx:
        content = releases.blobs(tx, [storable(digest)]).get(digest)
    if content is None:
        raise InvalidInput(f"no release of {context.agent} has an intact file with the digest {digest}")
    return content
