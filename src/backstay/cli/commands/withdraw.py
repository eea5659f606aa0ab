import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.approvals import withdraw_approval


@click.command("withdraw")
@click.argument("effect", type=ids.APPROVED_EFFECT)
@options.optional_reason
@pass_invocation
def withdraw_command(cli: Invocation, effect: str, reason: str) -> None:
    """Take back the approval of a call that has not been sent. It then needs a new one."""
    found = cli.call(withdraw_approval, effect, reason)
    cli.show(found, lambda _: output.line(f"{found.id} is not approved, and won't be sent until it is."))
