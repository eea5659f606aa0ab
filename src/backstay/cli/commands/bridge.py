from collections.abc import Sequence
from typing import Literal

import click

from backstay.cli import ids, options, output
from backstay.cli.groups import Group
from backstay.cli.listing import show_list
from backstay.cli.shell import Invocation, pass_invocation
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
def bridge_command() -> None:
    """Convert one release's state, queued work or tool arguments for another."""


@bridge_command.command("add")
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option("--from", "source", type=ids.RELEASE, required=True, help="The release that wrote the records.")
@click.option("--to", "target", type=ids.RELEASE, required=True, help="The release that must read them.")
@click.option("--state", is_flag=True, help="It converts saved state. This is the default.")
@click.option("--queue", is_flag=True, help="It converts queued payloads.")
@click.option("--tool", type=ids.TOOL, help="It converts this tool's arguments.")
@options.optional_reason
@options.uncontained
@pass_invocation
def bridge_add(
    cli: Invocation, function: str, source: str, target: str, state: bool, queue: bool, tool: str | None, reason: str
) -> None:
    """Try a function on the real records, and use it if it passes.

    It takes one record and returns the converted one, or None if it can't convert it.
    """
    if state + queue + bool(tool) > 1:
        raise InvalidInput("a bridge converts one kind of record", hint="Give one of --state, --queue and --tool.")
    kind: Literal["state", "queue", "tool"] = "tool" if tool else "queue" if queue else "state"
    manifest = cli.folder / MANIFEST_NAME
    cli.show(add_bridge(cli.backend, manifest, function, source, target, kind, tool, reason), _render_added_bridge)


def _render_added_bridge(added: AddedBridge) -> None:
    bridge, trial = added.bridge, added.trial
    instead = f", in place of {added.replaces}" if added.replaces else ""
    output.line(
        f"Bridge {bridge.id} converts {plural(trial.converted, 'record')} for {bridge.target}{instead}.", bold=True
    )
    if trial.declined:
        output.line(f"It declines {trial.declined:,}, so {_IF_DECLINED[bridge.kind]}.", "yellow")
    output.line(f"A record stays as it is until its run is entered under {bridge.target}.")


@bridge_command.command("list")
@options.limit
@pass_invocation
def bridge_list(cli: Invocation, limit: int | None) -> None:
    """List the bridges in use."""
    show_list(cli, cli.call(list_bridges), limit, _render_bridges, "No bridges.")


def _render_bridges(bridges: Sequence[Bridge]) -> None:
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


@bridge_command.command("remove")
@click.argument("bridge", type=ids.BRIDGE)
@options.optional_reason
@pass_invocation
def bridge_remove(cli: Invocation, bridge: str, reason: str) -> None:
    """Stop using a bridge."""
    cli.show(cli.call(remove_bridge, bridge, reason), lambda gone: output.line(f"Removed {gone.id}."))
