"""Listing effects, and tracing what allowed one."""

from typing import Any

import msgspec

from backstay.control.paging import check_page_size
from backstay.control.upkeep import apply_deadlines
from backstay.core.calls import Effect, Outcome
from backstay.core.events import Event
from backstay.core.intents import IntentRow
from backstay.core.record import Record
from backstay.core.search import Search
from backstay.core.values import storable
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.effects import effect_of, effects_of, find_intent
from backstay.engine.operations import Context, Role, operation
from backstay.store import events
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
