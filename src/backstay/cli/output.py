"""Prints results. Much of what is printed came from a model, so all of it is escaped here."""

import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import click
import msgspec

from backstay.cli import progress
from backstay.core.calls import Effect
from backstay.core.checks import Check
from backstay.core.errors import BackstayError
from backstay.core.values import storable
from backstay.core.wording import plural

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
        "outgoing",
        "draining",
        "waived",
    ),
    "red": ("FAILED", "BLOCKED", "INTERRUPTED", "failed", "incompatible"),
}
_COLOUR_OF = {word: colour for colour, words in _COLOURS.items() for word in words}
MARKS = {
    "passed": ("✓", "green"),
    "failed": ("✗", "red"),
    "waived": ("~", "yellow"),
    "warning": ("!", "yellow"),
    "off": ("-", None),
    "skipped": ("-", None),
    "not exercised": ("-", "yellow"),
}
_FREE_TEXT = ("arguments", "receipt", "reason", "receipt or reason", "summary")
_NARROWEST = 12
_GAP = "  "
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
MOST_LISTED = 20
"""The most items to print of a list that is part of a longer result."""


def _echo(message: str | bytes, *, nl: bool = True, err: bool = False) -> None:
    progress.end()
    click.echo(message, nl=nl, err=err)


def _escape(match: re.Match[str]) -> str:
    return "\\n" if match[0] == "\n" else f"\\u{ord(match[0]):04x}"


def safe(value: object) -> str:
    """Returns the value as one line, with the characters that a terminal would act on escaped."""
    return _UNSAFE.sub(_escape, str(value))


def line(text: object = "", colour: str | None = None, *, bold: bool = False, err: bool = False) -> None:
    """Prints one escaped line."""
    _echo(click.style(safe(text), fg=colour, bold=bold or None) if colour or bold else safe(text), err=err)


def verbatim(text: str) -> None:
    """Prints a document that has done its own escaping."""
    _echo(text.encode(), nl=False)


def failure(error: BackstayError) -> None:
    """Prints an error as `--json` does. Its message may hold a file's name, which need not be UTF-8."""
    message, hint = storable(error.message), error.hint and storable(error.hint)
    json({"error": type(error).__name__, "message": message, "hint": hint, "details": error.details})


def json_text(value: Any) -> str:
    """Returns the value as one line of JSON that is safe for a terminal."""
    return _UNSAFE_IN_JSON.sub(_escape, msgspec.json.encode(value).decode())


def json(value: Any) -> None:
    """Prints the value as one line of JSON."""
    _echo(json_text(value).encode())


def json_lines(lines: str) -> None:
    """Prints lines that are JSON already, escaped for a terminal."""
    plain = lines.isascii() and "\x7f" not in lines
    verbatim(lines if plain else _UNSAFE_IN_JSON.sub(_escape, lines))


def json_list(pages: Iterable[Sequence[Any]]) -> None:
    """Prints the pages as one JSON list, holding only one of them in memory."""
    opening = "["
    for page in pages:
        if page:
            verbatim(opening + json_text(page)[1:-1])
            opening = ","
    _echo("[]" if opening == "[" else "]")


def error(message: str, hint: str | None) -> None:
    """Prints an error and its hint on standard error."""
    for number, text in enumerate(message.split("\n")):
        line(f"error: {text}" if number == 0 else text, "red", err=True)
    for text in hint.split("\n") if hint else ():
        line(f"  {text}", err=True)


def warning(text: str, indent: str = "", *, err: bool = False) -> None:
    """Prints a line that is marked as a warning."""
    line(f"{indent}! {text}", "yellow", err=err)


