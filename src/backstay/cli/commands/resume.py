import click

from backstay.cli import options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.halting import resume


@click.command("resume")
@click.option("--reconciled", is_flag=True, help="After a restore: you have dealt with what the store forgot.")
@click.option("--free-keys", is_flag=True, help="After a restore: go on although keyed effects were left out.")
@options.optional_reason
@pass_invocation
def resume_command(cli: Invocation, reconciled: bool, free_keys: bool, reason: str) -> None:
    """Let writes through again after a halt."""
    cli.show(cli.call(resume, reason, reconciled, free_keys), lambda _: output.line(f"{cli.agent} may write again."))
