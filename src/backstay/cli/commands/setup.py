"""The commands for trying Backstay and starting with it: `init`, `demo`, `drill` and `completion`."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import textwrap
import time
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.shell_completion import get_completion_class
from msgspec.structs import replace

from backstay.cli import options, output, signals
from backstay.cli.invocation import Invocation, manifest_at, pass_invocation
from backstay.core.errors import BackstayError, InvalidInput, missing_extra
from backstay.core.wording import first_few, plural
from backstay.manifest.reading import MANIFEST_NAME

if TYPE_CHECKING:
    from backstay.control.promotion import Promotion
    from backstay.demo.project import DemoProject
    from backstay.demo.story import Step
    from backstay.drill.harness import BoundaryResult, Value
    from backstay.integrations.init import Draft
    from backstay.integrations.init.writing import InitResult

_MOST_FILES_NAMED = 8
_READ_ADVICE = {
    "hint": "it is marked read-only; if it changes nothing, add `effect: read`",
    "only_gets": "its probe sent only GETs; add `effect: read`, or `gets_write: true` if they change something",
    "no_actions": "its probe sent and wrote nothing; if it changes nothing, even in memory, add `effect: read`",
}
_OPENING = "Real commands (their output trimmed), real workers, a job cluster on loopback, a scripted model."
_WIDEST = 120
_CHECK = re.compile(r"[✓✗!] \w+ +")
_COLOURS = {"✓": "green", "✗": "red", "!": "yellow"}
_BOUNDARY_NAMES = options.Words([f"A{number}" for number in range(1, 9)])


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
    from backstay.integrations.init.writing import check_is_new, ship_first_release, write_draft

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
    result = write_draft(draft, root, cli.named_agent, reads, observe, model)
    if ship and result.is_ready:
        try:
            result = replace(result, promotion=ship_first_release(cli.backend, root))
        except BackstayError:
            # The draft stands, and what it says may be why.
            cli.tell(result, _render_draft)
            raise
    cli.show(result, _render_draft, ok=result.is_ready or not ship)


def _draft(
    root: Path,
    reference: str | None,
    entry: str | None,
    server: tuple[str, ...],
    headers: tuple[str, ...],
    openclaw: Path | None,
) -> Draft:
    from backstay.integrations.init import LANGGRAPH_CONFIG, draft_starter

    if not (reference or server or headers or openclaw) and (root / LANGGRAPH_CONFIG).is_file():
        reference = LANGGRAPH_CONFIG
    if reference:
        from backstay.integrations.init.from_python import draft_from_agent

        return draft_from_agent(reference, root, entry)
    if server or headers:
        from backstay.integrations.init.from_mcp import draft_from_server

        return draft_from_server(list(server), root, headers)
    if openclaw:
        from backstay.integrations.init.from_openclaw import draft_from_config

        return draft_from_config(openclaw, root)
    return draft_starter(root)


def _render_draft(done: InitResult) -> None:
    output.line(f"Drafted {done.agent}: {first_few(done.written, _MOST_FILES_NAMED)}", bold=True)
    hints = {tool: f'if it should happen once for each, add `key: "{key}"`' for tool, key in done.proposed_keys.items()}
    hints |= {tool: _READ_ADVICE[evidence] for tool, evidence in done.read_evidence.items()}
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


def _render_first_promotion(promotion: Promotion) -> None:
    output.checklist(promotion.checks)
    release, waived = promotion.release, {check.name for check in promotion.checks if check.status == "waived"}
    output.line(f"{release} is active.", bold=True)
    if "eval" in waived:
        output.line(
            f"To be rolled back to, it needs a passing eval: `backstay eval run {release} -- COMMAND`. "
            "Your next `backstay ship -- COMMAND` runs that too."
        )
    if "pinned" in waived:
        output.line(f"Its model is an alias that can move, so a rollback to {release} will always need --waive pinned.")


def _steps(heading: str, steps: list[str]) -> None:
    if steps:
        output.line(heading, "cyan")
    for text in "\n".join(steps).splitlines():
        output.line(f"  {text}", "cyan")


@click.command("demo")
@click.option("--keep", metavar="DIR", type=click.Path(file_okay=False, path_type=Path), help="Leave its files here.")
@click.option("--serve", is_flag=True, help="Stop at the incident, and open the console to recover from it yourself.")
@click.option("--port", metavar="PORT", type=options.PORT, default=0, help="For --serve. By default, any free one.")
@pass_invocation
def demo_command(cli: Invocation, keep: Path | None, serve: bool, port: int) -> None:
    """Ship a bad release of an example agent, and recover from it. It needs no key and no network."""
    from backstay.demo.project import DemoProject
    from backstay.demo.story import INCIDENT, STORY

    if serve and not all(map(find_spec, ("starlette", "uvicorn", "jinja2", "prometheus_client"))):
        raise missing_extra("server", "`backstay demo --serve`")
    started, scenes = time.monotonic(), []
    with signals.sigterm_as_ctrl_c(), DemoProject(keep) as project:
        cli.tell(_OPENING, output.line)
        for number, scene in enumerate(INCIDENT if serve else STORY, 1):
            steps = []
            cli.tell(f"{number}. {scene.title}", _render_title)
            for step in scene.play(project):
                steps.append(step)
                cli.tell(step, _render_step)
            scenes.append({"name": scene.name, "title": scene.title, "steps": steps})
        if serve:
            _serve(cli, project, port)
            return
        cluster = project.cluster.counts()
    seconds = round(time.monotonic() - started, 1)
    played = {"scenes": scenes, "cluster": cluster, "folder": keep and str(project.folder), "seconds": seconds}
    cli.show(played, lambda _: _render_demo_ending(seconds, keep))


def _serve(cli: Invocation, project: DemoProject, port: int) -> None:
    with suppress(KeyboardInterrupt):
        server, link = project.serve(port)
        cli.show({"link": link, "cluster": project.cluster.url}, lambda _: _invite(link))
        if sys.stdout.isatty() and not cli.as_json:
            click.launch(link)
        server.wait()


def _invite(link: str) -> None:
    output.line()
    output.line("Your turn. r2 is still active, and its jobs are running: roll it back, then undo them.", bold=True)
    output.line(f"Console: {link}")
    output.line("         That link works once. Ctrl-C ends the demo.")


def _render_title(title: str) -> None:
    output.line()
    output.line(title, "cyan", bold=True)


def _render_step(step: Step) -> None:
    from backstay.demo.story import CountStep, NoteStep, WorkStep

    if isinstance(step, NoteStep):
        _wrapped(step.text, "   ", "   ")
    elif isinstance(step, WorkStep):
        _wrapped(step.said, f"   [{step.worker}] ", "     ", "magenta")
    elif isinstance(step, CountStep):
        counts = step.counts
        jobs = f"{plural(counts.running, 'job')} running, {counts.finished} finished, {counts.cancelled} cancelled"
        requests = f"{counts.launch_requests} launch and {counts.cancel_requests} cancel requests so far"
        _wrapped(f"{jobs}; {requests}", "   [cluster]  ", "     ", "blue")
    else:
        output.line(f"   $ {step.command}", bold=True)
        for line in step.output:
            text = line.lstrip()
            margin = " " * (5 + len(line) - len(text))
            label = _CHECK.match(text)
            _wrapped(text, margin, margin + " " * (label.end() if label else 2), _COLOURS.get(text[:1]))


def _wrapped(text: str, first: str, rest: str, colour: str | None = None) -> None:
    width = min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, 60), _WIDEST)
    for line in textwrap.wrap(text, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False):
        output.line(line, colour)


def _render_demo_ending(seconds: float, keep: Path | None) -> None:
    output.line()
    output.line(f"That took {seconds:g} s.", bold=True)
    if keep is None:
        output.next_step("`backstay demo --keep DIR` leaves it to explore; `backstay init` starts on your own agent.")
        return
    unset = "unset BACKSTAY_URL; " if "BACKSTAY_URL" in os.environ else ""
    output.next_step(f"`{unset}cd {shlex.quote(str(keep))}`, then `backstay effects`, `why EFFECT` or `report r2`.")


@click.command("drill")
@click.argument("folder", required=False, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--postgres",
    metavar="URL",
    envvar="BACKSTAY_DRILL_POSTGRES",
    help="Use throwaway schemas in this database, in place of SQLite.",
)
@click.option("--only", type=_BOUNDARY_NAMES, metavar="A1..A8", multiple=True, help="Just this boundary. Repeats.")
@options.uncontained
@pass_invocation
def drill_command(cli: Invocation, folder: Path | None, postgres: str | None, only: tuple[str, ...]) -> None:
    """Cause eight faults in scratch stores, and compare what happens with what should.

    Given an agent's FOLDER, it also drills each write tool and its reconciler against the probes' fake API.
    It never opens the agent's store, and ignores BACKSTAY_URL.
    """
    from backstay.drill.boundaries import drill

    manifest = folder and manifest_at(folder)
    if manifest and not manifest.is_file():
        raise InvalidInput(
            f"there is no {manifest}", hint="Name the agent's folder, or none for the drill's own agent."
        )
    began, boundaries = time.monotonic(), []
    with signals.sigterm_as_ctrl_c(), closing(drill(postgres, manifest and manifest.resolve(), only)) as drilled:
        for boundary in drilled:
            boundaries.append(boundary)
            cli.tell(boundary, _render_boundary)
    ok = all(boundary.status != "failed" for boundary in boundaries)
    store, seconds = "PostgreSQL" if postgres else "SQLite", round(time.monotonic() - began, 1)
    report = {"ok": ok, "store": store, "seconds": seconds, "boundaries": boundaries}
    cli.show(report, lambda _: _render_drill_ending(boundaries, store, seconds, manifest is not None), ok=ok)


def _render_boundary(boundary: BoundaryResult) -> None:
    mark, colour = output.MARKS[boundary.status]
    whose = f", with {boundary.tool}" if boundary.tool else ""
    output.line(f"{mark} {boundary.boundary}  {boundary.title}{whose}", colour, bold=True)
    for seen in boundary.observations:
        text = f"    {seen.what:<58} expected {_shown(seen.expected):<16} observed {_shown(seen.observed)}"
        output.line(text if seen.holds else f"  ✗{text[3:]}", None if seen.holds else "red")
    for skipped in boundary.not_exercised:
        output.line(f"    not exercised: {skipped.what}: {skipped.why}", "yellow")


def _shown(value: Value) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _render_drill_ending(boundaries: list[BoundaryResult], store: str, seconds: float, has_user_tools: bool) -> None:
    failed, skipped = (
        sum(one.status == "failed" for one in boundaries),
        sum(len(one.not_exercised) for one in boundaries),
    )
    counts = f"{sum(one.status == 'passed' for one in boundaries)} held, {failed} failed"
    if skipped:
        counts += f", {plural(skipped, 'part')} not exercised"
    output.line()
    output.line(f"{counts}; on {store}, in {seconds:g} s.", "red" if failed else None, bold=True)
    if not has_user_tools:
        output.next_step("`backstay drill .` in your agent's folder also drills its tools and reconcilers")
    elif any(one.tool for one in boundaries):
        output.line("Your tools ran on SQLite, under the default policy. A1, A2, A6 and A7 used the drill's own agent,")
        output.line("so they say nothing of your state, queue or workers: `backstay rehearse` tries those.")
    else:
        output.line("None of your tools was drilled: only write tools are, and only in A3, A4, A5 and A8.", "yellow")


@click.command("completion")
@click.argument("name", type=click.Choice(["bash", "zsh", "fish"]))
@pass_invocation
def completion_command(cli: Invocation, name: str) -> None:
    """Print the script that makes Tab complete commands, options and ids.

    \b
    In ~/.bashrc:    eval "$(backstay completion bash)"
    In ~/.zshrc:     eval "$(backstay completion zsh)"
    In config.fish:  backstay completion fish | source
    """
    completer = get_completion_class(name)
    assert completer is not None
    script = completer(cli.context.find_root().command, {}, "backstay", "_BACKSTAY_COMPLETE").source()
    cli.show({"script": script}, lambda _: output.verbatim(script))
