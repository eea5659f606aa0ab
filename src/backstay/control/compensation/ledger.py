"""The ledger's side of compensation: the plan, and each compensation as an effect of its own."""

from collections import Counter

from backstay.control.upkeep import catch_up
from backstay.core.calls import Effect, Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.intents import IntentRow, Report
from backstay.core.record import Record
from backstay.core.release import Tool
from backstay.core.undoing import HOLD_PREFIX, SENDABLE, Position, Selection, Standing
from backstay.core.values import checked_name, note, storable, to_text
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.effects import effect_of, effects_of, find_intent
from backstay.engine.operations import Context, Role, operation
from backstay.engine.settlement import SETTLED, record_report
from backstay.store import agents, events, intents, releases, restores, undoing
from backstay.store.transaction import Transaction

LEASE_SECONDS = 4.0
"""A compensation is `UNKNOWN` this long after its sender last said that it was still waiting."""
PAGE_SIZE = 500
MAX_IDS = 10_000
_SHOWN = 10


class ToolPlan(Record, frozen=True):
    release: str
    tool: str
    code_of: str
    """The release whose compensator runs."""
    compensator: str | None
    credentials: list[str]
    owner: str | None
    counts: dict[Standing, int]


class Remaining(Record, frozen=True):
    effect: Effect
    standing: Standing
    compensation: Effect | None
    """The latest attempt to undo it."""


class Plan(Record, frozen=True):
    selection: Selection
    counts: dict[Standing, int]
    tools: list[ToolPlan]
    newest: list[Remaining]
    """The first few that are not undone, in the order of the work."""
    in_doubt: list[Effect]
    """The first few effects and compensations that are unknown or on the wire."""
    live: list[str]
    """The releases among these that may still make more effects."""

    def count(self, *standings: Standing) -> int:
        return sum(self.counts.get(standing, 0) for standing in standings)


class Task(Record, frozen=True):
    effect: str
    tool: str
    code_of: str
    standing: Standing


class Begun(Record, frozen=True):
    """The compensation is on disk as `SENDING`: send it, once."""

    effect: Effect
    compensation: Effect


@operation(Role.VIEWER)
def plan_compensation(context: Context, selection: Selection) -> Plan:
    """What undoing these effects would do, and how far it has got."""
    catch_up(context)
    with context.read() as tx:
        return plan_of(tx, context.catalog, selection)


def plan_of(tx: Transaction, catalog: Catalog, selection: Selection, shown: int = _SHOWN) -> Plan:
    selection = _checked(tx, selection)
    by_tool: dict[tuple[str, str], Counter[Standing]] = {}
    for position in undoing.counted(tx, selection):
        standing = standing_of(tx, catalog, position, selection.using)
        by_tool.setdefault((position.release, position.tool), Counter())[standing] += position.count
    tools = []
    for (release, name), counts in sorted(by_tool.items()):
        code_of = selection.using or release
        tool, owner = _tool(tx, catalog, code_of, name), _tool(tx, catalog, release, name).owner
        tools.append(ToolPlan(release, name, code_of, tool.compensate, list(tool.credentials), owner, _sorted(counts)))
    newest = undoing.not_undone(tx, selection, None, shown)
    rows = intents.among(tx, [found for position in newest for found in (position.id, position.attempt_id) if found])
    effects = {effect.id: effect for effect in effects_of(tx, catalog, rows)}
    involved = {tool.release for tool in tools}
    return Plan(
        selection,
        _sorted(sum(by_tool.values(), Counter())),
        tools,
        [
            Remaining(
                effects[one.id], standing_of(tx, catalog, one, selection.using), effects.get(one.attempt_id or "")
            )
            for one in newest
        ],
        effects_of(tx, catalog, _in_doubt(tx, selection)[:shown]),
        [row.id for row in releases.live(tx) if row.id in involved],
    )


def _sorted(counts: Counter[Standing]) -> dict[Standing, int]:
    return {standing: counts[standing] for standing in Standing if counts[standing]}


def _checked(tx: Transaction, selection: Selection) -> Selection:
    if bool(selection.release) == bool(selection.ids):
        raise InvalidInput("say what to undo", hint="Give either the effects' ids or --release R.")
    if len(selection.ids) > MAX_IDS:
        raise InvalidInput(
            f"at most {MAX_IDS:,} ids can be given at once", hint="Use --release R, or several commands."
        )
    rows = {row.id: row for row in intents.among(tx, map(storable, selection.ids))}
    for effect_id in selection.ids:
        check_is_effect(rows.get(effect_id) or find_intent(tx, effect_id))
    release, using = (find_release(tx, name).id if name else None for name in (selection.release, selection.using))
    return Selection(release, tuple(rows), using)


def check_is_effect(row: IntentRow) -> None:
    if row.compensates:
        raise InvalidInput(
            f"{row.id} is itself a compensation", hint=f"The effect that it undoes is {row.compensates}."
        )
    if not row.is_write:
        raise InvalidInput(f"{row.id} is a read, which changed nothing", hint="`backstay effects` lists the writes.")


def _tool(tx: Transaction, catalog: Catalog, release: str, name: str) -> Tool:
    return catalog.release(tx, release).spec.tools.get(name) or Tool({})


