"""Lists effects, traces what allowed one, settles unknown ones and frees business keys."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import msgspec

from backstay.control.deadlines import apply_deadlines
from backstay.control.paging import check_page_size
from backstay.core.calls import Effect, IntentRow, Outcome, Unsettled
from backstay.core.errors import InvalidInput, Refused
from backstay.core.events import Event, Search
from backstay.core.record import Record
from backstay.core.redaction import Redactor
from backstay.core.undoing import HOLD_PREFIX
from backstay.core.values import MAX_RECEIPT_BYTES, checked_json, checked_reason, decode, storable, to_text
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.effects import effect_of, effects_of, find_intent
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.reconcile import Reconciled, ask_child, cannot_ask, record_finding
from backstay.engine.releases import get_bundle
from backstay.engine.settlement import SETTLED, record_outcome
from backstay.store import events, intents
from backstay.store import search as matches
from backstay.store.transaction import Transaction


class Uncertainty(Record, frozen=True):
    """What can be done about an unknown effect."""

    cannot_ask: str | None
    """Why no reconciler can be asked about it, if none can."""
    is_being_sent: bool
    """Its tool has not returned, and its worker is alive."""
    may_land_for: float
    """For how many more seconds the request could reach the provider, once it is no longer being sent."""

    @property
    def may_land(self) -> bool:
        """Whether its absence at the provider proves nothing yet."""
        return self.is_being_sent or self.may_land_for > 0


class Why(Effect, frozen=True, kw_only=True):
    """An effect with its history, and the promotion and policy that allowed it."""

    release_digest: str
    promotion: Event | None
    """What put its release into service, with any waivers."""
    policy_set: Event | None
    events: list[Event]
    intact: bool
    """Its chain of events verifies."""
    uncertainty: Uncertainty | None = None
    """Set while it is `UNKNOWN`."""

    def observed(self, field: str) -> Any:
        """Returns what the latest attempt that has ended was `seen` to do, or what it `returned`."""
        endings = [each.payload for each in self.events if each.kind in ("settled", "late_answer") and each.payload]
        return endings[-1].get(field) if endings else None


@operation(Role.VIEWER)
def list_effects(
    context: Context,
    release: str | None = None,
    outcome: Outcome | None = None,
    run: str | None = None,
    tool: str | None = None,
    limit: int = 100,
    newest_first: bool = True,
    beyond: str | None = None,
    search: Search | None = None,
) -> list[Effect]:
    """A page of write intents. `beyond` is the last id of the page before."""
    check_page_size(limit)
    apply_deadlines(context)
    with context.read() as tx:
        equal: dict[str, object] = {
            "release": release and find_release(tx, release).id,
            "outcome": outcome,
            "run": run and storable(run),
            "tool": tool and storable(tool),
        }
        rows = matches.effects(tx, equal, search or Search(), limit, newest_first, beyond and storable(beyond))
        return effects_of(tx, context.catalog, rows)


@operation(Role.VIEWER)
def why(context: Context, intent_id: str) -> Why:
    """An intent's history, and the release, policy and approval that allowed it."""
    apply_deadlines(context)
    with context.read() as tx:
        row = find_intent(tx, intent_id)
        control = [
            event
            for event in events.of_agent(tx, ["promoted", "rolled_back", "policy_set"])
            if event.facts.get("epoch", 0) <= row.epoch
        ]
        effect = effect_of(tx, context.catalog, row)
        return Why(
            **msgspec.structs.asdict(effect),
            release_digest=context.catalog.release(tx, row.release).digest,
            promotion=_last([event for event in control if event.facts.get("release") == row.release]),
            policy_set=_last([event for event in control if event.kind == "policy_set"]),
            events=events.of_subjects(tx, [row.id]).get(row.id, []),
            intact=events.recomputed_head(tx, row.id) == row.head,
            uncertainty=_uncertainty(tx, context.catalog, row, effect) if row.outcome == Outcome.UNKNOWN else None,
        )


def _uncertainty(tx: Transaction, catalog: Catalog, row: IntentRow, effect: Effect) -> Uncertainty:
    # Imported here, since a list of effects needs none of what a reconciler does.
    from backstay.engine.reconcile import cannot_ask, cannot_land_after

    spec = catalog.release(tx, row.release).spec
    finding = None if row.compensates and spec.tools[row.tool].reconcile_compensation else cannot_ask(spec, effect)
    landed_by = cannot_land_after(tx, row)
    return Uncertainty(finding.detail if finding else None, landed_by is None, max((landed_by or 0) - tx.now, 0))


def _last(found: list[Event]) -> Event | None:
    return found[-1] if found else None


