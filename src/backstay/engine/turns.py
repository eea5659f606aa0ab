"""Which turn a run is entered in, and which earlier effects count in it."""

from collections import defaultdict

from backstay.core.errors import Refused
from backstay.core.release import Release
from backstay.core.runs import EarlierWrite, RunEntry, RunRow, RunStatus
from backstay.engine.catalog import Catalog
from backstay.store import intents, pruning, runs
from backstay.store.transaction import Transaction


def next_turn(tx: Transaction, run: RunRow, entry: RunEntry) -> int:
    """Returns the turn to enter. A new message starts a new one, whatever became of the last."""
    finished, message = run.status == RunStatus.FINISHED, entry.message
    if message is None:
        return run.turn + (finished and entry.again == "continue")
    if run.holder == entry.holder or run.status == RunStatus.QUEUED:
        return run.turn
    is_retry = not finished and message.digest and run.turn in runs.turns_of_message(tx, run.id, message.digest)
    return run.turn + (not is_retry)


def _refuse_if_pruned(tx: Transaction, run: RunRow, entry: RunEntry, number: int) -> None:
    """The writes of a pruned turn can't be replayed, so doing it again would send them again."""
    if (pruned := pruning.pruned_turn(tx, run.id)) is None:
        return
    digest = entry.message and entry.message.digest
    first = min([number, *(runs.turns_of_message(tx, run.id, digest) if digest else ())])
    if entry.again == "replay" or first <= pruned:
        raise Refused(
            f"run {run.id} has done this work, and its records were pruned, so it can't be replayed",
            hint='To do it again on purpose, use a new run id. A new message, or again="continue", starts a new turn.',
        )


def begin_turn(tx: Transaction, run: RunRow, entry: RunEntry, number: int) -> tuple[list[EarlierWrite], list[int]]:
    """Carries over what earlier turns left unconfirmed, and records the entry's message.

    Returns the earlier effects that bear on the turn, and the turns that took its message before.
    """
    _refuse_if_pruned(tx, run, entry, number)
    message = entry.message
    if message and number != run.turn:
        intents.carry_unseen(tx, run.id, number)
        if run.status != RunStatus.FINISHED:
            # A turn that broke off may have successes that the model never saw. Its history will say which.
            intents.carry_over(tx, run.id, number, successes=message.has_history and run.status != RunStatus.WAITING)
    if message and message.digest:
        replays = runs.note_message(tx, run.id, message.digest, number)
    else:
        replays = [] if number != run.turn else redeliveries_of(tx, run.id).get(number, [])
    if entry.again == "replay":
        return intents.earlier(tx, run.id, 0), replays
    turns = {number, *replays}
    return [each for each in intents.earlier(tx, run.id, min(turns)) if each.counts_in(turns)], replays


def redeliveries_of(tx: Transaction, run: str) -> dict[int, list[int]]:
    """Returns, for each turn that took only messages which had come before, the turns that have taken them."""
    deliveries = runs.message_deliveries(tx, run)
    turns_of: defaultdict[str, list[int]] = defaultdict(list)
    replayed: defaultdict[int, list[int]] = defaultdict(list)
    for message, turn, _ in deliveries:
        turns_of[message].append(turn)
        replayed[turn] += turns_of[message]
    with_a_new_message = {turn for _, turn, again in deliveries if not again}
    return {turn: turns for turn, turns in replayed.items() if turn not in with_a_new_message}


def rekeyed(tx: Transaction, catalog: Catalog, release: Release, earlier: list[EarlierWrite]) -> list[str]:
    """Returns the effects whose tool had another key template than it has in this release."""
    tools = release.spec.tools
    return [
        effect.id
        for effect in earlier
        if effect.release != release.id
        and effect.tool in tools
        and catalog.release(tx, effect.release).spec.tools[effect.tool].key != tools[effect.tool].key
    ]
