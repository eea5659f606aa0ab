from pathlib import Path

import click

from backstay.cli import output
from backstay.cli.commands.release import render_created
from backstay.cli.shell import Shell, required_reason, with_shell
from backstay.control.releases import create_release
from backstay.core.errors import Refused
from backstay.engine.releases import get_bundle
from backstay.integrations.supervisor.checkout import Checkout, checkouts_in, home_of, read_about
from backstay.runtime.live_files import CHECKOUT, describe

_folder = click.argument("checkout", type=click.Path(path_type=Path), required=False, envvar=CHECKOUT)


@click.group("drift")
def command() -> None:
    """Keep or undo edits to the live files of `backstay exec`, on the machine where it runs."""


@command.command()
@_folder
@required_reason
@with_shell
def capture(shell: Shell, checkout: Path | None, reason: str) -> None:
    """Store the live files, as they are now, as a candidate."""
    found = _drifted(shell, checkout)
    if not found:
        raise Refused(
            f"nothing has drifted in {checkout or home_of(_project(shell))}",
            hint="`backstay status` names the machine and the folder.",
        )
    chosen = found[0]
    shell.show(shell.call(create_release, chosen.capture(), reason, chosen.about.release), render_created)
    if not shell.as_json:
        output.line(f"Taken from {chosen.root}: {describe(chosen.files.changes())}. Your own folder lacks that.")


@command.command()
@_folder
@with_shell
def restore(shell: Shell, checkout: Path | None) -> None:
    """Put the release's files back. The edits are kept aside."""
    restored = []
    for found in _drifted(shell, checkout):
        if found.about.in_use:
            changes, kept = found.restore()
            restored.append({"release": found.about.release, "changes": changes, "kept": kept and str(kept)})
            if not shell.as_json:
                output.line(f"Undone in {found.root}: {describe(changes)}." + f" Kept in {kept}." * bool(kept))
    shell.show(restored, lambda _: None if restored else output.line("Nothing has drifted here."))


def _project(shell: Shell) -> Path:
    return shell.manifest.parent if shell.manifest else Path.cwd()


def _drifted(shell: Shell, given: Path | None) -> list[Checkout]:
    """Those in use come first, and then the newest."""
    abouts = {root: read_about(root) for root in ([given.resolve()] if given else checkouts_in(_project(shell)))}
    own = {root: about for root, about in abouts.items() if about.agent == shell.agent}
    bundles = {release: shell.call(get_bundle, release) for release in {about.release for about in own.values()}}
    checkouts = (Checkout(root, about, bundles[about.release]) for root, about in own.items())
    return sorted((found for found in checkouts if found.files.changes()), key=lambda found: not found.about.in_use)
