import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Shell, with_shell
from backstay.control.approvals import approve


@click.command("approve")
@click.argument("effect", type=ids.WAITING_EFFECT)
@options.optional_reason
@with_shell
def command(shell: Shell, effect: str, reason: str) -> None:
    """Allow a call that awaits approval, with exactly its recorded arguments."""
    shell.show(shell.call(approve, effect, reason), output.decision)
