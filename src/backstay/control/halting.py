"""Stops all writes, and lets them through again."""

from backstay.control.stages import on_the_wire
from backstay.core.calls import Effect
from backstay.core.errors import Refused
from backstay.core.record import Record
from backstay.core.values import checked_reason, note
from backstay.core.wording import first_few, plural
from backstay.engine.operations import Context, Role, operation
from backstay.store import agents, backups, events, intents, releases
from backstay.store.transaction import Transaction

LEFT_OUT = "effects_left_out"
"""The event that lists the keyed effects of an export that a restore could not put back."""
_NO_REASON = "no reason given"


class Halt(Record, frozen=True):
    """Whether writes are halted now, and the requests that had already left."""

    halted: bool
    reason: str | None
    on_the_wire: list[Effect]
    earlier: str | None = None
    """The reason for the halt that was in force before this command, if one was."""


@operation(Role.OPERATOR)
def halt(context: Context, reason: str = "") -> Halt:
    """Stop all writes. It is never refused. The reason for a halt that is in force is kept, after the new one."""
    reason = note(reason)
    with context.write() as tx:
        if (earlier := agents.get(tx).halted) in (None, reason or _NO_REASON):
            reason = reason or _NO_REASON
        else:
            # It must differ from the earlier one, which an automatic rollback would take for its own and lift.
            reason = note(f"{reason or f'halted again by {tx.actor}'}; before that: {earlier}")
        agents.halt(tx, reason)
    with context.read() as tx:
        return Halt(True, reason, on_the_wire(tx, context.catalog), earlier)


@operation(Role.OPERATOR)
def resume(
    context: Context, reason: str = "", reconciled: bool = False, free_keys: bool = False, shown: int | None = None
) -> Halt:
    """Let writes through again. After a restore, only on the operator's word that it has been `reconciled`.

    `shown` is the id of the `halted` event that the operator saw. If a later halt is in force, nothing is resumed.
    """
    with context.write() as tx:
        earlier = agents.get(tx).halted
        latest = events.latest_of_agent(tx, ["halted"])
        if earlier is not None and latest and shown not in (None, latest.id):
            message = f"there has been another halt, by {latest.actor}, so nothing was resumed"
            raise Refused(message, hint="Read its reason first.")
        if backups.remembers_until(tx) is not None:
            if not reconciled:
                raise Refused(
                    f"the store was restored, so {context.agent} may repeat effects and serve releases revoked since",
                    hint="`backstay restore` shows what to check. Then: `backstay resume --reconciled --reason TEXT`.",
                )
            if (left_out := _still_left_out(tx)) and not free_keys:
                raise Refused(
                    f"{plural(len(left_out), 'forgotten effect')} could not be put back on the ledger, so a call with "
                    f"the same business key would be sent again: {first_few(left_out, 5)}",
                    hint="`backstay restore --export FILE` says what each lacks. To go on anyway, add --free-keys.",
                )
            # The same backup may have been copied into place before, and its era used.
            epoch = backups.start_era(tx)
            backups.end_restore(tx)
            events.record(tx, "restore_reconciled", reason=checked_reason(reason), epoch=epoch, freed=len(left_out))
        if earlier is not None:
            agents.resume(tx, note(reason) or None)
    return Halt(False, None, [], earlier)


def _still_left_out(tx: Transaction) -> list[str]:
    listed: set[str] = set()
    for event in events.of_agent(tx, (LEFT_OUT, "restore_reconciled")):
        listed = listed.union(event.facts["effects"]) if event.kind == LEFT_OUT else set()
    return sorted(listed - {intent.id for intent in intents.among(tx, listed) if intent.attempts})


@operation(Role.VIEWER)
def has_releases(context: Context) -> bool:
    """Whether this store has any release of the agent."""
    with context.read() as tx:
        return bool(releases.every(tx))
