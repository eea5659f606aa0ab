"""A unified diff, laid out in two columns."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby, islice, zip_longest
from math import isqrt
from typing import Literal, NamedTuple

from backstay.manifest.diff import ComponentChange
from backstay.server.console.text import brief

MOST_ROWS = 1500
_LONGEST_LINE = 10_000
_MOST_WORDS_COMPARED = 1000
_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_WORD = re.compile(r"\w+|\s+|.")


class DiffLine(NamedTuple):
    """One side of a row: a numbered line."""

    number: int
    parts: list[tuple[str, bool]]
    """Its text, in pieces that say whether they differ from the other side."""


class DiffRow(NamedTuple):
    """A pair of lines, the name of a file, or a gap between hunks."""

    kind: Literal["title", "gap", "same", "changed"]
    before: DiffLine | None = None
    after: DiffLine | None = None
    text: str = ""


class DiffTable(NamedTuple):
    """The diff of one component. If it `is_cut`, some of it is left out."""

    component: str
    change: str
    rows: list[DiffRow]
    is_cut: bool


def tables(changes: list[ComponentChange]) -> list[DiffTable]:
    """Returns a table for each change. They share `MOST_ROWS`, so that a long one can't push another off the page."""
    share, found = max(MOST_ROWS // max(len(changes), 1), 20), []
    for change in changes:
        rows = list(islice(_rows(change), share + 1))
        is_cut = len(rows) > share or any(len(line) > _LONGEST_LINE for line in change.lines)
        # Comparing words takes quadratic time, so the more rows have changed, the fewer words each compares.
        most = _MOST_WORDS_COMPARED // max(isqrt(len(changes) * sum(row.kind == "changed" for row in rows)), 1)
        rows = [_with_changed_words(row, most) for row in rows]
        found.append(DiffTable(change.component, change.change, rows[:share], is_cut))
    return found


def _rows(change: ComponentChange) -> Iterator[DiffRow]:
    lines = (brief(line, _LONGEST_LINE) for line in change.lines if not line.startswith("\\"))
    label, follows_a_hunk = "", False
    for line in lines:
        if hunk := _HUNK.match(line):
            old, old_count, new, new_count = (int(number or 1) for number in hunk.groups())
            if follows_a_hunk:
                yield DiffRow("gap")
            yield from _hunk_rows(_hunk_lines(lines, old, old + old_count, new, new + new_count))
        elif line.startswith("--- "):
            label = line.removeprefix("--- a/")
        elif line.startswith("+++ "):
            label = label if line == "+++ /dev/null" else line.removeprefix("+++ b/")
            if label != change.component:
                yield DiffRow("title", text=label)
        else:
            yield DiffRow("title", text=line)
        follows_a_hunk = bool(hunk)


def _hunk_lines(lines: Iterator[str], old: int, old_end: int, new: int, new_end: int) -> Iterator[DiffRow]:
    """Yields a hunk's lines. It counts them, since a line of content can look like a header."""
    while old < old_end or new < new_end:
        line = next(lines)
        sign, parts = line[:1], [(line[1:], False)]
        before, after = None if sign == "+" else DiffLine(old, parts), None if sign == "-" else DiffLine(new, parts)
        yield DiffRow("same" if before and after else "changed", before, after)
        old, new = old + bool(before), new + bool(after)


def _hunk_rows(lines: Iterator[DiffRow]) -> Iterator[DiffRow]:
    for kind, group in groupby(lines, key=lambda row: row.kind):
        rows = list(group)
        befores, afters = [row.before for row in rows if row.before], [row.after for row in rows if row.after]
        yield from (DiffRow(kind, before, after) for before, after in zip_longest(befores, afters))


def _with_changed_words(row: DiffRow, most_compared: int) -> DiffRow:
    """Marks the words that differ. If there are too many to compare, it marks from the first change to the last."""
    if not (row.kind == "changed" and row.before and row.after):
        return row
    old, new = (_WORD.findall(side.parts[0][0]) for side in (row.before, row.after))
    head = _shared_length(old, new)
    tail = _shared_length(old[head:][::-1], new[head:][::-1])
    gone, come = old[head : len(old) - tail], new[head : len(new) - tail]
    before, after = [(gone, True)], [(come, True)]
    if max(len(gone), len(come)) <= most_compared:
        matcher = SequenceMatcher(str.isspace, gone, come, autojunk=False)
        if matcher.ratio() >= 0.4:
            steps = matcher.get_opcodes()
            before = [(gone[start:end], tag != "equal") for tag, start, end, _, _ in steps]
            after = [(come[start:end], tag != "equal") for tag, _, _, start, end in steps]

    def side(number: int, middle: list[tuple[list[str], bool]]) -> DiffLine:
        parts = [(old[:head], False), *middle, (old[len(old) - tail :], False)]
        return DiffLine(number, [("".join(words), differs) for words, differs in parts if words])

    return DiffRow("changed", side(row.before.number, before), side(row.after.number, after))


def _shared_length(first: list[str], second: list[str]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
