from pathlib import Path

import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.state_compat.rehearsal import Rehearsal, rehearse


@click.command("rehearse")
@click.argument("release", type=ids.RELEASE)
@options.outside_state
@options.uncontained
@pass_invocation
def rehearse_command(cli: Invocation, release: str, states: dict[str, Path | None]) -> None:
    """Try a release's code on copies of real state, queued work and calls. Nothing is sent."""
    done = rehearse(cli.backend, release, states=states)
    cli.show(done, _render_rehearsal, ok=done.passed)


def _render_rehearsal(done: Rehearsal) -> None:
    output.checklist(done.checks)
    output.line(f"{done.release} {'passed' if done.passed else 'failed'} its rehearsal.", bold=True)
