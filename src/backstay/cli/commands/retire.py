import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Shell, with_shell
from backstay.control.stages import Retirement, retire
from backstay.core.wording import plural


@click.command("retire")
@click.argument("release", type=ids.RELEASE)
@options.optional_reason
@with_shell
def command(shell: Shell, release: str, reason: str) -> None:
    """Take a release that is not active out of use. Its unfinished runs are replanned."""
    shell.show(shell.call(retire, release, reason), _render)


def _render(done: Retirement) -> None:
    output.line(f"{done.release} is retired; {plural(done.replanned, 'run')} to be replanned.")
    output.on_the_wire(done.on_the_wire)
