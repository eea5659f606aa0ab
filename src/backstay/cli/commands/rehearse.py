from pathlib import Path

import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Shell, with_shell
from backstay.control.state_compat.rehearsal import Rehearsal, rehearse


@click.command("rehearse")
@click.argument("release", type=ids.RELEASE)
@options.outside_state
@options.uncontained
@with_shell
def command(shell: Shell, release: str, states: dict[str, Path | None]) -> None:
    """Try a release's code on copies of real state, queued work and calls. Nothing is sent."""
    done = rehearse(shell.backend, release, states=states)
    shell.show(done, _render, ok=done.passed)


def _render(done: Rehearsal) -> None:
    output.checklist(done.checks)
    output.line(f"{done.release} {'passed' if done.passed else 'failed'} its rehearsal.", bold=True)
