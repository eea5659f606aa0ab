"""`halt` and `resume`. They have a module to themselves so that a halt imports as little as it can."""

from contextlib import suppress

import click

from backstay.cli import options, output
from backstay.cli.invocation import Invocation, pass_invocation
from backstay.control.halting import Halt, halt, has_releases, resume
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
    _warn_if_no_release(cli)
    cli.show(done, render)


def _warn_if_no_release(cli: Invocation) -> None:
    """Warns if the agent has no release, since a misspelt name or a wrong store would halt nothing."""
    with suppress(BackstayError):
        if not cli.call(has_releases):
            output.warning(f"{cli.agent} has no release in this store. Check its name and BACKSTAY_URL.", err=True)


@click.command("resume")
@click.option("--reconciled", is_flag=True, help="After a restore: you have dealt with what the store forgot.")
@click.option("--free-keys", is_flag=True, help="After a restore: go on although keyed effects were left out.")
@options.optional_reason
@pass_invocation
def resume_command(cli: Invocation, reconciled: bool, free_keys: bool, reason: str) -> None:
    """Let writes through again after a halt."""
    cli.show(cli.call(resume, reason, reconciled, free_keys), lambda _: output.line(f"{cli.agent} may write again."))
