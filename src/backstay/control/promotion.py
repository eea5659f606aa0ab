"""Promoting a release through its gates."""

from backstay.control.known_good import check_evals
from backstay.control.stages import make_live, on_the_wire, supersede
from backstay.core.calls import Effect
from backstay.core.checks import Check, refuse_if_blocked
from backstay.core.checks import waive as apply_waivers
from backstay.core.record import Record
from backstay.core.release import InFlight
from backstay.core.snapshot import Stage
from backstay.core.values import checked_reason
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, events, releases

WAIVABLE_GATES = ("eval", "pinned", "probe", "workers")


class Promotion(Record, frozen=True):
    release: str
    stage: Stage
    previous: str | None
    checks: list[Check]
    in_flight: InFlight
    runs: int
    """Unfinished runs of the releases that it superseded."""
    on_the_wire: list[Effect]


@operation(Role.OPERATOR)
def promote(context: Context, release: str, waive: tuple[str, ...] = (), reason: str | None = None) -> Promotion:
    """Make a release active, if the evidence on record passes every gate."""
    if waive or reason:
        reason = checked_reason(reason)
    with context.write() as tx:
        row = find_release(tx, release)
        target = context.catalog.release(tx, row.id)
        snapshot = context.catalog.snapshot(tx)
        checks = apply_waivers([check_evals(tx, target, snapshot.policy.evals)], waive, WAIVABLE_GATES)
        refuse_if_blocked(f"promoting {row.id}", checks)
        previous = snapshot.active.id if snapshot.active else None
        mode, touched = target.spec.contract.in_flight, 0
        if row.stage != Stage.ACTIVE:
            epoch = agents.raise_epoch(tx)
            for other in releases.live(tx):
                if other.id != row.id:
                    touched += supersede(tx, other, mode, snapshot.policy.drain_timeout)
            make_live(tx, row, Stage.ACTIVE, epoch)
            waived = [check.name for check in checks if check.status == "waived"]
            events.record(
                tx,
                "promoted",
                release=row.id,
                stage=Stage.ACTIVE,
                previous=previous,
                epoch=epoch,
                waived=waived,
                reason=reason,
                in_flight=mode,
            )
        return Promotion(row.id, Stage.ACTIVE, previous, checks, mode, touched, on_the_wire(tx, context.catalog))
