"""What has been done to an agent: the events of its own chain that changed what runs."""

from backstay.control.paging import check_page_size
from backstay.core.events import Event
from backstay.engine.operations import Context, Role, operation
from backstay.store import events

KINDS = (
    *("release_created", "promoted", "canary_verdict", "rolled_back", "retired", "policy_set", "halted", "resumed"),
    *("drift", "drift_ended", "state_restored", "compensation_started", "health_verdict", "health_accepted"),
)


@operation(Role.VIEWER)
def history(
    context: Context, kinds: tuple[str, ...] = KINDS, limit: int = 50, before: int | None = None
) -> list[Event]:
    """A page of promotions, rollbacks, halts and the like, newest first. `before` is the last id of the page before."""
    check_page_size(limit)
    with context.read() as tx:
        found = events.of_agent(tx, kinds)
    return [event for event in reversed(found) if before is None or event.id < before][:limit]
