import sys
from contextlib import closing, suppress
from pathlib import Path

import click

from backstay.cli import output, progress
from backstay.cli.shell import Shell, with_shell
from backstay.client import open_backend
from backstay.core.errors import InvalidInput


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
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
@with_shell
def command(shell: Shell, words: tuple[str, ...], grace: float, restarts: int | None, canary: bool) -> None:
    """Keep a process running on the active release's files, and restart it when that changes."""
    if sys.platform == "win32":
        raise InvalidInput("`backstay exec` needs process groups, which Windows lacks", hint="Run it under WSL.")
    from backstay.integrations.supervisor.command import Command
    from backstay.integrations.supervisor.link import Link
    from backstay.integrations.supervisor.loop import Settings, Supervisor
    from backstay.runtime.agent import lease_seconds, worker_name

    progress.end()
    supervised = Command(words, shell.folder, Path.cwd())
    backend = shell.context.with_resource(closing(open_backend(shell.agent, shell.url, for_workers=True)))
    link = Link(backend, supervised, worker_name(), lease_seconds(), canary, _say)
    status = Supervisor(link, supervised, Settings(shell.store_file or shell.url, grace, restarts), _say).run()
    shell.show({"exit_status": status}, lambda _: None)
    sys.exit(status)


def _say(text: str) -> None:
    # A closed terminal is no reason to stop supervising.
    with suppress(OSError):
        output.line(f"backstay: {text}", err=True)