def next_step(text: str) -> None:
    """Prints what the user should do next."""
    line(f"Next: {text.removesuffix('.')}.", "cyan")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Prints aligned columns, with no header line if `headers` is empty."""
    cells = [["-" if cell is None else safe(cell) for cell in row] for row in rows]
    heading = [header.upper() for header in headers]
    widths = [max(map(len, column)) for column in zip(*([heading] if heading else []), *cells, strict=True)]
    if sys.stdout.isatty():
        from shutil import get_terminal_size

        _narrow(widths, headers, get_terminal_size().columns - len(indent))
    if heading:
        _echo(click.style(indent + _row(heading, widths), dim=True))
    for row in cells:
        _echo(indent + _row(row, widths))


def _narrow(widths: list[int], headers: Sequence[str], room: int) -> None:
    """Narrows the columns of free text, the widest first, since a row that wraps is hard to read."""
    free = [index for index, header in enumerate(headers) if header in _FREE_TEXT]
    while free and sum(widths) + len(_GAP) * (len(widths) - 1) > room:
        widest = max(free, key=lambda index: widths[index])
        if widths[widest] <= _NARROWEST:
            return
        widths[widest] -= 1


def _row(cells: Sequence[str], widths: list[int]) -> str:
    shown = []
    for cell, width in zip(cells, widths, strict=True):
        text, colour = brief(cell, width), _COLOUR_OF.get(cell)
        shown.append((click.style(text, fg=colour) if colour else text) + " " * (width - len(text)))
    return _GAP.join(shown).rstrip()


def and_more(count: int, where: str | None = "--json lists them all", indent: str = "  ") -> None:
    """Says how many items were left out of a list, if any, and where to find them."""
    if count > 0:
        line(f"{indent}and {count:,} more" + (f"; {where}" if where else ""))


def fields(pairs: dict[str, object]) -> None:
    """Prints each name beside its value, unless that is None."""
    table((), [(name, value) for name, value in pairs.items() if value is not None])


def checklist(checks: Sequence[Check]) -> None:
    """Prints each check, with how to fix one that failed or warns."""
    width = max((len(check.name) for check in checks), default=0)
    for check in checks:
        mark, colour = MARKS[check.status]
        first, *rest = (f"waived: {check.detail}" if check.status == "waived" else check.detail).split("\n")
        _echo(f"  {click.style(mark, fg=colour)} {safe(check.name):<{width}}  {safe(first)}")
        for text in rest:
            line(f"{'':<{width + 6}}{text}")
        if check.fix and check.status in ("failed", "warning"):
            for text in check.fix.split("\n"):
                line(f"{'':<{width + 6}}{text}", "cyan")


def diff(lines: Iterable[str]) -> None:
    """Prints the lines of a diff in colour."""
    # Printed as one, since a diff of thousands of files would spend its time flushing.
    painted = (click.style(f"  {safe(text)}", fg=_DIFF_COLOURS.get(text[:1])) for text in lines)
    _echo("".join(f"{text}\n" for text in painted), nl=False)


def brief(value: Any, width: int = 48) -> str:
    """Returns the value as text or JSON, cut to this width."""
    text = value if isinstance(value, str) else json_text(value)
    return text if len(text) <= width else text[: width - 1] + "…"


def short_digest(digest: str) -> str:
    """Returns the first twelve hex digits of a digest."""
    return digest.removeprefix("sha256:")[:12]


def when(seconds: float) -> str:
    """Formats a Unix time in UTC."""
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(seconds))


def arguments(effect: Effect) -> str:
    """Returns an effect's arguments, cut for a table."""
    return "(erased)" if effect.erased else brief(effect.args)


def effects(found: Sequence[Effect], indent: str = "") -> None:
    """Prints a table of effects."""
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
                arguments(effect),
                brief(effect.receipt) if effect.receipt is not None else effect.reason and brief(effect.reason),
            )
            for effect in found
        ],
        indent,
    )


def on_the_wire(found: Sequence[Effect]) -> None:
    """Warns of requests that were cleared before a change and have no outcome yet."""
    if found:
        line(f"{plural(len(found), 'request')} cleared before this may still be on the wire:", "yellow")
        effects(found[:MOST_LISTED], "  ")
        and_more(len(found) - MOST_LISTED)


def decision(effect: Effect) -> None:
    """Prints a call that was just approved or rejected."""
    line(
        f"{effect.id} is {effect.approval}, for run {effect.run} under {effect.release} and {effect.policy}:",
        bold=True,
    )
    line(f"  {effect.tool} {json_text(effect.args)}")
    line(f"{effect.approver} decided that, and it is now {effect.outcome}.")
