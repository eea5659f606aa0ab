import click

from backstay.cli import output
from backstay.cli.shell import Shell, optional_reason, with_shell
from backstay.control.approvals import approve


@click.command("approve")
@click.argument("intent_id", metavar="ID")
@optional_reason
@with_shell
def command(shell: Shell, intent_id: str, reason: str) -> None:
    """Allow a call that awaits approval, with exactly its recorded arguments."""
    shell.show(shell.call(approve, intent_id, reason), output.decision)
