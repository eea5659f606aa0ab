"""The ledger as JSON lines: writing them, and reading them again after a restore."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Raw

from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.engine.operations import Context, Role, operation
from backstay.store import ledger, restores
from backstay.store.restores import Identity

_LONGEST_LINE = 32 << 20
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class LedgerPage(Record, frozen=True):
    lines: str
    """One JSON object a line."""
    after: int
    """Pass it back for the next page. No event with a lower id can still appear."""
    more: bool


class _Written(Record, frozen=True, omit_defaults=True):
    id: int
    agent: str
    subject: str
    kind: str
    at: int
    actor: str
    facts: Raw
    hash: str
    seal: str | None
    salt: str | None
    payload: Raw
    write: Identity | None = None


class Line(Record, frozen=True):
    id: _Count
    agent: str
    subject: str
    kind: str
    at: _Count
    actor: str
    facts: dict[str, Any]
    hash: str
    payload: dict[str, Any] | None = None
    write: Identity | None = None
    """On the event that clears a write."""


@operation(Role.VIEWER)
def ledger_page(context: Context, after: int = 0) -> LedgerPage:
    """The events after an id, in order. Safe to tail, although ids can commit out of order."""
    last = context.store.last_settled_event(context.agent)
    with context.read() as tx:
        rows = ledger.page(tx, min(max(after, 0), last), last)
        writes = restores.identities(tx, (subject for _, subject, kind, *_ in rows if kind == "cleared"))
    lines = []
    for number, subject, kind, at, actor, facts, digest, seal, salt, payload in rows:
        content = Raw(facts), digest, seal, salt, Raw(payload or "null")
        write = writes.get(subject) if kind == "cleared" else None
        lines.append(_Written(number, context.agent, subject, kind, at, actor, *content, write))
    more = len(rows) == ledger.PAGE_SIZE
    text = msgspec.json.Encoder().encode_lines(lines).decode()
    return LedgerPage(text, rows[-1][0] if more else max(last, after), more)


def read_export(path: Path) -> Iterator[Line]:
    decode, number = msgspec.json.Decoder(Line).decode, 1
    try:
        with path.open(encoding="utf-8-sig") as file:
            while text := file.readline(_LONGEST_LINE):
                if text.strip():
                    yield decode(text)
                number += 1
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput(
            f"{path}, line {number}, is not an event in UTF-8: {error}",
            hint="Give it the lines of `backstay ledger export`, without --json. Remove a last line that was cut off.",
        ) from None
