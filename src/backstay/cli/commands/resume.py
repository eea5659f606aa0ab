import click

from backstay.cli import output
from backstay.cli.shell import Shell, optional_reason, with_shell
from backstay.control.switches import resume


@click.command("resume")
@optional_reason
@with_shell
def command(shell: Shell, reason: str) -> None:
    """Let writes through again after a halt."""
    shell.show(shell.call(resume, reason), lambda _: output.line(f"{shell.agent} may write again."))
