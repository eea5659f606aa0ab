"""Printing. Much of what is printed came from a model, so all of it goes through here and stays text."""

import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import click
import msgspec

from backstay.core.calls import Effect
from backstay.core.checks import Check
from backstay.core.errors import BackstayError
from backstay.core.values import storable
from backstay.core.wording import plural

T = TypeVar("T")

# Control characters, and those that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_COLOURS = {
    "green": ("SUCCEEDED", "FINISHED", "active", "passed", "compatible"),
    "yellow": (
        "UNKNOWN",
        "AWAITING_APPROVAL",
        "STALE",
        "REPLAN_REQUIRED",
        "WAITING",
        "canary",
        "draining",
        "waived",
    ),
    "red": ("FAILED", "BLOCKED", "INTERRUPTED", "failed", "incompatible"),
}
_COLOUR_OF = {word: colour for colour, words in _COLOURS.items() for word in words}
_MARKS = {
    "passed": ("✓", "green"),
    "failed": ("✗", "red"),
    "waived": ("~", "yellow"),
    "warning": ("!", "yellow"),
    "off": ("-", None),
}
_MOST_LISTED = 20


def _escape(match: re.Match[str]) -> str:
    return "\\n" if match[0] == "\n" else f"\\u{ord(match[0]):04x}"


def safe(value: object) -> str:
    """One line that a terminal will not act on."""
    return _UNSAFE.sub(_escape, str(value))


def line(text: object = "", colour: str | None = None, *, bold: bool = False, err: bool = False) -> None:
    click.echo(click.style(safe(text), fg=colour, bold=bold or None) if colour or bold else safe(text), err=err)


def failure(error: BackstayError) -> None:
    """What `--json` prints in place of a result. A message may hold a file's name, which need not be UTF-8."""
    message, hint = storable(error.message), error.hint and storable(error.hint)
    json({"error": type(error).__name__, "message": message, "hint": hint, "details": error.details})


def json_text(value: Any) -> str:
    return _UNSAFE_IN_JSON.sub(_escape, msgspec.json.encode(value).decode())


def json(value: Any) -> None:
    click.echo(json_text(value).encode())


def json_lines(lines: str) -> None:
    plain = lines.isascii() and "\x7f" not in lines
    click.echo((lines if plain else _UNSAFE_IN_JSON.sub(_escape, lines)).encode(), nl=False)


def json_list(pages: Iterable[Sequence[Any]]) -> None:
    """One JSON list, of any length, in flat memory."""
    opening = "["
    for page in pages:
        if page:
            click.echo((opening + json_text(page)[1:-1]).encode(), nl=False)
            opening = ","
    click.echo("[]" if opening == "[" else "]")


def error(message: str, hint: str | None) -> None:
    for number, text in enumerate(message.split("\n")):
        line(f"error: {text}" if number == 0 else text, "red", err=True)
    for text in hint.split("\n") if hint else ():
        line(f"  {text}", err=True)


def next_step(text: str) -> None:
    line(f"Next: {text}", "cyan")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Empty headers leave the header line out."""
    cells = [["-" if cell is None else safe(cell) for cell in row] for row in rows]
    heading = [[header.upper() for header in headers]] if headers else []
    widths = [max(map(len, column)) for column in zip(*heading, *cells, strict=True)]
    for row in heading + cells:
        padded = [
            (click.style(cell, fg=_COLOUR_OF[cell]) if cell in _COLOUR_OF else cell) + " " * (width - len(cell))
            for cell, width in zip(row, widths, strict=True)
        ]
        text = indent + "  ".join(padded).rstrip()
        click.echo(click.style(text, dim=True) if heading and row is heading[0] else text)


def and_more(count: int, where: str | None = "--json lists them all", indent: str = "  ") -> None:
    """Ends a list, if any were left out of it."""
    if count > 0:
        line(f"{indent}and {count:,} more" + (f"; {where}" if where else ""))


def fields(pairs: dict[str, object]) -> None:
    table((), [(name, value) for name, value in pairs.items() if value is not None])


def checklist(checks: Sequence[Check]) -> None:
    width = max((len(check.name) for check in checks), default=0)
    for check in checks:
        mark, colour = _MARKS[check.status]
        first, *rest = (f"waived: {check.detail}" if check.status == "waived" else check.detail).split("\n")
        click.echo(f"  {click.style(mark, fg=colour)} {safe(check.name):<{width}}  {safe(first)}")
        for text in rest:
            line(f"{'':<{width + 6}}{text}")
        if check.fix and check.status in ("failed", "warning"):
            for text in check.fix.split("\n"):
                line(f"{'':<{width + 6}}{text}", "cyan")


def diff(lines: Iterable[str]) -> None:
    for text in lines:
        line(f"  {text}", {"+": "green", "-": "red", "@": "cyan"}.get(text[:1]))


def brief(value: Any, width: int = 48) -> str:
    text = value if isinstance(value, str) else json_text(value)
    return text if len(text) <= width else text[: width - 1] + "…"


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(seconds))


def effects(found: Sequence[Effect], indent: str = "") -> None:
    table(
        ("id", "when", "release", "run", "tool", "outcome", "arguments", "receipt or reason"),
        [
            (
                effect.id,
                when(effect.created_at),
                effect.release,
                effect.run and brief(effect.run, 32),
                f"undo {effect.tool}" if effect.compensates else effect.tool,
                f"{effect.outcome}, undone" if effect.compensated_by else effect.outcome,
                "(erased)" if effect.erased else brief(effect.args),
                brief(effect.receipt) if effect.receipt is not None else effect.reason and brief(effect.reason),
            )
            for effect in found
        ],
        indent,
    )


def on_the_wire(found: Sequence[Effect]) -> None:
    if found:
        line(f"{plural(len(found), 'request')} cleared before this may still be on the wire:", "yellow")
        effects(found[:_MOST_LISTED], "  ")
        and_more(len(found) - _MOST_LISTED)


def progress(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    """A bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import track

    yield from track(items, label, total, console=Console(stderr=True), transient=True)


def decision(effect: Effect) -> None:
    line(
        f"{effect.id} is {effect.approval}, for run {effect.run} under {effect.release} and {effect.policy}:",
        bold=True,
    )
    line(f"  {effect.tool} {json_text(effect.args)}")
