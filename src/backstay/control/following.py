"""What a supervisor needs to know to keep a process on the right release."""

from msgspec.structs import replace

from backstay.control.upkeep import catch_up
from backstay.core.calls import Outcome
from backstay.core.record import Record
from backstay.core.runs import Place
from backstay.core.snapshot import Stage
from backstay.engine.operations import Context, Role, operation
from backstay.store import intents


class Following(Record, frozen=True):
    running: str | None
    """The release that was asked about."""
    target: str | None
    """The release to run."""
    draining: bool = False
    """The running release still has work to finish."""
    on_the_wire: int = 0
    """Its calls that were cleared and have not returned."""


@operation(Role.AGENT)
def follow_release(context: Context, running: str | None, place: Place, canary: bool = False) -> Following:
    """The release to run: the canary if asked for, or if its scope names this place, and else the active one."""
    catch_up(context)
    with context.read() as tx:
        snapshot = context.catalog.snapshot(tx)
        target, trial = snapshot.active, snapshot.canary
        if trial and trial.scope:
            by_place = replace(trial.scope, percent=0, tenants=[]).covers(trial.id, "", None, place)
            target = trial if canary or by_place else target
        if target is None or running in (None, target.id):
            return Following(running, target.id if target else None)
        live = snapshot.live.get(str(running))
        sending = sum((row.release, row.outcome) == (running, Outcome.SENDING) for row in intents.open_ones(tx))
        return Following(running, target.id, live is not None and live.stage == Stage.DRAINING, sending)
