"""What a chat asks of the store, beyond what any run does."""

from collections import defaultdict
from itertools import count

from backstay.core.calls import Outcome
from backstay.core.checkpoints import KeptCheckpoint, StepCheckpoint
from backstay.core.intents import IntentRow
from backstay.core.record import Count, Record
from backstay.core.runs import RunStatus
from backstay.core.values import checked_name, to_text
from backstay.engine.io import Io
from backstay.engine.operations import Context, Role, hot_operation, operation
from backstay.store import chats, runs
from backstay.store.swaps import KEEP_MARK, NOTE_NEW_MESSAGE


class Delivery(Record, frozen=True):
    run: str
    turn: Count
    message: str
    """A digest of the message's id, which may be anything of a user's."""


@operation(Role.AGENT)
def run_of_chat(context: Context, chat: str) -> str:
    """The run that a chat goes on in. Cancelling a run ends its work, but not the chat."""
    with context.read() as tx:
        names = (chat if number == 1 else f"{chat}#{number}" for number in count(1))
        return next(name for name in names if not (run := runs.get(tx, name)) or run.status != RunStatus.CANCELLED)


@operation(Role.AGENT)
def asked_approval(
    context: Context,
    run: str,
    turn: int,
    tool: str,
    digest: str,
    mark: StepCheckpoint | None,
    outcomes: tuple[Outcome, ...] = (),
) -> IntentRow | None:
    """The intent for which a call paused. It is never one that a later step or another release planned.

    Of equal calls it is the latest, of those with one of `outcomes` if any are given.
    """
    with context.read() as tx:
        rows = [row for row in chats.approvals(tx, run, turn, tool, digest) if not outcomes or row.outcome in outcomes]
    return next(
        (row for row in rows if not mark or (row.release == mark.release and row.checkpoint <= mark.step)), None
    )


@operation(Role.AGENT)
def tools_under_approval(context: Context, release: str) -> list[str]:
    """The tools of which some call may need approval."""
    with context.read() as tx:
        rules = context.catalog.snapshot(tx).policy.approval
        tools = context.catalog.release(tx, release).spec.tools
    return [name for name, tool in tools.items() if tool.approval or rules.get(name, False) is not False]


@hot_operation
async def note_delivery(context: Context, io: Io, delivery: Delivery) -> list[int]:
    """Remember that a turn took a message, and return the turns that took it before, which may include that one."""
    checked_name(delivery.run, "a run id")
    checked_name(delivery.message, "a message's digest")
    params = {"agent": context.agent, "run": delivery.run, "body": delivery.message, "turn": delivery.turn}
    if await io.commit(context.store, (NOTE_NEW_MESSAGE, params)):
        return []
    return await io.blocking(_note_redelivery, context, delivery)


def _note_redelivery(context: Context, delivery: Delivery) -> list[int]:
    with context.write() as tx:
        before = chats.turns_of_message(tx, delivery.run, delivery.message)
        chats.note_redelivery(tx, delivery.run, delivery.message, delivery.turn)
        return before


@operation(Role.AGENT)
def redeliveries(context: Context, run: str) -> dict[int, list[int]]:
    """For each turn that took only messages which had come before, the turns that have taken them."""
    with context.read() as tx:
        deliveries = chats.deliveries(tx, run)
    turns_of: defaultdict[str, list[int]] = defaultdict(list)
    replayed: defaultdict[int, list[int]] = defaultdict(list)
    for message, turn, _ in deliveries:
        turns_of[message].append(turn)
        replayed[turn] += turns_of[message]
    with_a_new_message = {turn for _, turn, again in deliveries if not again}
    return {turn: turns for turn, turns in replayed.items() if turn not in with_a_new_message}


@hot_operation
async def keep_mark(context: Context, io: Io, kept: KeptCheckpoint) -> None:
    """Remember what a chat's model has seen, unless its turn is over."""
    params = {"agent": context.agent, "run": checked_name(kept.mark.run, "a run id"), "body": to_text(kept)}
    await io.commit(context.store, (KEEP_MARK, params))


@operation(Role.AGENT)
def kept_mark(context: Context, run: str) -> KeptCheckpoint | None:
    """What `keep_mark` last kept."""
    with context.read() as tx:
        return chats.mark(tx, run)
