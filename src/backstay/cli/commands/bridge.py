from collections.abc import Sequence
from typing import Literal

import click

from backstay.cli import ids, options, output
from backstay.cli.groups import Group
from backstay.cli.listing import show_list
from backstay.cli.shell import Shell, with_shell
from backstay.control.state_compat.bridges import AddedBridge, add_bridge, list_bridges, remove_bridge
from backstay.core.errors import InvalidInput
from backstay.core.stored import Bridge
from backstay.core.wording import plural
from backstay.manifest.locate import MANIFEST_NAME

_IF_DECLINED = {
    "state": "those runs start again with no state",
    "queue": "those runs stay unreadable: park or cancel them",
    "tool": "those calls are replanned",
}


@click.group("bridge", cls=Group)
def command() -> None:
    """Convert one release's state, queued work or tool arguments for another."""


@command.command()
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option("--from", "source", type=ids.RELEASE, required=True, help="The release that wrote the records.")
@click.option("--to", "target", type=ids.RELEASE, required=True, help="The release that must read them.")
@click.option("--state", is_flag=True, help="It converts saved state. This is the default.")
@click.option("--queue", is_flag=True, help="It converts queued payloads.")
@click.option("--tool", type=ids.TOOL, help="It converts this tool's arguments.")
@options.optional_reason
@options.uncontained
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
    manifest = shell.folder / MANIFEST_NAME
    shell.show(add_bridge(shell.backend, manifest, function, source, target, kind, tool, reason), _render)


def _render(added: AddedBridge) -> None:
    bridge, trial = added.bridge, added.trial
    instead = f", in place of {added.replaces}" if added.replaces else ""
    output.line(
        f"Bridge {bridge.id} converts {plural(trial.converted, 'record')} for {bridge.target}{instead}.", bold=True
    )
    if trial.declined:
        output.line(f"It declines {trial.declined:,}, so {_IF_DECLINED[bridge.kind]}.", "yellow")
    output.line(f"A record stays as it is until its run is entered under {bridge.target}.")


@command.command("list")
@options.limit
@with_shell
def list_(shell: Shell, limit: int | None) -> None:
    """List the bridges in use."""
    show_list(shell, shell.call(list_bridges), limit, _render_list, "No bridges.")


def _render_list(bridges: Sequence[Bridge]) -> None:
    output.table(
        ("id", "digest", "function", "converts", "from", "to"),
        [
            (
                bridge.id,
                output.short_digest(bridge.digest),
                bridge.function,
                bridge.tool or f"{bridge.kind} v{bridge.version}",
                bridge.source,
                bridge.target,
            )
            for bridge in bridges
        ],
    )


@command.command()
@click.argument("bridge", type=ids.BRIDGE)
@options.optional_reason
@with_shell
def remove(shell: Shell, bridge: str, reason: str) -> None:
    """Stop using a bridge."""
    shell.show(shell.call(remove_bridge, bridge, reason), lambda gone: output.line(f"Removed {gone.id}."))
