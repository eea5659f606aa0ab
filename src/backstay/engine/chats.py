"""What a chat asks of the store, beyond what any run does."""

from itertools import count

from backstay.core.calls import IntentRow, KeptCheckpoint, StepCheckpoint
from backstay.core.runs import RunStatus
from backstay.core.values import checked_name, to_text
from backstay.engine.io import Io
from backstay.engine.operations import Context, Role, hot_operation, operation
from backstay.engine.turns import redeliveries_of
from backstay.store import runs
from backstay.store.cas_statements import KEEP_MARK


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
    params = {"agent": context.agent, "run": checked_name(kept.mark.run, "a run id"), "body": to_text(kept)}
    await io.commit(context.store, (KEEP_MARK, params))


@operation(Role.AGENT)
def kept_mark(context: Context, run: str) -> KeptCheckpoint | None:
    """What `keep_mark` last kept."""
    with context.read() as tx:
        return runs.chat_checkpoint(tx, run)
