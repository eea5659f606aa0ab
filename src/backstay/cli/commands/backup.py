from pathlib import Path

import click

from backstay.cli import options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.client import local_actor
from backstay.control.backup import Backup, back_up


@click.command("backup")
@click.argument("file", type=options.FILE)
@pass_invocation
def backup_command(cli: Invocation, file: Path) -> None:
    """Copy the whole store, with every agent in it, to a new file. Workers can keep running."""
    made = back_up(cli.store, file, local_actor())
    cli.show(made, _render_backup, ok=not made.problems)


def _render_backup(made: Backup) -> None:
    what = f"{', '.join(made.agents)} as of {output.when(made.taken_at)}"
    output.line(f"Backed up {what} to {made.path} ({made.bytes / 1e6:,.1f} MB).", bold=True)
    output.line("It holds arguments, receipts and state, so keep it private. Restored, it comes up halted.")
    for problem in made.problems:
        output.line(f"✗ {problem}", "red")
    if made.problems:
        output.line("The store is damaged, and so is this backup: `restore` will need --accept-damage.", "red")
