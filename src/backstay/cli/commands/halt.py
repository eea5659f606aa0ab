from contextlib import suppress

import click

from backstay.cli import output
from backstay.cli.shell import Shell, optional_reason, with_shell
from backstay.control.halting import Halt, halt
from backstay.control.releases import has_releases
from backstay.core.errors import BackstayError


@click.command("halt")
@optional_reason
@with_shell
def command(shell: Shell, reason: str) -> None:
    """Stop all writes, now. It is never refused."""

    def render(done: Halt) -> None:
        output.line(f"{shell.agent} is halted: no write is cleared until `backstay resume`.", bold=True)
        output.on_the_wire(done.on_the_wire)

    done = shell.call(halt, reason)
    _warn_if_unknown(shell)
    shell.show(done, render)


def _warn_if_unknown(shell: Shell) -> None:
    """A misspelt name, or the wrong store, must not pass for the halt that was meant."""
    with suppress(BackstayError):
        if not shell.call(has_releases):
            warning = f"warning: {shell.agent} has no release in this store. Check the agent's name and BACKSTAY_URL."
            output.line(warning, "yellow", err=True)
