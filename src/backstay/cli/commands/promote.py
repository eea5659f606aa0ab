import click

from backstay.cli import output
from backstay.cli.shell import Shell, optional_reason, with_shell
from backstay.control.promotion import WAIVABLE_GATES, Promotion, promote


@click.command("promote")
@click.argument("release")
@click.option("--waive", type=click.Choice(WAIVABLE_GATES), multiple=True, help="Pass over a gate, on the record.")
@optional_reason
@with_shell
def command(shell: Shell, release: str, waive: tuple[str, ...], reason: str) -> None:
    """Put a release into service, if it passes the gates."""
    shell.show(shell.call(promote, release, waive, reason), _render)


def _render(done: Promotion) -> None:
    output.checklist(done.checks)
    output.line(f"{done.release} is {done.stage}.", bold=True)
    output.on_the_wire(done.on_the_wire)
