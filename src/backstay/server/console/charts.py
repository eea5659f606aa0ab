"""Coordinates for the overview's charts: a canary's trend, and writes over time by tool."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from backstay.control.health.report import Timeline, WriteSeries
from backstay.control.health.verdicts import CanaryReport
from backstay.core.events import Event
from backstay.core.verdicts import Measure

_WIDTH, _HEIGHT = 240, 72
_SCALES = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_MOST_TOOLS = 6
_ROOM_FOR_A_LABEL = 9.0
_SHADES = 4


class TrendChart(NamedTuple):
    """One measure over a canary's step, as the points of a line for each of the two releases."""

    measure: Measure
    top: str
    """The value at the upper edge. The lower one is zero."""
    canary: str
    active: str


def trend_charts(report: CanaryReport) -> list[TrendChart]:
    """Returns a chart for each measure that the canary is judged on."""
    return [_trend_chart(report, measure) for measure in report.measures]


def _trend_chart(report: CanaryReport, measure: Measure) -> TrendChart:
    points = [(point.at, each) for point in report.trend for each in point.measures if each.name == measure.name]
    highest = max((value or 0 for _, each in points for value in (each.canary, each.active)), default=0)
    top = 1.0 if measure.name == "score" else next((scale for scale in _SCALES if scale >= highest), 1.0)
    start, end = (points[0][0], points[-1][0]) if points else (0, 0)

    def line(side: Literal["canary", "active"]) -> str:
        known = [(at, value) for at, each in points if (value := getattr(each, side)) is not None]
        placed = [((at - start) / (end - start) if end > start else 1, value / top) for at, value in known]
        # A single point would be invisible, so it is drawn as a level line.
        placed = [(0.0, placed[0][1]), *placed] if len(placed) == 1 else placed
        return " ".join(f"{x * _WIDTH:.1f},{(1 - y) * _HEIGHT:.1f}" for x, y in placed)

    return TrendChart(measure, f"{top:g}" if measure.name == "score" else f"{top:.0%}", line("canary"), line("active"))


class Bar(NamedTuple):
    """One release's writes in one slice of time."""

    x: float
    y: float
    height: float
    release: str
    writes: int


class ToolChart(NamedTuple):
    """One tool's bars, stacked by release."""

    tool: str
    total: int
    blocked: int
    peak: int
    bars: list[Bar]


class Marker(NamedTuple):
    """A promotion or a rollback."""

    x: float
    event: Event
    is_labelled: bool
    """False if a later one is too close for both to have a label."""


class WritesChart(NamedTuple):
    """The charts of the busiest tools. They share markers and a time axis, and positions are percentages."""

    timeline: Timeline
    bar_width: float
    tools: list[ToolChart]
    more_tools: int
    markers: list[Marker]
    shades: dict[str, int]
    """The number of each release's colour."""


def writes_chart(timeline: Timeline, changes: Sequence[Event]) -> WritesChart | None:
    """Returns None if nothing was written or blocked. `changes` are promotions and rollbacks, newest first."""
    if not timeline.series:
        return None
    slices = len(timeline.series[0].writes)
    by_tool: dict[str, list[WriteSeries]] = {}
    for series in timeline.series:
        by_tool.setdefault(series.tool, []).append(series)
    tools = sorted(
        (_tool_chart(tool, series, slices) for tool, series in by_tool.items()), key=lambda chart: -chart.total
    )
    markers: list[Marker] = []
    for event in changes:
        if (x := min(100 * (event.at - timeline.start) / (slices * timeline.width), 100)) >= 0:
            has_room = all(other.x - x >= _ROOM_FOR_A_LABEL for other in markers if other.is_labelled)
            markers.append(Marker(round(x, 2), event, has_room))
    releases = sorted({series.release for series in timeline.series}, key=lambda release: -int(release[1:]))
    shades = {release: min(index, _SHADES - 1) for index, release in enumerate(releases)}
    width = round(80 / slices, 2)
    return WritesChart(timeline, width, tools[:_MOST_TOOLS], max(len(tools) - _MOST_TOOLS, 0), markers, shades)


def _tool_chart(tool: str, series: list[WriteSeries], slices: int) -> ToolChart:
    totals = [sum(each.writes[index] for each in series) for index in range(slices)]
    peak, bars = max(totals), []
    for index in range(slices):
        top = 100.0
        for each in series:
            if writes := each.writes[index]:
                height = 100 * writes / peak
                top -= height
                bars.append(
                    Bar(round(100 * (index + 0.1) / slices, 2), round(top, 2), round(height, 2), each.release, writes)
                )
    return ToolChart(tool, sum(totals), sum(sum(each.blocked) for each in series), peak, bars)
