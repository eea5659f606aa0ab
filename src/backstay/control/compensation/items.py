"""Open items: effects that no code can undo are handed to their owner, who closes them with a note."""

from backstay.control.compensation.ledger import PAGE_SIZE, check_is_effect, standing_of
from backstay.control.paging import check_page_size
from backstay.core.calls import Effect, Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.intents import IntentRow
from backstay.core.record import Record
from backstay.core.undoing import ItemStatus, Standing
from backstay.core.values import checked_reason, storable, to_text
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.effects import effects_of, find_intent
from backstay.engine.operations import Context, Role, operation
from backstay.store import compensations, events, intents
from backstay.store.transaction import Transaction

_UNSETTLED = (Standing.UNKNOWN, Standing.ON_THE_WIRE, Standing.UNDOING, Standing.UNDO_UNKNOWN)


class Item(Record, frozen=True):
    id: str
    """The effect's."""
    owner: str | None
    status: ItemStatus
    since: float
    by: str
    note: str | None
    effect: Effect


@operation(Role.OPERATOR)
def open_items(context: Context, ids: tuple[str, ...], using: str | None = None) -> list[str]:
    """Hand over those of the effects that can't be compensated. Returns the ones that are new items."""
    _check_count(ids)
    with context.write() as tx:
        positions = compensations.among(tx, tuple(map(storable, ids)))
        new = [one.id for one in positions if standing_of(tx, context.catalog, one, using) == Standing.IRREVERSIBLE]
        mark_items(tx, context.catalog, intents.among(tx, new), "open", None)
    return new


@operation(Role.OPERATOR)
def close_items(context: Context, ids: tuple[str, ...], note: str) -> list[Item]:
    """Say what was done about effects that still stand. They are not compensated after that. All or none."""
    _check_count(ids)
    if not note.strip():
        raise InvalidInput("a note is needed, for the record", hint="Say what was done, with --reason TEXT.")
    payload = to_text({"note": checked_reason(note, "a note")})
    with context.write() as tx:
        found = {row.id: row for row in intents.among(tx, map(storable, ids))}
        rows = [found.get(effect_id) or find_intent(tx, effect_id) for effect_id in dict.fromkeys(ids)]
        standings = {one.id: standing_of(tx, context.catalog, one) for one in compensations.among(tx, ids)}
        for row in rows:
            check_is_effect(row)
            standing = standings.get(row.id)
            if standing in _UNSETTLED:
                hint = f"Settle that first; `backstay compensate {row.id}` says how."
                raise Refused(f"{row.id} can't be closed: {standing.words}", hint=hint)
            if row.outcome != Outcome.SUCCEEDED or standing in (Standing.UNDONE, Standing.CLOSED):
                cause = f"is already {standing.words}" if standing else f"is {row.outcome}, so nothing stands"
                raise Refused(f"{row.id} {cause}", hint="`backstay items list` shows what is open.")
        mark_items(tx, context.catalog, rows, "closed", payload)
        return items_of(tx, context.catalog, [row.id for row in rows])


def _check_count(ids: tuple[str, ...]) -> None:
    if len(ids) > PAGE_SIZE:
        raise InvalidInput(f"at most {PAGE_SIZE} items can be given at once")


def mark_items(
    tx: Transaction, catalog: Catalog, rows: list[IntentRow], status: ItemStatus, payload: str | None
) -> None:
    owners = {row.id: catalog.release(tx, row.release).spec.tools[row.tool].owner for row in rows}
    kind = "item_opened" if status == "open" else "item_closed"
    intents.annotate(tx, ((row, {"owner": owners[row.id]}) for row in rows), kind, payload)
    compensations.put_items(tx, owners, status)


@operation(Role.VIEWER)
def list_items(
    context: Context,
    release: str | None = None,
    owner: str | None = None,
    status: ItemStatus = "open",
    limit: int = PAGE_SIZE,
    newest_first: bool = False,
    beyond: str | None = None,
) -> list[Item]:
    """A page of items. `beyond` is the last id of the page before."""
    check_page_size(limit)
    with context.read() as tx:
        release = release and find_release(tx, release).id
        ids = compensations.page_of_items(
            tx, status, release, owner and storable(owner), limit, newest_first, beyond and storable(beyond)
        )
        return sorted(items_of(tx, context.catalog, ids), key=lambda item: item.id, reverse=newest_first)


def items_of(tx: Transaction, catalog: Catalog, ids: list[str]) -> list[Item]:
    chains, found = events.of_subjects(tx, ids), []
    for effect in effects_of(tx, catalog, intents.among(tx, ids)):
        last = [event for event in chains[effect.id] if event.kind in ("item_opened", "item_closed")][-1]
        status: ItemStatus = "open" if last.kind == "item_opened" else "closed"
        found.append(
            Item(effect.id, effect.owner, status, last.at, last.actor, (last.payload or {}).get("note"), effect)
        )
    return found
