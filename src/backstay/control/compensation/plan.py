"""Reports what there is to undo and how far that has got, and tracks the items that are left to their owners."""

from collections import Counter

from backstay.control.deadlines import apply_deadlines
from backstay.control.effects import as_unsettled
from backstay.control.paging import check_page_size
from backstay.core.calls import Effect, IntentRow, Outcome, Unsettled
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.release import Tool
from backstay.core.undoing import ItemStatus, Selection, UndoFacts, UndoStatus
from backstay.core.values import checked_reason, note, storable, to_text
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.effects import effect_of, effects_of, find_intent
from backstay.engine.operations import Context, Role, operation
from backstay.store import compensations, events, intents, releases
from backstay.store.transaction import Transaction

PAGE_SIZE = 500
MAX_IDS = 10_000
_SHOWN = 10
_UNSETTLED = (UndoStatus.UNKNOWN, UndoStatus.ON_THE_WIRE, UndoStatus.UNDOING, UndoStatus.UNDO_UNKNOWN)


class ToolEffects(Record, frozen=True):
    """One tool's effects under one release, counted by how far each is from being undone."""

    release: str
    tool: str
    code_of: str
    """The release whose compensator runs."""
    compensator: str | None
    credentials: list[str]
    owner: str | None
    counts: dict[UndoStatus, int]


class RemainingEffect(Record, frozen=True):
    """An effect that is not undone, with its latest compensation."""

    effect: Effect
    standing: UndoStatus
    compensation: Effect | None
    """The latest attempt to undo it."""


class CompensationPlan(Record, frozen=True):
    """What undoing some effects would do, and how far it has got."""

    selection: Selection
    counts: dict[UndoStatus, int]
    tools: list[ToolEffects]
    newest: list[RemainingEffect]
    """The first few that are not undone, in the order of the work."""
    in_doubt: list[Effect]
    """The first few effects and compensations that are unknown or on the wire."""
    live: list[str]
    """The releases among these that may still make more effects."""

    def count(self, *standings: UndoStatus) -> int:
        """Returns how many of the effects have one of these statuses."""
        return sum(self.counts.get(standing, 0) for standing in standings)


class CompensationTask(Record, frozen=True):
    """An effect that is not undone yet."""

    effect: str
    tool: str
    code_of: str
    standing: UndoStatus
    sequences: list[str] = []
    """Effects that share one of these are undone one after another, newest first."""


@operation(Role.VIEWER)
def plan_compensation(context: Context, selection: Selection) -> CompensationPlan:
    """What undoing these effects would do, and how far it has got."""
    apply_deadlines(context)
    with context.read() as tx:
        return plan_of(tx, context.catalog, selection)


def plan_of(tx: Transaction, catalog: Catalog, selection: Selection, shown: int = _SHOWN) -> CompensationPlan:
    """Returns the plan for a selection, listing at most `shown` effects."""
    selection = _checked(tx, selection)
    by_tool: dict[tuple[str, str], Counter[UndoStatus]] = {}
    for position in compensations.counted(tx, selection):
        standing = undo_status_of(tx, catalog, position, selection.using)
        by_tool.setdefault((position.release, position.tool), Counter())[standing] += position.count
    tools = []
    for (release, name), counts in sorted(by_tool.items()):
        code_of = selection.using or release
        tool, owner = _tool(tx, catalog, code_of, name), _tool(tx, catalog, release, name).owner
        tools.append(
            ToolEffects(release, name, code_of, tool.compensate, list(tool.credentials), owner, _sorted(counts))
        )
    newest = compensations.not_undone(tx, selection, None, shown)
    rows = intents.among(tx, [found for position in newest for found in (position.id, position.attempt_id) if found])
    effects = {effect.id: effect for effect in effects_of(tx, catalog, rows)}
    involved = {tool.release for tool in tools}
    remaining = [
        RemainingEffect(
            effects[one.id], undo_status_of(tx, catalog, one, selection.using), effects.get(one.attempt_id or "")
        )
        for one in newest
    ]
    return CompensationPlan(
        selection=selection,
        counts=_sorted(sum(by_tool.values(), Counter())),
        tools=tools,
        newest=remaining,
        in_doubt=effects_of(tx, catalog, _in_doubt(tx, selection)[:shown]),
        live=[row.id for row in releases.live(tx) if row.id in involved],
    )


def _sorted(counts: Counter[UndoStatus]) -> dict[UndoStatus, int]:
    return {standing: counts[standing] for standing in UndoStatus if counts[standing]}


def _checked(tx: Transaction, selection: Selection) -> Selection:
    if bool(selection.release) == bool(selection.ids):
        raise InvalidInput("say what to undo", hint="Give either the effects' ids or --release R.")
    if len(selection.ids) > MAX_IDS:
        raise InvalidInput(
            f"at most {MAX_IDS:,} ids can be given at once", hint="Use --release R, or several commands."
        )
    rows = {row.id: row for row in intents.among(tx, map(storable, selection.ids))}
    for effect_id in selection.ids:
        _check_is_effect(rows.get(effect_id) or find_intent(tx, effect_id))
    release, using = (find_release(tx, name).id if name else None for name in (selection.release, selection.using))
    return Selection(release, tuple(rows), using)


