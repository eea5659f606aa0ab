import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Shell, with_shell
from backstay.control.health.actions import accept_health


@click.command("accept")
@click.argument("release", type=ids.RELEASE)
@options.required_reason
@with_shell
def command(shell: Shell, release: str, reason: str) -> None:
    """Accept that a release behaves differently, so that its ramp goes on or its alert ends."""
    done = shell.call(accept_health, release, reason)
    shell.show(done, lambda _: output.line(f"Accepted that {done.release} is {done.accepted}."))
