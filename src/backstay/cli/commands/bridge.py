from pathlib import Path
from typing import Literal

import click

from backstay.cli import output
from backstay.cli.shell import Shell, optional_reason, with_shell
from backstay.control.takeover.bridges import Added, add_bridge, list_bridges, remove_bridge
from backstay.core.errors import InvalidInput
from backstay.core.stored import Bridge
from backstay.core.wording import plural
from backstay.manifest.locate import MANIFEST_NAME

_IF_DECLINED = {
    "state": "those runs start again with no state",
    "queue": "those runs stay unreadable: park or cancel them",
    "tool": "those calls are replanned",
}


@click.group("bridge")
def command() -> None:
    """Convert one release's state, queued work or tool arguments for another."""


@command.command()
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option("--from", "source", metavar="R", required=True, help="The release that wrote the records.")
@click.option("--to", "target", metavar="R", required=True, help="The release that must read them.")
@click.option("--state", is_flag=True, help="It converts saved state. This is the default.")
@click.option("--queue", is_flag=True, help="It converts queued payloads.")
@click.option("--tool", metavar="NAME", help="It converts this tool's arguments.")
@optional_reason
@with_shell
def add(
    shell: Shell, function: str, source: str, target: str, state: bool, queue: bool, tool: str | None, reason: str
) -> None:
    """Try a function on the real records, and use it if it passes.

    It takes one record and returns the converted one, or None if it can't convert it.
    """
    if state + queue + bool(tool) > 1:
        raise InvalidInput("a bridge converts one kind of record", hint="Give one of --state, --queue and --tool.")
    kind: Literal["state", "queue", "tool"] = "tool" if tool else "queue" if queue else "state"
    manifest = shell.manifest or Path.cwd() / MANIFEST_NAME
    shell.show(add_bridge(shell.backend, manifest, function, source, target, kind, tool, reason), _render)


def _render(added: Added) -> None:
    bridge, trial = added.bridge, added.trial
    instead = f", in place of {added.replaces}" if added.replaces else ""
    output.line(
        f"Bridge {bridge.id} converts {plural(trial.converted, 'record')} for {bridge.target}{instead}.", bold=True
    )
    if trial.declined:
        output.line(f"It declines {trial.declined:,}, so {_IF_DECLINED[bridge.kind]}.", "yellow")
    output.line(f"A record stays as it is until its run is entered under {bridge.target}.")


@command.command("list")
@with_shell
def list_(shell: Shell) -> None:
    """List the bridges in use."""
    shell.show(shell.call(list_bridges), _render_list)


def _render_list(found: list[Bridge]) -> None:
    if not found:
        output.line("No bridges.")
        return
    rows = [(b.id, b.function, b.tool or f"{b.kind} v{b.version}", b.source, b.target, b.digest[:19]) for b in found]
    output.table(("id", "function", "converts", "from", "to", "digest"), rows)


@command.command()
@click.argument("bridge", metavar="ID")
@optional_reason
@with_shell
def remove(shell: Shell, bridge: str, reason: str) -> None:
    """Stop using a bridge."""
    shell.show(shell.call(remove_bridge, bridge, reason), lambda gone: output.line(f"Removed {gone.id}."))
