"""Reports the health of each release, as records and as rows of text."""

from collections.abc import Sequence

from backstay.control.health.counting import count_new
from backstay.core.errors import InvalidInput
from backstay.core.health import DAY, HOUR, Counts, add, duration_quantile, named, slice_start, slice_width
from backstay.core.record import Record
from backstay.core.snapshot import Stage
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import health as totals
from backstay.store import releases, runs
from backstay.store.health import SliceKey
from backstay.store.transaction import Transaction

_COUNTING_SECONDS = 3.0
_LONGEST_PERIOD = 3650 * DAY
_OUTCOMES = ("succeeded", "failed", "blocked", "unknown")
TOOL_HEADERS = ("release", "tool", "calls", "failed", "blocked", "unknown", "writes a run", "mean time")


class ToolHealth(Record, frozen=True):
    """A tool's calls, by how each first ended."""

    calls: int
    succeeded: int
    failed: int
    """Including those that got no connection."""
    blocked: int
    unknown: int
    """Including those that were settled later."""
    writes: int
    """Writes that succeeded, or may have."""
    mean_seconds: float | None


class ReleaseHealth(Record, frozen=True):
    """What one release has done. A chat that moved is a run of each release that it had a turn under."""

    release: str
    stage: Stage
    runs: int
    turns: int
    failed_runs: int
    refused_turns: int
    total: ToolHealth
    tools: dict[str, ToolHealth]
    writes_per_run: dict[str, float]
    """By tool."""
    amounts: dict[str, float]
    """The sum of each argument that a budget sums, as `TOOL.ARGUMENT`."""
    median_turn_seconds: float | None
    p95_turn_seconds: float | None
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None
    """In US dollars, of the turns whose model has a known price."""
    scored_runs: int
    mean_score: float | None


class WriteSeries(Record, frozen=True):
    """One tool's calls under one release, with a count for each slice of a timeline."""

    release: str
    tool: str
    writes: list[int]
    blocked: list[int]


class Timeline(Record, frozen=True):
    """Writes over time. The last slice is the one under way."""

    start: float
    width: int
    """The seconds in a slice: a minute, an hour or a day."""
    series: list[WriteSeries]


class Health(Record, frozen=True):
    """The health of an agent's releases."""

    releases: list[ReleaseHealth]
    """Those that are live or did something in the period, newest first."""
    since: float | None
    """The start of the period, or None for all time."""
    timeline: Timeline
    is_complete: bool
    """False while a backlog is still being counted, as after an upgrade. Ask again to go on."""


@operation(Role.VIEWER)
def health(context: Context, release: str | None = None, last: float | None = None, timeline: float = HOUR) -> Health:
    """What each release has done, ever or in the `last` seconds, and the writes of the last `timeline` seconds."""
    if not all(0 < seconds <= _LONGEST_PERIOD for seconds in (timeline, 1 if last is None else last)):
        raise InvalidInput("a period must be longer than 0 seconds, and at most ten years")
    is_complete = count_new(context, _COUNTING_SECONDS)
    with context.read() as tx:
        only = find_release(tx, release).id if release else None
        since = None if last is None else slice_start(tx.now - last, tx.now)
        found = [each for each in of_releases(tx, since or 0, only) if only in (None, each.release)]
        return Health(found, since, _timeline(tx, timeline, only), is_complete)


def of_releases(tx: Transaction, since: float = 0, also: str | None = None) -> list[ReleaseHealth]:
    """Returns the health of each release that is live, has done something since then, or is named; newest first."""
    counts: dict[str, Counts] = {}
    for key, part in totals.slices(tx, since).items():
        add(counts.setdefault(key.release, {}), part)
    refused = runs.count_refused_turns(tx, since)
    return [
        _release_health(row.id, row.stage, counts.get(row.id, {}), refused.get(row.id, 0))
        for row in reversed(releases.every(tx))
        if row.id in counts or row.id in refused or row.id == also or row.stage not in (Stage.CANDIDATE, Stage.RETIRED)
    ]


def _release_health(release: str, stage: Stage, counts: Counts, refused: int) -> ReleaseHealth:
    def count(name: str) -> int:
        return round(counts.get(name, 0))

    tools = sorted({tool for outcome in _OUTCOMES for tool in named(counts, f"{outcome}_calls:")})
    return ReleaseHealth(
        release=release,
        stage=stage,
        runs=count("runs"),
        turns=count("turns"),
        failed_runs=count("failed"),
        refused_turns=refused,
        total=_tool_health(counts, tools),
        tools={tool: _tool_health(counts, [tool]) for tool in tools},
        writes_per_run={tool: made / max(count("runs"), 1) for tool, made in sorted(named(counts, "writes:").items())},
        amounts={name: round(amount, 6) for name, amount in sorted(named(counts, "amount:").items())},
        median_turn_seconds=duration_quantile(counts, 0.5),
        p95_turn_seconds=duration_quantile(counts, 0.95),
        input_tokens=count("tokens") - count("output") if count("metered") else None,
        output_tokens=count("output") if count("metered") else None,
        cost=round(counts["cost"], 9) if count("priced") else None,
        scored_runs=count("scored"),
        mean_score=round(counts["score"] / count("scored"), 9) if count("scored") else None,
    )


def _tool_health(counts: Counts, tools: list[str]) -> ToolHealth:
    def total(kind: str) -> float:
        return sum(counts.get(f"{kind}:{tool}", 0) for tool in tools)

    succeeded, failed, blocked, unknown = (round(total(f"{outcome}_calls")) for outcome in _OUTCOMES)
    mean = total("call_seconds") / timed if (timed := total("timed_calls")) else None
    calls = succeeded + failed + blocked + unknown
    return ToolHealth(calls, succeeded, failed, blocked, unknown, round(total("sent_writes")), mean)


def _timeline(tx: Transaction, seconds: float, only: str | None) -> Timeline:
    width, start = slice_width(tx.now - seconds, tx.now), slice_start(tx.now - seconds, tx.now)
    length = int((tx.now - start) // width) + 1
    series: dict[tuple[str, str], WriteSeries] = {}
    for key, counts in totals.slices(tx, start).items():
        if only in (None, key.release):
            _add_to_series(series, key, counts, min((key.at - start) // width, length - 1), length)
    return Timeline(start, width, [series[key] for key in sorted(series)])


def _add_to_series(
    series: dict[tuple[str, str], WriteSeries], key: SliceKey, counts: Counts, index: int, length: int
) -> None:
    writes, blocked = named(counts, "sent_writes:"), named(counts, "blocked_calls:")
    for tool in writes.keys() | blocked.keys():
        found = series.setdefault((key.release, tool), WriteSeries(key.release, tool, [0] * length, [0] * length))
        found.writes[index] += round(writes.get(tool, 0))
        found.blocked[index] += round(blocked.get(tool, 0))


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
