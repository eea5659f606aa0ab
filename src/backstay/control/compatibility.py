"""Whether a release can take over today's state and queue: the same question for a promotion and a rollback."""

from backstay.control.survey import Survey
from backstay.core.checks import Check
from backstay.core.release import Release
from backstay.core.snapshot import Stage
from backstay.core.wording import plural
from backstay.engine.catalog import Catalog
from backstay.engine.operations import Backend
from backstay.store import events, snapshots
from backstay.store.transaction import Transaction

GATE = "compatibility"


def prepare(backend: Backend, release_id: str) -> None:
    """On the operator's side, before a promotion. It starts no process unless the release has code to rehearse."""


def check_forward(tx: Transaction, catalog: Catalog, release: Release, stage: Stage) -> list[Check]:
    groups = Survey(tx, catalog, release, release.spec.contract.in_flight).look(tx).groups()
    return [
        Check(GATE, "failed", f"{release.id} can't read {plural(group.count, 'record')}, such as {group.examples[0]}")
        for group in groups
        if (group.verdict, group.fate) == ("unreadable", "read")
    ] or [Check(GATE, "passed", "it reads all the state and queued work that it will be handed")]


def before_promotion(tx: Transaction, catalog: Catalog, release: Release, stage: Stage) -> None:
    """Takes a snapshot if the release changes the state version. Call it before any stage changes."""
    from backstay.store import releases

    live = releases.live(tx)
    active = next((catalog.release(tx, row.id) for row in live if row.stage == Stage.ACTIVE), None)
    if (
        active
        and release.id not in {row.id for row in live}
        and active.spec.contract.state.writes != release.spec.contract.state.writes
    ):
        taken = snapshots.take(tx, "promotion", f"before {release.id}")
        events.record(tx, "state_snapshot", snapshot=taken.id, states=taken.states, reason=taken.reason)
