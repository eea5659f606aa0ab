import click

from backstay.cli import output
from backstay.cli.shell import Shell, optional_reason, with_shell
from backstay.control.approvals import reject


@click.command("reject")
@click.argument("intent_id", metavar="ID")
@optional_reason
@with_shell
def command(shell: Shell, intent_id: str, reason: str) -> None:
    """Forbid a call that awaits approval. Its run can't send it, even under a later release."""
    shell.show(shell.call(reject, intent_id, reason), output.decision)
