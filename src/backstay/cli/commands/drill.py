import time
from contextlib import closing
from pathlib import Path

import click

from backstay.cli import options, output, signals
from backstay.cli.shell import Invocation, manifest_at, pass_invocation
from backstay.core.errors import InvalidInput
from backstay.core.wording import plural
from backstay.drill.findings import Value, Verdict

_BOUNDARY_NAMES = options.Words([f"A{number}" for number in range(1, 9)])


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
    from backstay.drill.running import drill

    manifest = folder and manifest_at(folder)
    if manifest and not manifest.is_file():
        raise InvalidInput(
            f"there is no {manifest}", hint="Name the agent's folder, or none for the drill's own agent."
        )
    began, verdicts = time.monotonic(), []
    with signals.sigterm_as_ctrl_c(), closing(drill(postgres, manifest and manifest.resolve(), only)) as drilled:
        for verdict in drilled:
            verdicts.append(verdict)
            cli.tell(verdict, _render_verdict)
    ok = all(verdict.status != "failed" for verdict in verdicts)
    store, seconds = "PostgreSQL" if postgres else "SQLite", round(time.monotonic() - began, 1)
    report = {"ok": ok, "store": store, "seconds": seconds, "boundaries": verdicts}
    cli.show(report, lambda _: _render_drill_ending(verdicts, store, seconds, manifest is not None), ok=ok)


def _render_verdict(verdict: Verdict) -> None:
    mark, colour = output.MARKS[verdict.status]
    whose = f", with {verdict.tool}" if verdict.tool else ""
    output.line(f"{mark} {verdict.boundary}  {verdict.title}{whose}", colour, bold=True)
    for seen in verdict.observations:
        text = f"    {seen.what:<58} expected {_shown(seen.expected):<16} observed {_shown(seen.observed)}"
        output.line(text if seen.holds else f"  ✗{text[3:]}", None if seen.holds else "red")
    for skipped in verdict.not_exercised:
        output.line(f"    not exercised: {skipped.what}: {skipped.why}", "yellow")


def _shown(value: Value) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _render_drill_ending(verdicts: list[Verdict], store: str, seconds: float, has_own: bool) -> None:
    failed, skipped = sum(one.status == "failed" for one in verdicts), sum(len(one.not_exercised) for one in verdicts)
    counts = f"{sum(one.status == 'passed' for one in verdicts)} held, {failed} failed"
    if skipped:
        counts += f", {plural(skipped, 'part')} not exercised"
    output.line()
    output.line(f"{counts}; on {store}, in {seconds:g} s.", "red" if failed else None, bold=True)
    if not has_own:
        output.next_step("`backstay drill .` in your agent's folder also drills its tools and reconcilers")
    elif any(one.tool for one in verdicts):
        output.line("Your tools ran on SQLite, under the default policy. A1, A2, A6 and A7 used the drill's own agent,")
        output.line("so they say nothing of your state, queue or workers: `backstay rehearse` tries those.")
    else:
        output.line("None of your tools was drilled: only write tools are, and only in A3, A4, A5 and A8.", "yellow")
