from pathlib import Path
from typing import TYPE_CHECKING

import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.probes import ProbeReport, record_expectations, run_probes
from backstay.control.releases import list_releases
from backstay.core.errors import InvalidInput, Refused
from backstay.core.wording import first_few, plural
from backstay.evidence.probes import PROBES_NAME
from backstay.evidence.probes.results import ProbeResult

if TYPE_CHECKING:
    from backstay.evidence.probes.drafting import Drafted

_DECISIONS = {"allowed": "allowed", "approval": "needs approval", "blocked": "blocked"}


@click.command("probe")
@click.argument("release", required=False, type=ids.RELEASE)
@options.probes
@click.option("--record", is_flag=True, help="First draft the missing probes and expectations into the file.")
@click.option("--again", metavar="PROBE", multiple=True, help="Record this probe's expectations afresh. Repeats.")
@options.uncontained
@pass_invocation
def probe_command(
    cli: Invocation, release: str | None, probes_file: Path | None, record: bool, again: tuple[str, ...]
) -> None:
    """Run a release's real tools against a fake API, and record the result. By default, the latest release's."""
    release = release or _latest(cli)
    path = probes_file or cli.folder / PROBES_NAME
    if record or again:
        drafts = record_expectations(cli.backend, release, path, again)
        cli.tell(drafts, lambda _: _render_drafts(drafts, path))
        if not path.exists():
            return cli.show({"release": release, "results": []}, lambda _: None)
    report = run_probes(cli.backend, release, path)
    if report is None:
        error = InvalidInput if probes_file else Refused
        raise error(f"there is no {path}", hint=f"Draft it: `backstay probe {release} --record`.")
    return cli.show(report, _render_probes, ok=not report.check.blocks)


def _latest(cli: Invocation) -> str:
    if releases := cli.call(list_releases):
        return releases[-1].id
    raise Refused(f"{cli.agent} has no release yet", hint="Run `backstay release create --reason TEXT`.")


def _render_drafts(drafts: "list[Drafted]", path: Path) -> None:
    if recorded := [draft for draft in drafts if not draft.problems]:
        output.line(f"Recorded {plural(len(recorded), 'probe')} in {path.name}. Read what it expects, then commit it.")
    if unrecorded := [draft.name for draft in drafts if draft.problems]:
        output.line(f"Nothing was recorded for {', '.join(unrecorded)}. Mend it, then record again.", "yellow")
    if not drafts:
        output.line("No write tool lacks a probe, and no probe its expectations. `--again PROBE` records one afresh.")


def _render_probes(report: ProbeReport) -> None:
    width = max((len(result.name) for result in report.results), default=0)
    for result in report.results:
        mark, colour = output.MARKS[result.status]
        first, *rest = result.problems or [_summary(result)]
        output.line(f"  {mark} {result.name:<{width}}  {first}", colour)
        for problem in rest:
            output.line(f"{'':<{width + 6}}{problem}", colour)
    check, failed = report.check, [result.name for result in report.results if result.status == "failed"]
    if failed:
        output.line(f"{report.release} fails {plural(len(failed), 'probe')}.", bold=True)
        again = f"backstay probe {report.release} --again {failed[0]}"
        output.next_step(f"mend the release or the probe. If only its expectations are old, `{again}` renews them.")
        return
    output.line(f"{report.release}: {check.detail}.", bold=True)
    if check.fix:
        output.next_step(check.fix)


def _summary(result: ProbeResult) -> str:
    seen = result.seen
    calls = [f"{call.effect or 'call'} {_DECISIONS[call.decision]}" for call in seen.calls]
    shown = first_few(seen.requests + seen.browser + [f"used {name}" for name in seen.databases], 2)
    unseen = "uncontained, so only what Python did was seen" if seen.uncontained else ""
    return "; ".join(filter(None, [", ".join(calls), shown, unseen, "" if shown or unseen else "no request"]))
