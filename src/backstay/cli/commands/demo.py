import os
import re
import shlex
import shutil
import sys
import textwrap
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from backstay.cli import options, output, signals
from backstay.cli.shell import Invocation, pass_invocation
from backstay.core.errors import missing_extra
from backstay.core.wording import plural

if TYPE_CHECKING:
    from backstay.demo.stage import DemoProject
    from backstay.demo.story import Step

_OPENING = "Real commands (their output trimmed), real workers, a job cluster on loopback, a scripted model."
_WIDEST = 120
_CHECK = re.compile(r"[✓✗!] \w+ +")
_COLOURS = {"✓": "green", "✗": "red", "!": "yellow"}


@click.command("demo")
@click.option("--keep", metavar="DIR", type=click.Path(file_okay=False, path_type=Path), help="Leave its files here.")
@click.option("--serve", is_flag=True, help="Stop at the incident, and open the console to recover from it yourself.")
@click.option("--port", metavar="PORT", type=options.PORT, default=0, help="For --serve. By default, any free one.")
@pass_invocation
def demo_command(cli: Invocation, keep: Path | None, serve: bool, port: int) -> None:
    """Ship a bad release of an example agent, and recover from it. It needs no key and no network."""
    from backstay.demo.stage import DemoProject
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


def _serve(cli: Invocation, project: "DemoProject", port: int) -> None:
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


def _render_step(step: "Step") -> None:
    from backstay.demo.story import Count, Note, Work

    if isinstance(step, Note):
        _wrapped(step.text, "   ", "   ")
    elif isinstance(step, Work):
        _wrapped(step.said, f"   [{step.worker}] ", "     ", "magenta")
    elif isinstance(step, Count):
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
