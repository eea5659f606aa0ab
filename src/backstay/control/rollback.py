"""Rolling back, as a whole, to a release that is known to work."""

from backstay.control.known_good import PARTS, known_good
from backstay.control.stages import make_live, on_the_wire, supersede
from backstay.core.calls import Effect, Outcome
from backstay.core.checks import Check, refuse_if_blocked
from backstay.core.checks import waive as apply_waivers
from backstay.core.errors import Refused
from backstay.core.record import Record
from backstay.core.release import InFlight
from backstay.core.snapshot import Stage
from backstay.core.values import checked_reason
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, events, intents, releases


class Rollback(Record, frozen=True):
    target: str
    revoked: list[str]
    checks: list[Check]
    standing: int
    on_the_wire: list[Effect]


@operation(Role.OPERATOR)
def rollback(
    context: Context,
    reason: str,
    release: str | None = None,
    in_flight: InFlight = "replan",
    waive: tuple[str, ...] = (),
) -> Rollback:
    """Make a known-good release active, and revoke every other live one."""
    reason = checked_reason(reason)
    with context.write() as tx:
        earlier = [row for row in releases.every(tx) if row.activated_at_epoch and row.stage != Stage.ACTIVE]
        earlier.sort(key=lambda row: -(row.activated_at_epoch or 0))
        options = [
            (row, apply_waivers(known_good(tx, context.catalog, row), waive, PARTS))
            for row in ([find_release(tx, release)] if release else earlier)
        ]
        if not options:
            raise Refused("no earlier release was ever active", hint="`backstay halt` stops all writes.")
        target, checks = next((option for option in options if not any(c.blocks for c in option[1])), options[0])
        refuse_if_blocked(f"rolling back to {target.id}", checks)
        drain_seconds = context.catalog.snapshot(tx).policy.drain_timeout
        epoch = agents.raise_epoch(tx)
        revoked = [row for row in releases.live(tx) if row.id != target.id]
        for row in revoked:
            supersede(tx, row, in_flight, drain_seconds)
            releases.update(tx, row.id, revoked=True)
        make_live(tx, target, Stage.ACTIVE, epoch)
        ids = [row.id for row in revoked]
        waived = [check.name for check in checks if check.status == "waived"]
        events.record(tx, "rolled_back", release=target.id, revoked=ids, epoch=epoch, waived=waived, reason=reason)
        standing = sum(intents.count_writes(tx, row.id).get(Outcome.SUCCEEDED, 0) for row in revoked)
        return Rollback(target.id, ids, checks, standing, on_the_wire(tx, context.catalog))
