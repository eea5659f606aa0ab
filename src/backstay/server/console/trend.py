"""The canary's trend, as coordinates for one small chart a measure."""

from typing import Literal, NamedTuple

from backstay.control.canary.verdict import CanaryReport
from backstay.core.sequential import Measure

WIDTH, HEIGHT = 240, 72
_SCALES = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


class TrendChart(NamedTuple):
    measure: Measure
    top: str
    """The value at the upper edge. The lower one is zero."""
    canary: str
    active: str


def trend_charts(report: CanaryReport) -> list[TrendChart]:
    return [_trend_chart(report, measure) for measure in report.measures]


def _trend_chart(report: CanaryReport, measure: Measure) -> TrendChart:
    points = [(point.at, each) for point in report.trend for each in point.measures if each.name == measure.name]
    highest = max((value or 0 for _, each in points for value in (each.canary, each.active)), default=0)
    top = 1.0 if measure.name == "score" else next((scale for scale in _SCALES if scale >= highest), 1.0)
    start, end = (points[0][0], points[-1][0]) if points else (0, 0)

    def line(side: Literal["canary", "active"]) -> str:
        known = [(at, value) for at, each in points if (value := getattr(each, side)) is not None]
        placed = [((at - start) / (end - start) if end > start else 1, value / top) for at, value in known]
        # One look so far is drawn as a level line, not as an invisible point.
        placed = [(0.0, placed[0][1]), *placed] if len(placed) == 1 else placed
        return " ".join(f"{x * WIDTH:.1f},{(1 - y) * HEIGHT:.1f}" for x, y in placed)

    return TrendChart(measure, f"{top:g}" if measure.name == "score" else f"{top:.0%}", line("canary"), line("active"))
