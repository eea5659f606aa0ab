import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.stages import Retirement, retire
from backstay.core.wording import plural


@click.command("retire")
@click.argument("release", type=ids.RELEASE)
@options.optional_reason
@pass_invocation
def retire_command(cli: Invocation, release: str, reason: str) -> None:
    """Take a release that is not active out of use. Its unfinished runs are replanned."""
    cli.show(cli.call(retire, release, reason), _render_retirement)


def _render_retirement(done: Retirement) -> None:
    output.line(f"{done.release} is retired; {plural(done.replanned, 'run')} to be replanned.")
    output.on_the_wire(done.on_the_wire)
