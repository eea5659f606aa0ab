"""The commands that run a process on a release's files, and handle edits to those: `exec` and `drift`."""

import sys
from contextlib import closing, suppress
from pathlib import Path

import click

from backstay.cli import options, output, progress
from backstay.cli.commands.releases import render_created
from backstay.cli.invocation import Group, Invocation, pass_invocation
from backstay.client import open_backend
from backstay.control.releases import (
    create_release,
)
from backstay.core.errors import InvalidInput, Refused
from backstay.engine.releases import get_bundle
from backstay.integrations.supervisor.checkout import ServingFolder, checkouts_in, home_of, read_info
from backstay.runtime.live_files import CHECKOUT, describe

_checkout_argument = click.argument("checkout", type=click.Path(path_type=Path), required=False, envvar=CHECKOUT)


def _address(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise click.BadParameter(f"{text!r} is not HOST:PORT, such as 0.0.0.0:8000 or [::1]:8000")
    return host.strip("[]"), int(port)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--listen", metavar="HOST:PORT", callback=_address, help="Take HTTP requests here for a web server.")
@click.option("--overlap/--no-overlap", default=True, help="Start a new release's process before the old one stops.")
@click.option(
    "--grace",
    type=options.Seconds(0, 86_400),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="From the signal to stop until the kill.",
)
@click.option("--restarts", type=click.IntRange(0), metavar="N", help="Give up after this many restarts in a row.")
@click.option("--canary", is_flag=True, help="Run the canary, while there is one.")
@pass_invocation
def exec_command(
    cli: Invocation,
    words: tuple[str, ...],
    listen: tuple[str, int] | None,
    overlap: bool,
    grace: float,
    restarts: int | None,
    canary: bool,
) -> None:
    """Keep a process running on the active release's files, and replace it when that changes."""
    if sys.platform == "win32":
        raise InvalidInput("`backstay exec` needs process groups, which Windows lacks", hint="Run it under WSL.")
    from backstay.integrations.supervisor.launch import SupervisedCommand
    from backstay.integrations.supervisor.loop import ExecSettings, Supervisor
    from backstay.integrations.supervisor.watcher import ReleaseWatcher
    from backstay.runtime.agent import lease_seconds, worker_name

    progress.end()
    supervised = SupervisedCommand(words, cli.folder, Path.cwd())
    backend = cli.context.with_resource(closing(open_backend(cli.agent, cli.url, for_workers=True)))
    watcher = ReleaseWatcher(backend, supervised, worker_name(), lease_seconds(), canary, _say)
    settings = ExecSettings(cli.store_file or cli.url, grace, restarts, listen, overlap)
    status = Supervisor(watcher, supervised, settings, _say).run()
    cli.show({"exit_status": status}, lambda _: None)
    sys.exit(status)


def _say(text: str) -> None:
    # A closed terminal is no reason to stop supervising.
    with suppress(OSError):
        output.line(f"backstay: {text}", err=True)


@click.group("drift", cls=Group)
def drift_command() -> None:
    """Keep or undo edits to the live files of `backstay exec`, on the machine where it runs."""


@drift_command.command("capture")
@_checkout_argument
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
    created = cli.call(create_release, chosen.capture(), reason, chosen.info.release)
    changes = describe(chosen.files.changes())
    cli.tell(f"Taken from {chosen.root}: {changes}. Your own folder lacks that.", output.line)
    cli.show(created, render_created)


@drift_command.command("restore")
@_checkout_argument
@pass_invocation
def drift_restore(cli: Invocation, checkout: Path | None) -> None:
    """Put the release's files back. The edits are kept aside."""
    restored = []
    for found in _drifted(cli, checkout):
        if found.info.in_use:
            changes, kept = found.restore()
            restored.append({"release": found.info.release, "changes": changes, "kept": kept and str(kept)})
            where = f" Kept in {kept}." if kept else ""
            cli.tell(f"Undone in {found.root}: {describe(changes)}.{where}", output.line)
    cli.show(restored, lambda _: None if restored else output.line("Nothing has drifted here."))


def _drifted(cli: Invocation, given: Path | None) -> list[ServingFolder]:
    """Returns the agent's checkouts that have edits: first those in use, and then the newest."""
    infos = {root: read_info(root) for root in ([given.resolve()] if given else checkouts_in(cli.folder))}
    own = {root: info for root, info in infos.items() if info.agent == cli.agent}
    bundles = {release: cli.call(get_bundle, release) for release in {info.release for info in own.values()}}
    checkouts = (ServingFolder(root, info, bundles[info.release]) for root, info in own.items())
    return sorted((found for found in checkouts if found.files.changes()), key=lambda found: not found.info.in_use)
