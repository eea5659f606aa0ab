from contextlib import suppress

import click

from backstay.cli import options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.halting import Halt, halt
from backstay.control.releases import has_releases
from backstay.core.errors import BackstayError


@click.command("halt")
@options.optional_reason
@pass_invocation
def halt_command(cli: Invocation, reason: str) -> None:
    """Stop all writes, now. It is never refused."""

    def render(done: Halt) -> None:
        output.line(f"{cli.agent} is halted: no write is cleared until `backstay resume`.", bold=True)
        if done.earlier is not None:
            output.line(f"It was halted already: {done.earlier}")
        output.on_the_wire(done.on_the_wire)

    done = cli.call(halt, reason)
    _warn_if_unknown(cli)
    cli.show(done, render)


def _warn_if_unknown(cli: Invocation) -> None:
    """A misspelt name, or the wrong store, must not pass for the halt that was meant."""
    with suppress(BackstayError):
        if not cli.call(has_releases):
            output.warning(f"{cli.agent} has no release in this store. Check its name and BACKSTAY_URL.", err=True)
