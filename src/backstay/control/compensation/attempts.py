"""Records each compensation as an effect of its own, which is on disk before it is sent and settled after."""

from backstay.control.compensation.plan import undo_status_of
from backstay.core.calls import AttemptReport, Effect, IntentRow, Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.undoing import HOLD_PREFIX, SENDABLE
from backstay.core.values import checked_name, storable, to_text
from backstay.engine.catalog import Catalog
from backstay.engine.effects import effects_of, find_intent
from backstay.engine.operations import Context, Role, operation
from backstay.engine.settlement import SETTLED, record_report
from backstay.store import agents, backups, compensations, events, intents
from backstay.store.agents import AgentRow
from backstay.store.transaction import Transaction

LEASE_SECONDS = 4.0
"""A compensation is `UNKNOWN` this long after its sender last said that it was still waiting."""
MOST_AT_ONCE = 64
"""How many compensations one sender may have on the wire."""


class BegunCompensation(Record, frozen=True):
    """The compensation is on disk as `SENDING`: send it, once."""

    effect: Effect
    compensation: Effect


class CompensationStart(Record, frozen=True):
    """A request to begin undoing one effect."""

    effect: str
    token: str
    """The compensation's id. The caller makes it, so that asking again begins nothing twice."""
    using: str | None = None


@operation(Role.OPERATOR)
def advance_compensations(
    context: Context, ended: list[AttemptReport], starts: list[CompensationStart]
) -> list[BegunCompensation]:
    """Record how some compensations ended, and others as `SENDING`, in one commit. Asking twice does it once.

    An effect that is not the caller's to undo is left out of the answer. No fence applies: compensation is the
    operator's act, so it also runs for a retired release and during a halt.
    """
    if max(len(ended), len(starts)) > MOST_AT_ONCE:
        raise InvalidInput(f"at most {MOST_AT_ONCE} compensations can begin or end at once")
    if len({start.effect for start in starts}) < len(starts) or len({start.token for start in starts}) < len(starts):
        raise InvalidInput("each compensation needs an effect and an id of its own")
    for start in starts:
        checked_name(start.token, "a compensation's id")
    for report in ended:
        if report.outcome not in (*SETTLED, Outcome.UNKNOWN):
            raise InvalidInput(f"a compensation can't end as {report.outcome}")
    with context.write() as tx:
        for report in ended:
            record_report(tx, _find_compensation(tx, report.intent_id), report)
        return _begin(tx, context.catalog, starts) if starts else []


@operation(Role.OPERATOR)
def begin_compensation(
    context: Context, effect_id: str, token: str, using: str | None = None
) -> BegunCompensation | None:
    """Record a compensation as `SENDING`, with the token as its id. None if the effect is not the caller's to undo."""
    return next(iter(advance_compensations.function(context, [], [CompensationStart(effect_id, token, using)])), None)


@operation(Role.OPERATOR)
def end_compensation(context: Context, report: AttemptReport) -> None:
    """Record how a compensation ended. Asking twice does it once."""
    advance_compensations.function(context, [report], [])


def _begin(tx: Transaction, catalog: Catalog, starts: list[CompensationStart]) -> list[BegunCompensation]:
    agent = agents.get(tx)
    if agent.halted is not None and backups.remembers_until(tx) is not None:
        raise Refused(
            "the store was restored, and may have forgotten that this effect was undone already",
            hint="`backstay restore` shows what to check. Then: `backstay resume --reconciled --reason TEXT`.",
        )
    rows = {row.id: row for row in intents.among(tx, (storable(start.effect) for start in starts))}
    facts = {each.id: each for each in compensations.among(tx, tuple(rows))}
    begun = []
    for start in starts:
        effect = rows.get(start.effect) or find_intent(tx, start.effect)
        code_of = catalog.release(tx, start.using or effect.release)
        if (known := facts.get(effect.id)) is None:
            continue
        if known.attempt_id == start.token:
            # The same token again means that the first answer was lost on its way.
            if known.attempt == Outcome.SENDING:
                begun.append(start)
        elif known.attempt_id and intents.get(tx, start.token):
            continue  # It was given up on, and a later attempt has been made.
        elif undo_status_of(tx, catalog, known, code_of.id) in SENDABLE:
            key = _take_over_from(tx, known.attempt_id) if known.attempt_id else None
            _insert(tx, agent, effect, code_of, start.token, key or start.token)
            begun.append(start)
    both = [*(rows[start.effect] for start in begun), *intents.among(tx, (start.token for start in begun))]
    effects = {effect.id: effect for effect in effects_of(tx, catalog, both)}
    return [BegunCompensation(effects[start.effect], effects[start.token]) for start in begun]


def _take_over_from(tx: Transaction, attempt_id: str) -> str | None:
    """Takes the hold from the attempt before, and returns its idempotency key if that is unspent."""
    before = find_intent(tx, attempt_id)
    intents.update(tx, before.id, hold=None)
    # A provider caches a failure under its key, so only an attempt that never got there passes its key on.
    return before.idempotency_key if before.outcome == Outcome.NOT_SENT and not before.conflict else None


def _insert(
    tx: Transaction, agent: AgentRow, effect: IntentRow, code_of: Release, token: str, idempotency_key: str
) -> None:
    facts = {
        "outcome": Outcome.SENDING.value,
        "run": None,
        "tool": effect.tool,
        "release": code_of.id,
        "policy": agent.policy,
        "epoch": agent.epoch,
        "worker": None,
    }
    payload = to_text({"args": {"effect": effect.id}})
    event = events.new_event(
        tx.agent, tx.actor, token, "", "cleared", to_text(facts | {"compensates": effect.id}), payload
    )
    # A keyed intent keeps its hold however it ends, so the hold always leads from the effect to its latest attempt.
    holding = {"slot": None, "hold": HOLD_PREFIX + effect.id, "digest": "", "keyed": 1, "is_write": 1}
    sending = {"tenant": effect.tenant, "turn": 0, "checkpoint": 0, "attempts": 1, "timeout": LEASE_SECONDS}
    # Its deadline is the lease's. Its request may still land for as long as the tool's timeout.
    timeout = code_of.spec.timeout_of(effect.tool)
    intents.insert(
        tx, event | facts | holding | sending, compensates=effect.id, idempotency_key=idempotency_key, timeout=timeout
    )


@operation(Role.OPERATOR)
def renew_compensation(context: Context, compensation_id: str) -> bool:
    """Say that a compensation's sender is alive. False if it has been given up on."""
    with context.write() as tx:
        row = _find_compensation(tx, compensation_id)
        if row.outcome == Outcome.SENDING:
            intents.update(tx, row.id, deadline=tx.now + LEASE_SECONDS)
        return row.outcome == Outcome.SENDING


def _find_compensation(tx: Transaction, intent_id: str) -> IntentRow:
    row = find_intent(tx, intent_id)
    if not row.compensates:
        raise InvalidInput(f"{row.id} is not a compensation")
    return row
