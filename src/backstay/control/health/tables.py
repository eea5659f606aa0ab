"""Health as rows of text, for the terminal and the incident report."""

from collections.abc import Sequence

from backstay.control.health.report import ReleaseHealth

TOOL_HEADERS = ("release", "tool", "calls", "failed", "blocked", "unknown", "writes a run", "mean time")


def release_rows(releases: Sequence[ReleaseHealth]) -> list[list[str]]:
    """Returns a row for each figure that some release has: its name, and then its value for each release."""
    columns = [_figures(each) for each in releases]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(column.get(name) or "-" for column in columns)] for name in names]
    return [row for row in rows if set(row[1:]) != {"-"}]


def tool_rows(releases: Sequence[ReleaseHealth]) -> list[list[str]]:
    """Returns a row under `TOOL_HEADERS` for each tool of each release."""
    return [
        [
            each.release,
            name,
            *(f"{count:,}" for count in (tool.calls, tool.failed, tool.blocked, tool.unknown)),
            f"{each.writes_per_run[name]:,.2f}" if name in each.writes_per_run else "-",
            _seconds(tool.mean_seconds) or "-",
        ]
        for each in releases
        for name, tool in each.tools.items()
    ]


def summary(health: ReleaseHealth) -> str:
    """Returns the main figures in one line."""
    figures = _figures(health)
    names = ["runs", "calls", "writes a run"]
    names += [
        name for name in ("failed runs", "failed calls", "blocked calls", "unknown calls") if figures[name] != "0"
    ]
    return ", ".join(f"{name} {figures[name]}" for name in names if figures[name])


def _figures(health: ReleaseHealth) -> dict[str, str | None]:
    total = health.total
    return {
        "runs": f"{health.runs:,}",
        "turns": f"{health.turns:,}",
        "failed runs": _share(health.failed_runs, health.runs),
        "refused turns": f"{health.refused_turns:,}",
        "calls": f"{total.calls:,}",
        "failed calls": _share(total.failed, total.calls),
        "blocked calls": _share(total.blocked, total.calls),
        "unknown calls": _share(total.unknown, total.calls),
        "writes": f"{total.writes:,}",
        "writes a run": f"{sum(health.writes_per_run.values()):,.2f}" if health.runs else None,
        **{f"sum of {name}": f"{amount:,.2f}".removesuffix(".00") for name, amount in health.amounts.items()},
        "turn, median": _seconds(health.median_turn_seconds),
        "turn, 95th percentile": _seconds(health.p95_turn_seconds),
        "input tokens": None if health.input_tokens is None else f"{health.input_tokens:,}",
        "output tokens": None if health.output_tokens is None else f"{health.output_tokens:,}",
        "cost": None if health.cost is None else f"${health.cost:,.{2 if health.cost >= 1 else 4}f}",
        "mean score": None if health.mean_score is None else f"{health.mean_score:.3f} of {health.scored_runs:,}",
    }


def _share(count: int, of: int) -> str:
    return f"{count:,} ({count / of:.1%})" if count and of else f"{count:,}"


def _seconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"
