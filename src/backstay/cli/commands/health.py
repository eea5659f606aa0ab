import click

from backstay.cli import ids, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.health.report import TOOL_HEADERS, Health, Timeline, health, release_rows, tool_rows
from backstay.core.errors import InvalidInput
from backstay.core.health import DAY, HOUR, MINUTE
from backstay.core.policy import seconds_in
from backstay.core.wording import plural

_MOST_RELEASES = 4
_BARS = "·▁▂▃▄▅▆▇█"
_MOST_BARS = 61


@click.command("health")
@click.argument("release", required=False, type=ids.RELEASE)
@click.option(
    "--last", metavar="PERIOD", help="Count only this long back, such as 30m, 6h or 7d. By default, all time."
)
@pass_invocation
def health_command(cli: Invocation, release: str | None, last: str | None) -> None:
    """Show what each release does: its runs, calls, writes, latency and cost."""
    seconds = _period_seconds(last) if last is not None else None
    found, before = cli.call(health, release, seconds, seconds or HOUR), None
    if not found.is_complete:
        output.line("Counting earlier calls. This is done once.", err=True)
    # An answer that doesn't change is from a store that can't be written.
    while not found.is_complete and found.releases != before:
        before, found = found.releases, cli.call(health, release, seconds, seconds or HOUR)
    cli.show(found, _render_health)


def _period_seconds(period: str) -> int:
    if not (seconds := seconds_in(period)):
        raise InvalidInput(f"--last takes a period such as 30m, 6h or 7d, not {period!r}")
    return seconds


def _render_health(found: Health) -> None:
    if not found.releases:
        output.line("No release has run yet.")
        return
    # Live releases come first, so that none is left out.
    shown = sorted(found.releases, key=lambda each: each.stage == "retired")[:_MOST_RELEASES]
    period = f"since {output.when(found.since)}" if found.since else "all time"
    output.table((period, *(f"{each.release} {each.stage}" for each in shown)), release_rows(shown))
    output.and_more(len(found.releases) - len(shown), "`backstay health RELEASE` shows one")
    if rows := tool_rows(shown):
        output.line()
        output.table(TOOL_HEADERS, rows)
    _render_timeline(found.timeline)
    if not found.is_complete:
        output.warning("The latest calls are not counted, because the store can't be written.")


def _render_timeline(timeline: Timeline) -> None:
    series = [each for each in timeline.series if any(each.writes)]
    if not series:
        return
    step = -(-len(series[0].writes) // _MOST_BARS)
    sums = [[sum(each.writes[at : at + step]) for at in range(0, len(each.writes), step)] for each in series]
    most = max(map(max, sums))
    unit = {MINUTE: "minute", HOUR: "hour", DAY: "day"}[timeline.width]
    output.line()
    output.line(f"Writes since {output.when(timeline.start)}. A full bar is {most:,} in {plural(step, unit)}.")
    for each, counts in zip(series, sums, strict=True):
        bars = "".join(_BARS[-(-count * (len(_BARS) - 1) // most)] for count in counts)
        output.line(f"{bars}  {each.release} {each.tool}")
