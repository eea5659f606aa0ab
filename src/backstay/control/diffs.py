"""What changed between two releases."""

from backstay.core.record import Record
from backstay.core.widening import widenings
from backstay.engine.operations import Context, Role, operation
from backstay.manifest.diff import ComponentChange, diff_specs
from backstay.store import releases

_DAMAGED = b"(damaged: it no longer matches its digest)\n"


class Diff(Record, frozen=True):
    before: str
    after: str
    changed: list[str]
    components: list[ComponentChange]
    widens: list[str]
    """What the later release may do that the earlier could not."""


@operation(Role.VIEWER)
def diff_releases(context: Context, before: str, after: str) -> Diff:
    """The components that differ, line by line."""
    with context.read() as tx:
        old, new = context.catalog.release(tx, before), context.catalog.release(tx, after)
        old_files, new_files = old.spec.stored_files().items(), new.spec.stored_files().items()
        blobs = releases.blobs(tx, (digest for _, digest in old_files ^ new_files))
        components = diff_specs(
            old.spec, new.spec, lambda digest: blobs.get(digest) or releases.blobs(tx, [digest]).get(digest, _DAMAGED)
        )
    return Diff(old.id, new.id, [change.component for change in components], components, widenings(old.spec, new.spec))
