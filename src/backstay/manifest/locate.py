"""Finding the manifest, and the agent that it describes. Every command does this, so it is light."""

import re
from pathlib import Path

from backstay.core.record import Record
from backstay.manifest.limits import MAX_DOCUMENT_BYTES, check_name
from backstay.manifest.mistakes import under
from backstay.manifest.text import read_text

MANIFEST_NAME = "backstay.yaml"

_AGENT_FIRST = re.compile(r"(?: *(?:#.*)?\n)*+agent: +(\w[\w.-]{0,127})(?: +#.*| *)\n(?: *(?:#.*)?\n)*+\w", re.ASCII)


class _Head(Record, frozen=True):
    agent: str


def find_manifest(start: Path) -> Path | None:
    """The `backstay.yaml` in this folder, or in the nearest parent that has one."""
    start = start.resolve()
    candidates = (folder / MANIFEST_NAME for folder in (start, *start.parents))
    return next((path for path in candidates if path.is_file()), None)


def agent_name(manifest: Path) -> str:
    text = read_text(manifest, MAX_DOCUMENT_BYTES)
    # The usual spelling needs no parser, so a half-edited draft further down can't stop a rollback.
    if (match := _AGENT_FIRST.match(text)) and text.count("\nagent:", match.end(1)) == 0:
        return match[1]

    from backstay.manifest.documents import load_document, locating

    document = load_document(manifest, _Head, partial=True)
    with locating(manifest, document.lines), under("agent"):
        check_name(document.value.agent)
    return document.value.agent
