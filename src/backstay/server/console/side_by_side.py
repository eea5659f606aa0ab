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


class Side(NamedTuple):
    number: int
    parts: list[tuple[str, bool]]
    """Its text, in pieces that say whether they differ from the other side."""


class Row(NamedTuple):
    kind: Literal["title", "gap", "same", "changed"]
    before: Side | None = None
    after: Side | None = None
    text: str = ""


class Table(NamedTuple):
    component: str
    change: str
    rows: list[Row]
    is_cut: bool


def tables(changes: list[ComponentChange]) -> list[Table]:
    """Each component gets its share of the rows, so that a long one can't push another off the page."""
    share, found = max(MOST_ROWS // max(len(changes), 1), 20), []
    for change in changes:
        rows = list(islice(_rows(change), share + 1))
        is_cut = len(rows) > share or any(len(line) > _LONGEST_LINE for line in change.lines)
        # Comparing can take time by the square of the words, so many changed rows get fewer each.
        most = _MOST_WORDS_COMPARED // max(isqrt(len(changes) * sum(row.kind == "changed" for row in rows)), 1)
        rows = [_with_changed_words(row, most) for row in rows]
        found.append(Table(change.component, change.change, rows[:share], is_cut))
    return found


def _rows(change: ComponentChange) -> Iterator[Row]:
    lines = (brief(line, _LONGEST_LINE) for line in change.lines if not line.startswith("\\"))
    label, follows_a_hunk = "", False
    for line in lines:
        if hunk := _HUNK.match(line):
            old, old_count, new, new_count = (int(number or 1) for number in hunk.groups())
            if follows_a_hunk:
                yield Row("gap")
            yield from _hunk_rows(_hunk_lines(lines, old, old + old_count, new, new + new_count))
        elif line.startswith("--- "):
            label = line.removeprefix("--- a/")
        elif line.startswith("+++ "):
            label = label if line == "+++ /dev/null" else line.removeprefix("+++ b/")
            if label != change.component:
                yield Row("title", text=label)
        else:
            yield Row("title", text=line)
        follows_a_hunk = bool(hunk)


def _hunk_lines(lines: Iterator[str], old: int, old_end: int, new: int, new_end: int) -> Iterator[Row]:
    """By count, since a line of content can look like a header."""
    while old < old_end or new < new_end:
        line = next(lines)
        sign, parts = line[:1], [(line[1:], False)]
        before, after = None if sign == "+" else Side(old, parts), None if sign == "-" else Side(new, parts)
        yield Row("same" if before and after else "changed", before, after)
        old, new = old + bool(before), new + bool(after)


def _hunk_rows(lines: Iterator[Row]) -> Iterator[Row]:
    for kind, group in groupby(lines, key=lambda row: row.kind):
        rows = list(group)
        befores, afters = [row.before for row in rows if row.before], [row.after for row in rows if row.after]
        yield from (Row(kind, before, after) for before, after in zip_longest(befores, afters))


def _with_changed_words(row: Row, most_compared: int) -> Row:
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

    def side(number: int, middle: list[tuple[list[str], bool]]) -> Side:
        parts = [(old[:head], False), *middle, (old[len(old) - tail :], False)]
        return Side(number, [("".join(words), differs) for words, differs in parts if words])

    return Row("changed", side(row.before.number, before), side(row.after.number, after))


def _shared_length(first: list[str], second: list[str]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
