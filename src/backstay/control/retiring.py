"""Taking a release out of use."""

from backstay.control.stages import on_the_wire, supersede
from backstay.core.calls import Effect
from backstay.core.errors import Refused
from backstay.core.record import Record
from backstay.core.snapshot import Stage
from backstay.core.values import note
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, events


class Retirement(Record, frozen=True):
    release: str
    replanned: int
    on_the_wire: list[Effect]


@operation(Role.OPERATOR)
def retire(context: Context, release: str, reason: str = "") -> Retirement:
    """Take a release out of use. Its unfinished runs are replanned."""
    with context.write() as tx:
        row = find_release(tx, release)
        if row.stage == Stage.ACTIVE:
            raise Refused(
                f"{row.id} is active",
                hint="Promote another release, `backstay rollback`, or stop all writes with `backstay halt`.",
            )
        replanned = 0
        if row.stage != Stage.RETIRED:
            epoch = agents.raise_epoch(tx)
            replanned = supersede(tx, row, "replan", 0)
            reason = note(reason)
            events.record(tx, "retired", release=row.id, epoch=epoch, reason=reason or None, runs=replanned)
        sent = [effect for effect in on_the_wire(tx, context.catalog) if effect.release == row.id]
        return Retirement(row.id, replanned, sent)
