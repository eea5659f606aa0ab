"""Listing effects, and tracing what allowed one."""

import msgspec

from backstay.control.paging import check_page_size
from backstay.control.upkeep import catch_up
from backstay.core.calls import Effect, Outcome
from backstay.core.events import Event
from backstay.core.values import storable
from backstay.engine.catalog import find_release
from backstay.engine.effects import effect_of, effects_of, find_intent
from backstay.engine.operations import Context, Role, operation
from backstay.store import events, intents


class Why(Effect, frozen=True, kw_only=True):
    release_digest: str
    promotion: Event | None
    """What put its release into service, with any waivers."""
    policy_set: Event | None
    events: list[Event]
    intact: bool
    """Its chain of events verifies."""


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
) -> list[Effect]:
    """A page of write intents. `beyond` is the last id of the page before."""
    check_page_size(limit)
    catch_up(context)
    with context.read() as tx:
        equal: dict[str, object] = {
            "release": release and find_release(tx, release).id,
            "outcome": outcome,
            "run": run and storable(run),
            "tool": tool and storable(tool),
        }
        rows = intents.writes(tx, equal, limit, newest_first, beyond and storable(beyond))
        return effects_of(tx, context.catalog, rows)


@operation(Role.VIEWER)
def why(context: Context, intent_id: str) -> Why:
    """An intent's history, and the release, policy and approval that allowed it."""
    catch_up(context)
    with context.read() as tx:
        row = find_intent(tx, intent_id)
        control = [
            event
            for event in events.of_agent(tx, ["promoted", "rolled_back", "policy_set"])
            if event.facts.get("epoch", 0) <= row.epoch
        ]
        return Why(
            **msgspec.structs.asdict(effect_of(tx, context.catalog, row)),
            release_digest=context.catalog.release(tx, row.release).digest,
            promotion=_last([event for event in control if event.facts.get("release") == row.release]),
            policy_set=_last([event for event in control if event.kind == "policy_set"]),
            events=events.of_subjects(tx, [row.id]).get(row.id, []),
            intact=events.recomputed_head(tx, row.id) == row.head,
        )


def _last(found: list[Event]) -> Event | None:
    return found[-1] if found else None
