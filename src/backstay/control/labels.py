"""Reads and sets a release's labels, such as its commit or image. They are outside its digest."""

from backstay.core.errors import InvalidInput, Refused
from backstay.core.snapshot import Stage
from backstay.core.values import checked_name
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.manifest.reading import check_name
from backstay.store import events
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

Labels = dict[str, str]

COMMIT = "commit"
MAX_LABELS = 50
_EVENT = "release_labelled"


def labels_of(tx: Transaction, release_id: str) -> Labels:
    """Returns the labels that a release has now."""
    latest = events.latest_of_agent(tx, [_EVENT], release_id)
    return latest.facts["labels"] if latest else {}


def label_candidate(tx: Transaction, row: ReleaseRow, labels: Labels) -> Labels:
    """Labels a release that has never served, and returns the labels that it then has.

    One that has served keeps its own, since they name what was really deployed.
    """
    return _update(tx, row.id, labels if row.stage == Stage.CANDIDATE else {})


@operation(Role.CI)
def label_release(context: Context, release: str, labels: Labels) -> Labels:
    """Set labels of a candidate, and return all that it has. An empty value removes a label."""
    with context.write() as tx:
        row = find_release(tx, release)
        if row.stage != Stage.CANDIDATE:
            message = f"{row.id} is no longer a candidate, and its labels say what a rollback to it must deploy"
            raise Refused(message, hint=f"An operator can change them: `backstay release label {row.id} NAME=VALUE`.")
        return _update(tx, row.id, labels)


@operation(Role.OPERATOR)
def relabel_release(context: Context, release: str, labels: Labels) -> Labels:
    """Set labels of any release, even one that has served, and return all that it has."""
    with context.write() as tx:
        return _update(tx, find_release(tx, release).id, labels)


def _update(tx: Transaction, release_id: str, changes: Labels) -> Labels:
    before = labels_of(tx, release_id)
    after = {name: value for name, value in (before | changes).items() if value}
    if len(after) > MAX_LABELS:
        raise InvalidInput(f"a release can have at most {MAX_LABELS} labels")
    for name, value in after.items():
        check_name(name)
        checked_name(value, f"the label {name}")
    if after != before:
        events.record(tx, _EVENT, release=release_id, labels=after)
    return after


def describe_labels(labels: Labels) -> str:
    """Returns labels as one line of text."""
    return ", ".join(f"{name} {value}" for name, value in labels.items())