def _check_is_effect(row: IntentRow) -> None:
    """Raises `InvalidInput` for a read or a compensation, since neither can be undone."""
    if row.compensates:
        raise InvalidInput(
            f"{row.id} is itself a compensation", hint=f"The effect that it undoes is {row.compensates}."
        )
    if not row.is_write:
        raise InvalidInput(f"{row.id} is a read, which changed nothing", hint="`backstay effects` lists the writes.")


def _tool(tx: Transaction, catalog: Catalog, release: str, name: str) -> Tool:
    return catalog.release(tx, release).spec.tools.get(name) or Tool({})


def undo_status_of(tx: Transaction, catalog: Catalog, position: UndoFacts, using: str | None = None) -> UndoStatus:
    """Returns how far an effect is from being undone, by the compensator of `using` or else of its own release."""
    return position.standing(bool(_tool(tx, catalog, using or position.release, position.tool).compensate))


def _in_doubt(tx: Transaction, selection: Selection) -> list[IntentRow]:
    rows = [row for row in intents.open_ones(tx) if row.is_write and row.outcome in (Outcome.SENDING, Outcome.UNKNOWN)]
    originals = compensations.among(tx, tuple(row.compensates or row.id for row in rows))
    ids = set(selection.ids) or {position.id for position in originals if position.release == selection.release}
    return [row for row in rows if (row.compensates or row.id) in ids]


@operation(Role.VIEWER)
def compensation_doubts(context: Context, selection: Selection) -> list[Unsettled]:
    """The unknown ones among these effects, and those of their compensations that a reconciler can be asked about."""
    apply_deadlines(context)
    with context.read() as tx:
        rows = [
            row
            for row in _in_doubt(tx, _checked(tx, selection))
            if row.outcome == Outcome.UNKNOWN
            and (not row.compensates or _tool(tx, context.catalog, row.release, row.tool).reconcile_compensation)
        ]
        return as_unsettled(tx, context.catalog, rows)


@operation(Role.VIEWER)
def compensation_tasks(context: Context, selection: Selection, beyond: str | None = None) -> list[CompensationTask]:
    """A page of the effects that are not undone, newest first. `beyond` is the last id of the page before."""
    with context.read() as tx:
        selection = _checked(tx, selection)
        page = compensations.not_undone(tx, selection, beyond and storable(beyond), PAGE_SIZE)
        rows = {row.id: row for row in intents.among(tx, (one.id for one in page))}
        return [
            CompensationTask(
                one.id,
                one.tool,
                selection.using or one.release,
                undo_status_of(tx, context.catalog, one, selection.using),
                _sequences_of(tx, context.catalog, rows[one.id]),
            )
            for one in page
        ]


def _sequences_of(tx: Transaction, catalog: Catalog, row: IntentRow) -> list[str]:
    """Returns the effect's tenant, run and business key, less those that it lacks."""
    key = effect_of(tx, catalog, row).request_key if row.keyed else None
    return [f"{kind} {name}" for kind, name in (("tenant", row.tenant), ("run", row.run), ("key", key)) if name]


@operation(Role.OPERATOR)
def announce_compensation(context: Context, selection: Selection, effects: int, reason: str = "") -> None:
    """Put on the ledger who set out to undo what, and why."""
    with context.write() as tx:
        selection = _checked(tx, selection)
        facts = {"release": selection.release, "using": selection.using, "effects": effects}
        events.record(tx, "compensation_started", **facts, reason=note(reason) or None)


class Item(Record, frozen=True):
    """An effect that no code can undo, which its owner closes with a note."""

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
        new = [
            one.id for one in positions if undo_status_of(tx, context.catalog, one, using) == UndoStatus.IRREVERSIBLE
        ]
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
        standings = {one.id: undo_status_of(tx, context.catalog, one) for one in compensations.among(tx, ids)}
        for row in rows:
            _check_is_effect(row)
            standing = standings.get(row.id)
            if standing in _UNSETTLED:
                hint = f"Settle that first; `backstay compensate {row.id}` says how."
                raise Refused(f"{row.id} can't be closed: {standing.words}", hint=hint)
            if row.outcome != Outcome.SUCCEEDED or standing in (UndoStatus.UNDONE, UndoStatus.CLOSED):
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
    """Opens or closes the items of these effects, on the ledger."""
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
    """Returns the items of these effects."""
    chains, found = events.of_subjects(tx, ids), []
    for effect in effects_of(tx, catalog, intents.among(tx, ids)):
        last = [event for event in chains[effect.id] if event.kind in ("item_opened", "item_closed")][-1]
        status: ItemStatus = "open" if last.kind == "item_opened" else "closed"
        found.append(
            Item(effect.id, effect.owner, status, last.at, last.actor, (last.payload or {}).get("note"), effect)
        )
    return found
