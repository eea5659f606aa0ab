"""Operations that the framework adapters and the MCP gateway need, beyond those of any run.

An MCP client that restarts has a new session, and so a new run. Only the ledger can tell its retry from a new call.
"""

from itertools import count

from backstay.core.calls import UNSETTLED, Effect, IntentRow, KeptCheckpoint, Outcome, StepCheckpoint, fingerprint_of
from backstay.core.record import Record
from backstay.core.runs import RunStatus
from backstay.core.snapshot import Stage
from backstay.core.values import checked_name, storable, to_text
from backstay.engine.effects import effect_of
from backstay.engine.operations import Context, Io, Role, hot_operation, operation
from backstay.engine.routing import redeliveries_of
from backstay.store import agents, intents, runs, workers
from backstay.store.cas_statements import KEEP_MARK, UNDELIVERED_SECONDS
from backstay.store.transaction import Transaction

SESSION_PREFIX = "mcp-session-"
"""The id of the run of each session of the MCP gateway starts with this."""


@operation(Role.AGENT)
def run_of_chat(context: Context, chat: str) -> str:
    """The run that a chat goes on in. Cancelling a run ends its work, but not the chat."""
    with context.read() as tx:
        names = (chat if number == 1 else f"{chat}#{number}" for number in count(1))
        return next(name for name in names if not (run := runs.get(tx, name)) or run.status != RunStatus.CANCELLED)


@operation(Role.AGENT)
def asked_approval(
    context: Context, run: str, turn: int, tool: str, digest: str, mark: StepCheckpoint | None
) -> IntentRow | None:
    """The latest intent for which a call paused. It is never one that a later step or another release planned."""
    with context.read() as tx:
        rows = runs.approvals(tx, run, turn, tool, digest)
    return next(
        (row for row in rows if not mark or (row.release == mark.release and row.checkpoint <= mark.step)), None
    )


@operation(Role.AGENT)
def tools_under_approval(context: Context, release: str) -> list[str]:
    """The tools of which some call may need approval."""
    with context.read() as tx:
        rules = context.catalog.snapshot(tx).policy.approval
        tools = context.catalog.release(tx, release).spec.tools
    return [name for name, tool in tools.items() if tool.approval or rules.get(name, False) is not False]


@operation(Role.AGENT)
def redeliveries(context: Context, run: str) -> dict[int, list[int]]:
    """For each turn that took only messages which had come before, the turns that have taken them."""
    with context.read() as tx:
        return redeliveries_of(tx, run)


@hot_operation
async def keep_mark(context: Context, io: Io, kept: KeptCheckpoint) -> None:
    """Remember what a chat's model has seen, unless its turn is over."""
    params = {"agent": context.agent, "run": checked_name(kept.checkpoint.run, "a run id"), "body": to_text(kept)}
    await io.commit(context.store, (KEEP_MARK, params))


@operation(Role.AGENT)
def kept_mark(context: Context, run: str) -> KeptCheckpoint | None:
    """What `keep_mark` last kept."""
    with context.read() as tx:
        return runs.chat_checkpoint(tx, run)


class Standing(Record, frozen=True):
    """The state of the agent that the MCP gateway goes by."""

    epoch: int
    enforcing: bool
    active: str | None
    stages: dict[str, Stage]
    """Of the live releases."""
    drift: dict[str, dict[str, str]]
    """By release, then by source."""


class Undelivered(Record, frozen=True):
    """What earlier equal calls have left open."""

    success: Effect | None = None
    """An equal call that succeeded, with no client to hear of it."""
    approval_run: str | None = None
    """A session that has ended, in which an equal call went for approval."""
    contested: bool = False
    """An equal call is on the wire or unknown, and may yet turn out to have succeeded."""


@operation(Role.VIEWER)
def gateway_standing(context: Context) -> Standing:
    """What may run now, and what has drifted."""
    with context.read() as tx:
        snapshot = context.catalog.snapshot(tx)
        drift: dict[str, dict[str, str]] = {}
        for row in agents.drift(tx):
            if row.release in snapshot.live:
                drift.setdefault(row.release, {})[row.source] = row.detail
    return Standing(
        snapshot.epoch,
        snapshot.policy.mode == "enforce",
        snapshot.active.id if snapshot.active else None,
        {release.id: release.stage for release in snapshot.live.values()},
        drift,
    )


@operation(Role.AGENT)
def find_undelivered(
    context: Context,
    tool: str,
    digest: str,
    tenant: str | None,
    run: str | None,
    given_digest: str | None = None,
    fingerprint: str | None = None,
) -> Undelivered:
    """What equal calls have left open: in this run or, with none, in any session.

    `given_digest` is that of the unconverted arguments. A call that has a context also needs an equal `fingerprint`.
    """
    digests = {digest, given_digest or digest}
    with context.read() as tx:
        # First, so that an effect which succeeds between the two reads shows in one of them.
        holds = [storable(fingerprint)] if fingerprint else [fingerprint_of(tenant, tool, each) for each in digests]
        contested = any(holder.outcome in UNSETTLED for hold in holds if (holder := intents.by_hold(tx, hold)))
        rows = [
            row
            for each in sorted(digests)
            for row in intents.undelivered_equal_to(tx, storable(tool), storable(each), UNDELIVERED_SECONDS)
            if fingerprint in (None, row.fingerprint)
            if row.tenant == tenant and (row.run == run if run else (row.run or "").startswith(SESSION_PREFIX))
        ]
        if success := next((row for row in rows if row.outcome == Outcome.SUCCEEDED), None):
            return Undelivered(effect_of(tx, context.catalog, success))
        rows.sort(key=lambda row: row.approval != "approved")
        left = None if run else next((row.run for row in rows if _is_left(tx, row)), None)
        return Undelivered(None, left, contested)


def _is_left(tx: Transaction, intent: IntentRow) -> bool:
    """Says whether the intent's run has no live caller."""
    run = runs.get(tx, intent.run or "")
    return run is not None and (run.holder is None or (workers.lease_end(tx, run.worker) or 0) <= tx.now)


@operation(Role.AGENT)
def note_delivery(context: Context, intent_id: str, delivered: bool) -> None:
    """Record whether a client got a write's answer."""
    with context.write() as tx:
        intents.set_delivered(tx, storable(intent_id), delivered)
