"""The ledger as JSON lines: writing them, and reading them again after a restore."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from backstay.core.errors import InvalidInput
from backstay.core.intents import short_digest
from backstay.core.record import Count, Record
from backstay.core.values import encode
from backstay.engine.operations import Context, Role, operation
from backstay.store import ledger

_LONGEST_LINE = 32 << 20


class LedgerPage(Record, frozen=True):
    lines: str
    """One JSON object a line."""
    after: int
    """Pass it back for the next page. No event with a lower id can still appear."""
    more: bool


class WriteIdentity(Record, frozen=True):
    """What makes a write the same as another. Its events don't say, so an export carries it for a restore."""

    tenant: str | None
    fingerprint: str | None
    """None once its key has been freed or taken over."""
    digest: str
    keyed: bool
    idempotency_key: str
    hash: str | None = None
    """Of the rest, and of its event's hash. Exports of 0.2.0 have none."""


class RawExportLine(Record, frozen=True, omit_defaults=True):
    """An event as an export spells it, which is what its hash covers."""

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
    write: WriteIdentity | None = None


class ExportLine(Record, frozen=True):
    id: Count
    agent: str
    subject: str
    kind: str
    at: Count
    actor: str
    facts: dict[str, Any]
    hash: str
    payload: dict[str, Any] | None = None
    write: WriteIdentity | None = None
    """On the event that clears a write."""


@operation(Role.VIEWER)
def ledger_page(context: Context, after: int = 0) -> LedgerPage:
    """The events after an id, in order. Safe to tail, although ids can commit out of order."""
    last = context.store.last_settled_event(context.agent)
    with context.read() as tx:
        rows = ledger.page(tx, min(max(after, 0), last), last)
    more = len(rows) == ledger.PAGE_SIZE
    return LedgerPage(lines_of(context.agent, rows), rows[-1][0] if more else max(last, after), more)


def lines_of(agent: str, rows: list[Any]) -> str:
    """Returns events as the lines of an export."""
    return msgspec.json.Encoder().encode_lines([_written(agent, row) for row in rows]).decode()


def _written(agent: str, row: Any) -> RawExportLine:
    number, subject, kind, at, actor, facts, hashed, seal, salt, payload, tenant, fingerprint, digest, keyed, key = row
    write = None if key is None else WriteIdentity(tenant, fingerprint, digest, bool(keyed), key)
    write = write and replace(write, hash=identity_hash(hashed, write))
    return RawExportLine(
        number, agent, subject, kind, at, actor, Raw(facts), hashed, seal, salt, Raw(payload or "null"), write
    )


def identity_hash(event_hash: str, write: WriteIdentity) -> str:
    """What shows that a line's `write` is as it was exported."""
    return short_digest(
        encode((event_hash, write.tenant, write.fingerprint, write.digest, write.keyed, write.idempotency_key))
    )


def read_export(path: Path) -> Iterator[tuple[str, ExportLine, RawExportLine]]:
    """Each event: its place in the file, its values and its spelling."""
    decode, decode_written, number = (
        msgspec.json.Decoder(ExportLine).decode,
        msgspec.json.Decoder(RawExportLine).decode,
        1,
    )
    try:
        with path.open(encoding="utf-8-sig") as file:
            while text := file.readline(_LONGEST_LINE):
                if text.strip():
                    yield f"{path}, line {number}", decode(text), decode_written(text)
                number += 1
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput(
            f"{path}, line {number}, is not an event in UTF-8: {error}",
            hint="Give it the lines of `backstay ledger export`, without --json. Remove a last line that was cut off.",
        ) from None
