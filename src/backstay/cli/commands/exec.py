import sys
from contextlib import closing, suppress
from pathlib import Path

import click

from backstay.cli import output, progress
from backstay.cli.shell import Invocation, pass_invocation
from backstay.client import open_backend
from backstay.core.errors import InvalidInput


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
    type=click.FloatRange(0, 86_400),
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
    from backstay.integrations.supervisor.launch import Command
    from backstay.integrations.supervisor.loop import Settings, Supervisor
    from backstay.integrations.supervisor.watcher import ReleaseWatcher
    from backstay.runtime.agent import lease_seconds, worker_name

    progress.end()
    supervised = Command(words, cli.folder, Path.cwd())
    backend = cli.context.with_resource(closing(open_backend(cli.agent, cli.url, for_workers=True)))
    watcher = ReleaseWatcher(backend, supervised, worker_name(), lease_seconds(), canary, _say)
    settings = Settings(cli.store_file or cli.url, grace, restarts, listen, overlap)
    status = Supervisor(watcher, supervised, settings, _say).run()
    cli.show({"exit_status": status}, lambda _: None)
    sys.exit(status)


def _say(text: str) -> None:
    # A closed terminal is no reason to stop supervising.
    with suppress(OSError):
        output.line(f"backstay: {text}", err=True)
