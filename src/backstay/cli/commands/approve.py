import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.approvals import approve


@click.command("approve")
@click.argument("effect", type=ids.WAITING_EFFECT)
@options.optional_reason
@pass_invocation
def approve_command(cli: Invocation, effect: str, reason: str) -> None:
    """Allow a call that awaits approval, with exactly its recorded arguments."""
    cli.show(cli.call(approve, effect, reason), output.decision)
