import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.approvals import reject


@click.command("reject")
@click.argument("effect", type=ids.WAITING_EFFECT)
@options.optional_reason
@pass_invocation
def reject_command(cli: Invocation, effect: str, reason: str) -> None:
    """Forbid a call that awaits approval. Its run can't send it, even under a later release."""
    cli.show(cli.call(reject, effect, reason), output.decision)
