import click

from backstay.cli import output
from backstay.cli.shell import Shell, optional_reason, with_shell
from backstay.control.switches import Halt, halt


@click.command("halt")
@optional_reason
@with_shell
def command(shell: Shell, reason: str) -> None:
    """Stop all writes, now. It is never refused."""

    def render(done: Halt) -> None:
        output.line(f"{shell.agent} is halted: no write is cleared until `backstay resume`.", bold=True)
        output.on_the_wire(done.on_the_wire)

    shell.show(shell.call(halt, reason), render)