def standing_of(tx: Transaction, catalog: Catalog, position: Position, using: str | None = None) -> Standing:
    return position.standing(bool(_tool(tx, catalog, using or position.release, position.tool).compensate))


def _in_doubt(tx: Transaction, selection: Selection) -> list[IntentRow]:
    rows = [row for row in intents.open_ones(tx) if row.is_write and row.outcome in (Outcome.SENDING, Outcome.UNKNOWN)]
    originals = undoing.among(tx, tuple(row.compensates or row.id for row in rows))
    ids = set(selection.ids) or {position.id for position in originals if position.release == selection.release}
    return [row for row in rows if (row.compensates or row.id) in ids]


@operation(Role.VIEWER)
def compensation_tasks(context: Context, selection: Selection, beyond: str | None = None) -> list[Task]:
    """A page of the effects that are not undone, newest first. `beyond` is the last id of the page before."""
    with context.read() as tx:
        selection = _checked(tx, selection)
        return [
            Task(
                one.id, one.tool, selection.using or one.release, standing_of(tx, context.catalog, one, selection.using)
            )
            for one in undoing.not_undone(tx, selection, beyond and storable(beyond), PAGE_SIZE)
        ]


@operation(Role.OPERATOR)
def announce_compensation(context: Context, selection: Selection, effects: int, reason: str = "") -> None:
    """Put on the ledger who set out to undo what, and why."""
    with context.write() as tx:
        selection = _checked(tx, selection)
        facts = {"release": selection.release, "using": selection.using, "effects": effects}
        events.record(tx, "compensation_started", **facts, reason=note(reason) or None)


@operation(Role.OPERATOR)
def begin_compensation(context: Context, effect_id: str, token: str, using: str | None = None) -> Begun | None:
    """Record a compensation as `SENDING`, with the token as its id. None if the effect is not the caller's to undo.

    No fence applies: it is the operator's act, so it also runs for a retired release and during a halt.
    """
    checked_name(token, "a compensation's id")
    with context.write() as tx:
        effect = find_intent(tx, effect_id)
        row = intents.get(tx, token)
        if row is None:
            if restores.remembers_until(tx) is not None:
                raise Refused(
                    "the store was restored, and may have forgotten that this effect was undone already",
                    hint="`backstay restore` shows what to check. Then: `backstay resume --reconciled --reason TEXT`.",
                )
            code_of = context.catalog.release(tx, using or effect.release).id
            positions = undoing.among(tx, (effect.id,))
            if not positions or standing_of(tx, context.catalog, positions[0], code_of) not in SENDABLE:
                return None
            row = _insert(tx, effect, token, code_of)
        # The same token again means that the first answer was lost on its way.
        elif (row.compensates, row.outcome) != (effect.id, Outcome.SENDING):
            return None
        return Begun(*effects_of(tx, context.catalog, [effect, row]))


def _insert(tx: Transaction, effect: IntentRow, token: str, code_of: str) -> IntentRow:
    hold, agent = HOLD_PREFIX + effect.id, agents.get(tx)
    idempotency_key = token
    if before := intents.by_hold(tx, hold):
        intents.update(tx, before.id, hold=None)
        # A provider caches a failure under its key, so only an attempt that never got there passes its key on.
        if before.outcome == Outcome.NOT_SENT and not before.conflict:
            idempotency_key = before.idempotency_key
    facts = {
        "outcome": Outcome.SENDING.value,
        "run": None,
        "tool": effect.tool,
        "release": code_of,
        "policy": agent.policy,
        "epoch": agent.epoch,
        "worker": None,
    }
    payload = to_text({"args": {"effect": effect.id}})
    event = events.new_event(
        tx.agent, tx.actor, token, "", "cleared", to_text(facts | {"compensates": effect.id}), payload
    )
    # Keyed, so that the hold stays with it however it ends, and leads from the effect to its latest attempt.
    columns = {"tenant": effect.tenant, "turn": 0, "slot": None, "hold": hold, "digest": "", "keyed": 1, "is_write": 1}
    sending = {"checkpoint": 0, "attempts": 1, "timeout": LEASE_SECONDS}
    intents.insert(tx, event | facts | columns | sending, compensates=effect.id, idempotency_key=idempotency_key)
    return find_intent(tx, token)


@operation(Role.OPERATOR)
def renew_compensation(context: Context, compensation_id: str) -> bool:
    """Say that a compensation's sender is alive. False if it has been given up on."""
    with context.write() as tx:
        row = _find_compensation(tx, compensation_id)
        if row.outcome == Outcome.SENDING:
            intents.update(tx, row.id, deadline=tx.now + LEASE_SECONDS)
        return row.outcome == Outcome.SENDING


@operation(Role.OPERATOR)
def end_compensation(context: Context, report: Report) -> Effect:
    """Record how a compensation ended. Asking twice does it once."""
    if report.outcome not in (*SETTLED, Outcome.UNKNOWN):
        raise InvalidInput(f"a compensation can't end as {report.outcome}")
    with context.write() as tx:
        record_report(tx, _find_compensation(tx, report.intent_id), report)
        return effect_of(tx, context.catalog, find_intent(tx, report.intent_id))


def _find_compensation(tx: Transaction, intent_id: str) -> IntentRow:
    row = find_intent(tx, intent_id)
    if not row.compensates:
        raise InvalidInput(f"{row.id} is not a compensation")
    return row
