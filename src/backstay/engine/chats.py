"""What a chat asks of the store, beyond what any run does."""

from itertools import count

from backstay.core.intents import IntentRow
from backstay.core.marks import KeptMark, Mark
from backstay.core.runs import RunStatus
from backstay.engine.operations import Context, Role, operation
from backstay.engine.runs import find_run
from backstay.store import chats, runs


@operation(Role.AGENT)
def run_of_chat(context: Context, chat: str) -> str:
    """The run that a chat goes on in. Cancelling a run ends its work, but not the chat."""
    with context.read() as tx:
        names = (chat if number == 1 else f"{chat}#{number}" for number in count(1))
        return next(name for name in names if not (run := runs.get(tx, name)) or run.status != RunStatus.CANCELLED)


@operation(Role.AGENT)
def asked_approval(
    context: Context, run: str, turn: int, tool: str, digest: str, mark: Mark | None
) -> IntentRow | None:
    """The intent for which a call paused. It is never one that a later step or another release planned."""
    with context.read() as tx:
        rows = chats.approvals(tx, run, turn, tool, digest)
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
def keep_mark(context: Context, kept: KeptMark) -> None:
    """Remember what a chat's model has seen, unless its turn is over."""
    with context.read() as tx:
        if find_run(tx, kept.mark.run).status == RunStatus.FINISHED:
            return
    with context.write() as tx:
        chats.set_mark(tx, kept)


@operation(Role.AGENT)
def kept_mark(context: Context, run: str) -> KeptMark | None:
    """What `keep_mark` last kept."""
    with context.read() as tx:
        return chats.mark(tx, run)
