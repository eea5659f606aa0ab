import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Shell, with_shell
from backstay.control.approvals import reject


@click.command("reject")
@click.argument("effect", type=ids.WAITING_EFFECT)
@options.optional_reason
@with_shell
def command(shell: Shell, effect: str, reason: str) -> None:
    """Forbid a call that awaits approval. Its run can't send it, even under a later release."""
    shell.show(shell.call(reject, effect, reason), output.decision)
