"""Writes Markdown in which whatever a person or a model wrote stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from backstay.core.values import to_text

_LONGEST = 300


def code(value: Any) -> str:
    """Returns a value as one code span, which may stand in a table."""
    if value is None or value == "":
        return "-"
    text = value if isinstance(value, str) else to_text(value)
    text = text if len(text) <= _LONGEST else text[:_LONGEST] + "…"
    # Renderers disagree on how a bar is escaped in a table, so none is written.
    text = _printable(text).replace("|", "\\u007c")
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def code_block(lines: Iterable[str], language: str = "") -> str:
    """Returns lines as a fenced block that none of them can end."""
    text = "\n".join(_printable(line.expandtabs(4)) for line in lines)
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a table of cells that are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows))


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "\\n" if c == "\n" else f"\\u{ord(c):04x}" for c in text)


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
