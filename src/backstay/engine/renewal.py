"""Asks the fence again for a tool that is about to change something after its deadline."""

from backstay.core.calls import UNSETTLED
from backstay.core.fence import recheck
from backstay.engine.operations import Context, Role, operation
from backstay.store import intents, runs


@operation(Role.AGENT)
def renew_clearance(context: Context, intent_id: str, token: str) -> str | None:
    """Give an attempt one more timeout, or say why it may change nothing more."""
    with context.write() as tx:
        intent, snapshot = intents.get(tx, intent_id), context.catalog.snapshot(tx)
        if intent is None or intent.compensates or intent.outcome not in UNSETTLED or intent.returned_at is not None:
            return "its effect has been settled meanwhile"
        if intent.token != token or intent.attempts > 1:
            return "its effect has been sent more than once, and the provider may have forgotten the key"
        if refusal := recheck(snapshot, intent, runs.get(tx, intent.run or "")):
            return refusal.reason
        # No reconciler's `Absent` is believed until a timeout after this.
        intents.update(tx, intent.id, deadline=tx.now + intent.timeout)
        return None
