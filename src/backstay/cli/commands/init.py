from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from backstay.cli import options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.core.errors import BackstayError, InvalidInput
from backstay.core.wording import first_few
from backstay.integrations.adoption.draft import Draft
from backstay.manifest.locate import MANIFEST_NAME

if TYPE_CHECKING:
    from backstay.control.promotion import Promotion
    from backstay.integrations.adoption.writing import Adoption

_MOST_FILES_NAMED = 8


@click.command("init")
@click.argument("server", metavar="[URL | -- COMMAND...]", nargs=-1)
@click.option(
    "--from", "reference", metavar="MODULE:AGENT", help="An agent, a module or list of functions, or langgraph.json."
)
@click.option("--entry", metavar="MODULE[:NAME]", help="The agent's own module, if --from names only its tools.")
@click.option("--mcp", is_flag=True, help="The MCP server that COMMAND starts, or that is at URL.")
@options.headers
@click.option(
    "--openclaw", type=click.Path(path_type=Path), metavar="CONFIG", help="An OpenClaw config, or its folder."
)
@click.option("--model", metavar="PROVIDER/MODEL", help="The model that the agent calls, where it can't be found.")
@click.option(
    "--read", "reads", metavar="TOOL", multiple=True, help="A tool that changes nothing; others are writes. Repeats."
)
@click.option("--observe", is_flag=True, help="Draft a policy that records what it would refuse, and sends anyway.")
@click.option("--ship", is_flag=True, help="Make the draft the first active release, waiving evidence that it lacks.")
@options.uncontained
@pass_invocation
def init_command(
    cli: Invocation,
    server: tuple[str, ...],
    reference: str | None,
    entry: str | None,
    mcp: bool,
    headers: tuple[str, ...],
    openclaw: Path | None,
    model: str | None,
    reads: tuple[str, ...],
    observe: bool,
    ship: bool,
) -> None:
    """Draft a working manifest, policy and probes. With no source, from langgraph.json or an example."""
    from backstay.integrations.adoption.writing import check_is_new, ship_first_release, write_draft

    if mcp != bool(server or headers) or sum(map(bool, (reference, mcp, openclaw))) > 1:
        raise InvalidInput("give one source", hint="--from MODULE:AGENT, --mcp -- COMMAND, or --openclaw CONFIG.")
    if entry and not reference:
        raise InvalidInput("--entry goes with --from", hint="For example: --from tools:TOOLS --entry main.")
    root = Path.cwd()
    cli.manifest = root / MANIFEST_NAME
    if ship and cli.manifest.exists() and not (reference or mcp or openclaw or model or reads or observe):
        cli.show(ship_first_release(cli.backend, root), _render_first_promotion)
        return
    check_is_new(root)
    draft = _draft(root, reference, entry, server, headers, openclaw)
    adoption = write_draft(draft, root, cli.named_agent, reads, observe, model)
    if ship and adoption.is_ready:
        try:
            adoption = replace(adoption, promotion=ship_first_release(cli.backend, root))
        except BackstayError:
            # The draft stands, and what it says may be why.
            cli.tell(adoption, _render_draft)
            raise
    cli.show(adoption, _render_draft, ok=adoption.is_ready or not ship)


def _draft(
    root: Path,
    reference: str | None,
    entry: str | None,
    server: tuple[str, ...],
    headers: tuple[str, ...],
    openclaw: Path | None,
) -> Draft:
    from backstay.integrations.adoption.langgraph_config import CONFIG_NAME

    if not (reference or server or headers or openclaw) and (root / CONFIG_NAME).is_file():
        reference = CONFIG_NAME
    if reference:
        from backstay.integrations.adoption.from_python import draft_from_agent

        return draft_from_agent(reference, root, entry)
    if server or headers:
        from backstay.integrations.adoption.from_mcp import draft_from_server

        return draft_from_server(list(server), root, headers)
    if openclaw:
        from backstay.integrations.adoption.from_openclaw import draft_from_config

        return draft_from_config(openclaw, root)
    from backstay.integrations.adoption.starter import draft_starter

    return draft_starter(root)


def _render_draft(done: "Adoption") -> None:
    output.line(f"Drafted {done.agent}: {first_few(done.written, _MOST_FILES_NAMED)}", bold=True)
    hints = {tool: f'if it should happen once for each, add `key: "{key}"`' for tool, key in done.proposed_keys.items()}
    hints |= dict.fromkeys(done.proposed_reads, "hinted as read-only; if it is, give it `effect: read`")
    output.table((), [(tool, effect, hints.get(tool, "")) for tool, effect in done.tools.items()], "  ")
    for tool, why in done.unfenced.items():
        output.warning(f"{tool} can't be fenced: {why}")
    for probe, why in done.unprobed.items():
        output.warning(f"the probe {probe} needs your help in probes.yaml: {why}")
    for note in done.notes:
        output.line(note)
    output.line()
    if done.promotion:
        _render_first_promotion(done.promotion)
        output.line()
    for file, lines in done.edits.items():
        _steps(f"Change these lines in {file}{'' if done.is_ready else ', before it is released'}:", lines)
    _steps("Next:", done.change if done.promotion else ["backstay init --ship", *done.change])


def _render_first_promotion(promotion: "Promotion") -> None:
    output.checklist(promotion.checks)
    output.line(f"{promotion.release} is active. Record an eval of it, and a rollback can return to it.")


def _steps(heading: str, steps: list[str]) -> None:
    if steps:
        output.line(heading, "cyan")
    for text in "\n".join(steps).splitlines():
        output.line(f"  {text}", "cyan")
