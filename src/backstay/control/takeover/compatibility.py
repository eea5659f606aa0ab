"""Whether a release can take over today's state and queue: the same question for a promotion and a rollback."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from backstay.control.takeover.survey import RecordGroup, Survey, has_outside_checks
from backstay.core.checks import Check
from backstay.core.release import Release
from backstay.core.snapshot import Stage
from backstay.core.stored import KINDS, NOUNS, PROVES_NOTHING, Declared, format_of
from backstay.core.values import to_text
from backstay.core.wording import plural
from backstay.engine.catalog import Catalog
from backstay.store import events, rehearsals, releases, snapshots
from backstay.store.transaction import Transaction

COMPATIBILITY_GATE = "compatibility"
FRESH_SECONDS = 900
"""State outside Backstay changes unseen, so a check of it counts only this long."""

_CheckStatus = Literal["passed", "failed", "warning"]


def survey_forward(catalog: Catalog, release: Release) -> Survey:
    """A canary is held to what the release will need once it is active."""
    return Survey(catalog, release, release.spec.contract.in_flight)


def check_forward(tx: Transaction, catalog: Catalog, survey: Survey) -> list[Check]:
    release, groups = survey.target, survey.refresh(tx).groups()
    # Busy workers always save something after the rehearsal. Those records are read when their runs are entered.
    rehearsed = rehearsals.rehearsed(tx, release.id)
    lenient = bool(rehearsed and tx.now - rehearsed.read_until < FRESH_SECONDS)
    or_drains = ", or that has `in_flight: drain`" if survey.could_drain() else ""
    ways = [
        f"Set those runs aside: `backstay runs park --unreadable-by {release.id} --reason TEXT`.",
        f"Or make a release that reads them{or_drains}.",
    ]
    checks = record_checks(release, groups, ways, unread="warning" if lenient else "failed")
    # Unlike the target of a rollback, a candidate can still be mended.
    checks += [
        replace(check, status="failed") if PROVES_NOTHING in check.detail and check.name.startswith("check ") else check
        for check in rehearsal_checks(tx, release)
    ]
    if (active := _active(tx, catalog)) and active.id != release.id:
        fix = "A rollback will need a drain, a bridge, a restored snapshot or --park."
        checks += [Check("state", "warning", gap, fix) for gap in future_gaps(release, active)]
    named = [
        check if check.name == "state" else replace(check, detail=f"{check.name}: {check.detail}") for check in checks
    ]
    gaps = [check for check in named if check.status != "passed"]
    passed = Check(COMPATIBILITY_GATE, "passed", "\n".join(check.detail for check in named))
    # The ledger names what was waived, and that is never the whole gate.
    return [check if check.status == "waived" else replace(check, name=COMPATIBILITY_GATE) for check in gaps] or [
        passed
    ]


def snapshot_if_format_changes(tx: Transaction, catalog: Catalog, release: Release) -> None:
    """Takes a snapshot before a release that changes the state version first goes live. Call it before any change."""
    active = _active(tx, catalog)
    if active is None or any(row.id == release.id for row in releases.live(tx)):
        return
    before, after = active.spec.contract.state.writes, release.spec.contract.state.writes
    if before != after:
        taken = snapshots.take(tx, "promotion", f"before {release.id} took the state from version {before} to {after}")
        events.record(tx, "state_snapshot", snapshot=taken.id, states=taken.states, reason=taken.reason)


def _active(tx: Transaction, catalog: Catalog) -> Release | None:
    return next((catalog.release(tx, row.id) for row in releases.live(tx) if row.stage == Stage.ACTIVE), None)


def future_gaps(writer: Release, reader: Release) -> Iterator[str]:
    """What the writer may yet store that the reader's contract rules out."""
    for kind in KINDS:
        writes, reads = format_of(writer.spec, kind), format_of(reader.spec, kind)
        declared, record = Declared(reader.id, reads), f"a {NOUNS[kind]} that {reader.id} can't read"
        if problem := declared.problem(writes.writes, None):
            yield f"{writer.id} writes {record}: {problem}"
        elif declared.needs_body(writes):
            from backstay.compat import check_schemas

            found = check_schemas(True if writes.schema is None else writes.schema, reads.schema)
            if found.verdict == "incompatible":
                yield f"{writer.id} may write {record}, such as {to_text(found.witness)[:200]}"
            elif found.verdict == "undecided":
                yield f"{writer.id} may write {record}. {found.reason}"


def rehearsal_checks(tx: Transaction, target: Release) -> list[Check]:
    """What the release's own code said in its latest rehearsal."""
    rehearsed = rehearsals.rehearsed(tx, target.id)
    if rehearsed and tx.now - rehearsed.checked_at < FRESH_SECONDS:
        return rehearsed.checks
    if has_outside_checks(target.spec):
        detail = f"the checks of {target.id} have not been run in the last {FRESH_SECONDS // 60} minutes"
        return [Check("rehearsal", "failed", detail, f"Run `backstay rehearse {target.id}`.")]
    return []


def record_checks(
    target: Release,
    groups: list[RecordGroup],
    ways: list[str],
    *,
    unread: _CheckStatus,
    unreadable: _CheckStatus = "failed",
) -> list[Check]:
    """A line for each group, with real records. `ways` are the ways through, besides a bridge."""
    checks = []
    for group in groups:
        if group.fate == "parked" or (group.fate != "read" and group.verdict != "unreadable"):
            continue
        count = plural(group.count, "record")
        bridge = dict.fromkeys(
            f"Convert them: `backstay bridge add MODULE:FUNCTION --{example.kind} --from {example.writer} "
            f"--to {target.id}`."
            for example in group.examples
        )
        status: _CheckStatus
        if group.fate == "finished":
            status, fix = "warning", [*bridge]
            lead = f"{target.id} can't read {count} of finished runs, so it will refuse to continue them"
        elif group.fate == "drained":
            status, fix = "warning", [*bridge]
            lead = f"{target.id} can't read {count} of draining runs, so it will refuse any that outlasts the drain"
        elif group.verdict == "unreadable":
            status, lead, fix = unreadable, f"{target.id} can't read {count}", [*ways, *bridge]
        elif group.verdict == "unread" and unread == "failed":
            status, lead = unread, f"{count} not rehearsed"
            fix = [f"Run `backstay rehearse {target.id}` where its code loads.", *ways]
        elif group.verdict == "unread":
            status, lead, fix = unread, f"{count} not rehearsed yet; each is checked before it is handed over", []
        elif group.verdict == "restarted":
            status, lead, fix = "warning", f"a bridge declined {count}, so their runs start again with no state", []
        else:
            checks.append(Check("state", "passed", f"{count} converted by a bridge"))
            continue
        checks.append(Check("state", status, "\n".join([lead, *map(str, group.examples)]), "\n".join(fix) or None))
    return checks or [Check("state", "passed", f"{target.id} reads the saved state and queued work that it will get")]