@operation(Role.VIEWER)
def list_unknown(context: Context, ids: tuple[str, ...] = (), release: str | None = None) -> list[Unsettled]:
    """The unknown effects, ready to be put to their reconcilers."""
    apply_deadlines(context)
    with context.read() as tx:
        rows = [find_intent(tx, intent_id) for intent_id in ids] or intents.open_ones(tx)
        rows = [row for row in rows if row.outcome == Outcome.UNKNOWN and release in (None, row.release)]
        return as_unsettled(tx, context.catalog, rows)


def as_unsettled(tx: Transaction, catalog: Catalog, rows: list[IntentRow]) -> list[Unsettled]:
    """Returns intents in the form in which their reconcilers are asked about them."""
    effects = effects_of(tx, catalog, rows)
    return [Unsettled(effect, row.token, tx.now) for row, effect in zip(rows, effects, strict=True)]


def ask_providers(backend: Backend, unknowns: Iterable[Unsettled]) -> Iterator[Reconciled]:
    """Asks the reconcilers about unknown effects, and yields what each found.

    Each reconciler runs on the caller's side, from the stored files of the release that made the effect.
    """
    from backstay.engine.processes.release_process import ReleaseProcess

    by_release = sorted(unknowns, key=lambda unknown: unknown.effect.release)
    for release, group in groupby(by_release, key=lambda unknown: unknown.effect.release):
        bundle = backend.call(get_bundle, release)
        with ReleaseProcess(bundle, keep_cwd=True) as process:
            for unknown in group:
                effect, spec = unknown.effect, bundle.spec
                if effect.compensates and spec.tools[effect.tool].reconcile_compensation:
                    finding = ask_child(process, spec, effect, undoes=backend.call(why, effect.compensates))
                else:
                    finding = cannot_ask(spec, effect) or ask_child(process, spec, effect)
                if finding.answer == "cannot_tell":
                    yield Reconciled(effect.id, effect.tool, Outcome.UNKNOWN, finding.detail or "")
                else:
                    yield backend.call(record_finding, unknown, finding)


@operation(Role.OPERATOR)
def resolve(context: Context, ids: tuple[str, ...], outcome: Outcome, reason: str, receipt: Any = None) -> list[Effect]:
    """Settle unknown effects, or ones in conflict, on the operator's word. All or none."""
    reason = checked_reason(reason)
    if outcome not in SETTLED:
        raise InvalidInput(f"an effect is resolved as SUCCEEDED, FAILED or NOT_SENT, not as {outcome}")
    receipt = decode(Redactor((), {}).json(checked_json(receipt, "a receipt", MAX_RECEIPT_BYTES)))
    payload = to_text({"reason": reason} | ({} if receipt is None else {"receipt": receipt}))
    apply_deadlines(context)
    with context.write() as tx:
        rows = []
        for intent_id in dict.fromkeys(ids):
            intent = find_intent(tx, intent_id)
            _check_resolvable(intent, tx.now)
            rows.append(record_outcome(tx, intent, "resolved", outcome, payload=payload, conflict=False))
            if intent.compensates and outcome != Outcome.SUCCEEDED:
                _reinstate(tx, find_intent(tx, intent.compensates), intent)
        return effects_of(tx, context.catalog, rows)


def _reinstate(tx: Transaction, effect: IntentRow, compensation: IntentRow) -> None:
    """Makes an effect stand again if the compensation that undid it turns out not to have been applied."""
    if effect.compensated_by == compensation.id:
        latest = intents.by_hold(tx, HOLD_PREFIX + effect.id)
        instead = latest.id if latest and latest.outcome == Outcome.SUCCEEDED else None
        kind = "compensated" if instead else "reinstated"
        intents.advance(tx, effect, kind, facts={"by": instead or compensation.id}, compensated_by=instead)


def _check_resolvable(intent: IntentRow, now: float) -> None:
    if intent.outcome == Outcome.SENDING:
        raise Refused(
            f"{intent.id} is still on the wire",
            hint=f"Wait for its answer. With none, it becomes UNKNOWN within {intent.deadline - now:.0f} s.",
        )
    if intent.outcome != Outcome.UNKNOWN and not intent.conflict:
        raise Refused(f"{intent.id} is {intent.outcome}, not UNKNOWN", hint=f"`backstay why {intent.id}` shows why.")


@operation(Role.OPERATOR)
def free_key(context: Context, intent_id: str, reason: str) -> Effect:
    """Let a business key be used again, although its effect still stands."""
    reason = checked_reason(reason)
    with context.write() as tx:
        intent = find_intent(tx, intent_id)
        if intent.compensates or not (intent.keyed and intent.hold):
            raise Refused(f"{intent.id} holds no business key", hint=f"`backstay why {intent.id}` shows its history.")
        if intent.outcome in (Outcome.SENDING, Outcome.UNKNOWN):
            raise Refused(f"{intent.id} is {intent.outcome}", hint="Settle it first, with `backstay reconcile`.")
        row = intents.advance(tx, intent, "key_freed", payload=to_text({"note": reason}), hold=None, slot=None)
        return effects_of(tx, context.catalog, [row])[0]
