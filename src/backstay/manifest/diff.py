"""What differs between two releases, component by component."""

import json
import re
from collections.abc import Callable
from difflib import unified_diff
from itertools import takewhile
from typing import Any, Literal

import msgspec

from backstay.core.canonical import without_defaults
from backstay.core.mixes import changed_components
from backstay.core.record import Record
from backstay.core.release import Contract, EntryPoint, FileDigests, Prompt, Spec, Tool
from backstay.manifest.reading import as_text

_MOST_LINES_COMPARED = 10_000
"""difflib's time grows with the square of a file's lines, at worst."""
_CONTEXT = 3
_LINE_NUMBER = re.compile(r"(?<=[-+])\d+")


class ComponentChange(Record, frozen=True):
    """How one component differs between two releases."""

    component: str
    change: Literal["added", "removed", "changed"]
    lines: list[str]
    """A unified diff, without line ends."""


def diff_specs(a: Spec, b: Spec, read: Callable[[str], bytes]) -> list[ComponentChange]:
    """Returns a diff of each component that differs. `read` gives a stored file's content by its digest."""
    before, after = a.components(), b.components()
    file_lines: dict[tuple[str, str | None, str | None], list[str]] = {}
    changes = []
    for name in changed_components(a, b):
        old, new = before.get(name), after.get(name)
        (old_texts, old_files), (new_texts, new_files) = _parts(name, old), _parts(name, new)
        lines = []
        for label in new_texts | old_texts:
            lines += _diff(label, old_texts.get(label), new_texts.get(label))
        for path in sorted(old_files | new_files):
            versions = (path, old_files.get(path), new_files.get(path))
            if versions not in file_lines:
                file_lines[versions] = _diff_file(*versions, read)
            lines += file_lines[versions]
        changes.append(
            ComponentChange(name, "added" if old is None else "removed" if new is None else "changed", lines)
        )
    return changes


def _parts(name: str, component: Any) -> tuple[dict[str, str], FileDigests]:
    """Returns a component as texts by label, and its stored files."""
    if component is None:
        return {}, {}
    if name == "files":
        return {}, component
    if isinstance(component, Prompt):
        variables = {} if component.variables is None else {f"{name} (variables)": _json(component.variables)}
        return {f"{name} (path)": component.path + "\n", **variables, name: component.text}, {}
    if isinstance(component, Tool | EntryPoint | Contract):
        settings = without_defaults(component)
        settings.pop("code", None)
        schema = {f"{name} (schema)": _json(settings.pop("schema"))} if "schema" in settings else {}
        return {name: _json(settings)} | schema, component.code
    return {name: _json(msgspec.to_builtins(component))}, {}


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False) + "\n"


def _diff_file(path: str, old: str | None, new: str | None, read: Callable[[str], bytes]) -> list[str]:
    if old == new:
        return []
    texts = {digest: as_text(read(digest)) for digest in (old, new) if digest}
    if None in texts.values():
        return [f"Binary file {path} {'added' if old is None else 'removed' if new is None else 'differs'}"]
    return _diff(path, texts.get(old or ""), texts.get(new or ""))


def _diff(label: str, old: str | None, new: str | None) -> list[str]:
    if old == new:
        return []
    lines = [
        "--- /dev/null" if old is None else f"--- a/{label}",
        "+++ /dev/null" if new is None else f"+++ b/{label}",
    ]
    first, second = (old or "").splitlines(keepends=True), (new or "").splitlines(keepends=True)
    skipped, before, after = _without_equal_ends(first, second)
    if min(len(before), len(after)) > _MOST_LINES_COMPARED:
        return [*lines, f"Too long to compare: {len(first):,} lines before, {len(second):,} after"]
    for line in list(unified_diff(before, after, n=_CONTEXT))[2:]:
        if line.startswith("@@"):
            line = _LINE_NUMBER.sub(lambda number: str(int(number[0]) + skipped), line)
        lines.append(line.splitlines()[0])
        if lines[-1] == line:
            lines.append("\\ No newline at end of file")
    return lines


def _without_equal_ends(first: list[str], second: list[str]) -> tuple[int, list[str], list[str]]:
    """Returns how many equal lines it left out at the start, and the two middles, each with its context."""
    head = _count_equal(first, second)
    tail = _count_equal(first[head:][::-1], second[head:][::-1])
    head, tail = max(head - _CONTEXT, 0), max(tail - _CONTEXT, 0)
    return head, first[head : len(first) - tail], second[head : len(second) - tail]


def _count_equal(first: list[str], second: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))
