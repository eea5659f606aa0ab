"""Each compensation as an effect of its own: on disk before it is sent, and settled after."""

from backstay.control.compensation.plan import standing_of
from backstay.core.calls import AttemptReport, Effect, IntentRow, Outcome
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.undoing import HOLD_PREFIX, SENDABLE
from backstay.core.values import checked_name, to_text
from backstay.engine.effects import effects_of, find_intent
from backstay.engine.operations import Context, Role, operation
from backstay.engine.settlement import SETTLED, record_report
from backstay.store import agents, backups, compensations, events, intents
from backstay.store.agents import AgentRow
from backstay.store.transaction import Transaction

LEASE_SECONDS = 4.0
"""A compensation is `UNKNOWN` this long after its sender last said that it was still waiting."""


class BegunCompensation(Record, frozen=True):
    """The compensation is on disk as `SENDING`: send it, once."""

    effect: Effect
    compensation: Effect


@operation(Role.OPERATOR)
def begin_compensation(
    context: Context, effect_id: str, token: str, using: str | None = None
) -> BegunCompensation | None:
    """Record a compensation as `SENDING`, with the token as its id. None if the effect is not the caller's to undo.

    No fence applies: it is the operator's act, so it also runs for a retired release and during a halt.
    """
    checked_name(token, "a compensation's id")
    with context.write() as tx:
        effect, agent = find_intent(tx, effect_id), agents.get(tx)
        if agent.halted is not None and backups.remembers_until(tx) is not None:
            raise Refused(
                "the store was restored, and may have forgotten that this effect was undone already",
                hint="`backstay restore` shows what to check. Then: `backstay resume --reconciled --reason TEXT`.",
            )
        code_of = context.catalog.release(tx, using or effect.release)
        match compensations.among(tx, (effect.id,)):
            case [position] if position.attempt_id == token:
                # The same token again means that the first answer was lost on its way.
                if position.attempt != Outcome.SENDING:
                    return None
            case [position] if position.attempt_id and intents.get(tx, token):
                return None  # It was given up on, and a later attempt has been made.
            case [position] if standing_of(tx, context.catalog, position, code_of.id) in SENDABLE:
                key = _take_over_from(tx, position.attempt_id) if position.attempt_id else None
                _insert(tx, agent, effect, code_of, token, key or token)
            case _:
                return None
        return BegunCompensation(*effects_of(tx, context.catalog, [effect, find_intent(tx, token)]))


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
    # Keyed, so that the hold stays with it however it ends, and leads from the effect to its latest attempt.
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


@operation(Role.OPERATOR)
def end_compensation(context: Context, report: AttemptReport) -> None:
    """Record how a compensation ended. Asking twice does it once."""
    if report.outcome not in (*SETTLED, Outcome.UNKNOWN):
        raise InvalidInput(f"a compensation can't end as {report.outcome}")
    with context.write() as tx:
        record_report(tx, _find_compensation(tx, report.intent_id), report)


def _find_compensation(tx: Transaction, intent_id: str) -> IntentRow:
    row = find_intent(tx, intent_id)
    if not row.compensates:
        raise InvalidInput(f"{row.id} is not a compensation")
    return row
