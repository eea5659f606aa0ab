"""The ledger as JSON lines: writing them, and reading them again after a restore."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from backstay.core.errors import InvalidInput
from backstay.core.record import Count, Record
from backstay.engine.operations import Context, Role, operation
from backstay.store import ledger

_LONGEST_LINE = 32 << 20


class LedgerPage(Record, frozen=True):
    lines: str
    """One JSON object a line."""
    after: int
    """Pass it back for the next page. No event with a lower id can still appear."""
    more: bool


class Identity(Record, frozen=True):
    """What makes a write the same as another. Its events don't say, so an export carries it for a restore."""

    tenant: str | None
    fingerprint: str | None
    """None once its key has been freed or taken over."""
    digest: str
    keyed: bool
    idempotency_key: str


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
    id: Count
    agent: str
    subject: str
    kind: str
    at: Count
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
    more = len(rows) == ledger.PAGE_SIZE
    text = msgspec.json.Encoder().encode_lines([_written(context.agent, row) for row in rows]).decode()
    return LedgerPage(text, rows[-1][0] if more else max(last, after), more)


def _written(agent: str, row: Any) -> _Written:
    number, subject, kind, at, actor, facts, hashed, seal, salt, payload, tenant, fingerprint, digest, keyed, key = row
    write = None if key is None else Identity(tenant, fingerprint, digest, bool(keyed), key)
    return _Written(
        number, agent, subject, kind, at, actor, Raw(facts), hashed, seal, salt, Raw(payload or "null"), write
    )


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
