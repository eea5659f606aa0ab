from pathlib import Path

import click

from backstay.cli import options, output
from backstay.cli.commands.release import render_created
from backstay.cli.groups import Group
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.releases import create_release
from backstay.core.errors import Refused
from backstay.engine.releases import get_bundle
from backstay.integrations.supervisor.checkout import Checkout, checkouts_in, home_of, read_about
from backstay.runtime.live_files import CHECKOUT, describe

_folder = click.argument("checkout", type=click.Path(path_type=Path), required=False, envvar=CHECKOUT)


@click.group("drift", cls=Group)
def drift_command() -> None:
    """Keep or undo edits to the live files of `backstay exec`, on the machine where it runs."""


@drift_command.command("capture")
@_folder
@options.required_reason
@pass_invocation
def drift_capture(cli: Invocation, checkout: Path | None, reason: str) -> None:
    """Store the live files, as they are now, as a candidate."""
    found = _drifted(cli, checkout)
    if not found:
        raise Refused(
            f"nothing has drifted in {checkout or home_of(cli.folder)}",
            hint="`backstay status` names the machine and the folder.",
        )
    chosen = found[0]
    created = cli.call(create_release, chosen.capture(), reason, chosen.about.release)
    changes = describe(chosen.files.changes())
    cli.tell(f"Taken from {chosen.root}: {changes}. Your own folder lacks that.", output.line)
    cli.show(created, render_created)


@drift_command.command("restore")
@_folder
@pass_invocation
def drift_restore(cli: Invocation, checkout: Path | None) -> None:
    """Put the release's files back. The edits are kept aside."""
    restored = []
    for found in _drifted(cli, checkout):
        if found.about.in_use:
            changes, kept = found.restore()
            restored.append({"release": found.about.release, "changes": changes, "kept": kept and str(kept)})
            where = f" Kept in {kept}." if kept else ""
            cli.tell(f"Undone in {found.root}: {describe(changes)}.{where}", output.line)
    cli.show(restored, lambda _: None if restored else output.line("Nothing has drifted here."))


def _drifted(cli: Invocation, given: Path | None) -> list[Checkout]:
    """Those in use come first, and then the newest."""
    abouts = {root: read_about(root) for root in ([given.resolve()] if given else checkouts_in(cli.folder))}
    own = {root: about for root, about in abouts.items() if about.agent == cli.agent}
    bundles = {release: cli.call(get_bundle, release) for release in {about.release for about in own.values()}}
    checkouts = (Checkout(root, about, bundles[about.release]) for root, about in own.items())
    return sorted((found for found in checkouts if found.files.changes()), key=lambda found: not found.about.in_use)
