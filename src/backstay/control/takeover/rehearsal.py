"""`rehearse R`: everything that can be tried of a release on what has really happened, with nothing sent."""

from pathlib import Path

from backstay.control.takeover.compatibility import record_checks, rehearsal_checks
from backstay.control.takeover.records import recorded_calls
from backstay.control.takeover.rehearser import Rehearser, StateFolders
from backstay.control.takeover.survey import RecordGroup, audit
from backstay.core.checks import Check
from backstay.core.record import Record
from backstay.core.stored import PROVES_NOTHING, Pending
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.releases import get_bundle
from backstay.store import releases


class Rehearsal(Record, frozen=True):
    release: str
    passed: bool
    checks: list[Check]
    records: list[RecordGroup]


def rehearse(backend: Backend, release: str, root: Path | None = None, states: StateFolders | None = None) -> Rehearsal:
    """Runs on the caller's side, and records the result as evidence."""
    from backstay.evidence.rehearsal.calls import check_calls

    with Rehearser(backend, release, root, states) as rehearser:
        rehearser.run()
        rehearser.catch_up()
        target = rehearser.needs.release
        calls: dict[str, list[Pending]] = {}
        for source in backend.call(releases_to_replay, target):
            for tool, records in backend.call(recorded_calls, source).items():
                calls.setdefault(tool, []).extend(records)
        checks = [Check("calls", "off", "none is recorded yet")]
        if calls:
            checks = check_calls(target, backend.call(get_bundle, target), calls)
        return backend.call(conclude_rehearsal, target, checks, rehearser.has_read)


@operation(Role.VIEWER)
def releases_to_replay(context: Context, release: str) -> list[str]:
    """Those whose calls a release is rehearsed on: the live ones, and itself."""
    with context.read() as tx:
        return list(dict.fromkeys([*(row.id for row in releases.live(tx)), context.catalog.release(tx, release).id]))


@operation(Role.CI)
def conclude_rehearsal(context: Context, release: str, calls: list[Check], has_read: bool) -> Rehearsal:
    """Judge a release by its latest rehearsal, and record that."""
    with context.read() as tx:
        target = context.catalog.release(tx, release)
        groups = audit(tx, context.catalog, target).groups()
        ways = [f"Set those runs aside: `backstay runs park --unreadable-by {target.id} --reason TEXT`."]
        checks = record_checks(target, groups, ways, unread="warning" if has_read else "failed")
        checks += [*rehearsal_checks(tx, target), *calls]
    # Names only: a detail may quote a user's record.
    failed = [check.name for check in checks if check.blocks or PROVES_NOTHING in check.detail]
    passed = not failed
    with context.write() as tx:
        releases.add_evidence(tx, target.digest, "rehearsal", "rehearsal", {"passed": passed, "failed": failed})
    return Rehearsal(target.id, passed, checks, groups)


def rehearse_forward(backend: Backend, release_id: str, states: StateFolders | None = None) -> None:
    """On the operator's side, before a promotion. It starts no process unless the release has code to rehearse."""
    with Rehearser(backend, release_id, states=states) as rehearser:
        rehearser.run()
        rehearser.catch_up()
