import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.health.actions import accept_health


@click.command("accept")
@click.argument("release", type=ids.RELEASE)
@options.required_reason
@pass_invocation
def accept_command(cli: Invocation, release: str, reason: str) -> None:
    """Accept that a release behaves differently, so that its ramp goes on or its alert ends."""
    done = cli.call(accept_health, release, reason)
    cli.show(done, lambda _: output.line(f"Accepted that {done.release} is {done.accepted}."))
