"""Writes the ledger as JSON lines, reads them again after a restore, and checks their hashes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from backstay.core.calls import short_digest
from backstay.core.errors import InvalidInput
from backstay.core.events import AGENT_SUBJECT, hash_of, seal_of
from backstay.core.record import Count, Record
from backstay.core.values import checked_name, decode, encode, storable, to_text
from backstay.engine.operations import Context, Role, operation
from backstay.store import Store, backups, ledger

_LONGEST_LINE = 32 << 20
DAMAGED_EXPORT_HINT = "Use another copy of the export. If there is none, --accept-damage takes it at its word."


class LedgerPage(Record, frozen=True):
    """Some consecutive events of an export."""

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
    """An event of an export with its JSON unparsed, since its hash covers the exact text."""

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
    """An event of an export, with its facts and payload decoded."""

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
    write = write and replace(write, hash=_identity_hash(hashed, write))
    return RawExportLine(
        number, agent, subject, kind, at, actor, Raw(facts), hashed, seal, salt, Raw(payload or "null"), write
    )


def _identity_hash(event_hash: str, write: WriteIdentity) -> str:
    """Returns the hash that shows that a line's `write` is as it was exported."""
    return short_digest(
        encode((event_hash, write.tenant, write.fingerprint, write.digest, write.keyed, write.idempotency_key))
    )


def read_export(path: Path) -> Iterator[tuple[str, ExportLine, RawExportLine]]:
    """Yields each event of an export: its place in the file, its values and its exact text."""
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


class ExportChecker:
    """Checks the lines of some exports, in any order, and raises `InvalidInput` for the first that was changed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._new: dict[tuple[str, str], list[tuple[str, RawExportLine]]] = {}
        """By agent and subject: the lines that the store lacks, each with its place."""
        self._overlapping: set[str] = set()

    def see(self, place: str, line: ExportLine, written: RawExportLine, stored: backups.StoredEvent | None) -> None:
        """Checks one line, or keeps it for `finish`. `stored` is the store's event with the same id, if it has one."""
        if line.write and line.write.hash not in (None, _identity_hash(line.hash, line.write)):
            raise InvalidInput(
                f"{place}: the `write` of event {line.id} doesn't match its hash", hint=DAMAGED_EXPORT_HINT
            )
        if stored is None or stored.hash != line.hash:
            self._new.setdefault((line.agent, line.subject), []).append((place, written))
            return
        self._overlapping.add(line.agent)
        seal = stored.seal or "" if stored.payload is None else seal_of(stored.salt or "", stored.payload)
        content = (stored.agent, stored.subject, stored.kind, stored.at, stored.actor, stored.facts, seal)
        if content not in _contents(written):
            raise _changed(place, written)

    def finish(self) -> bool:
        """Follows each chain on from the store. Returns whether events are missing between the two."""
        has_gap = False
        for (agent, subject), lines in self._new.items():
            with self._store.read(checked_name(agent, "an agent")) as tx:
                hashes = ["", *backups.chain_hashes(tx, storable(subject))]
            # An export that starts later than the store ends holds the ends of chains whose starts are lost. They
            # can't be checked, so they are let through only where they will be listed and no more.
            may_be_cut = agent not in self._overlapping and (subject == AGENT_SUBJECT or len(hashes) == 1)
            may_be_cut &= not any(line.write for _, line in lines)
            for index, (place, line) in enumerate(sorted(lines, key=lambda each: each[1].id)):
                # Each restore forks a chain, so the event before is not always the latest.
                if not any(
                    hash_of(before, *each) == line.hash for each in _contents(line) for before in reversed(hashes)
                ):
                    if not (may_be_cut and index == 0):
                        raise _changed(place, line)
                    has_gap = True
                hashes.append(line.hash)
        return has_gap


def _contents(line: RawExportLine) -> Iterator[tuple[str, str, str, int, str, str, str]]:
    """Yields what a line's hash covers: as written, and then as Backstay writes it, since `jq` may reformat it."""
    facts, payload = bytes(line.facts).decode(), bytes(line.payload).decode()
    for is_respelt in (False, True):
        if is_respelt:
            facts, payload = to_text(decode(facts)), to_text(decode(payload))
        seal = line.seal or "" if payload == "null" and line.salt is None else seal_of(line.salt or "", payload)
        yield line.agent, line.subject, line.kind, line.at, line.actor, facts, seal


def _changed(place: str, line: RawExportLine) -> InvalidInput:
    return InvalidInput(
        f"{place}: event {line.id} doesn't match its hash, so it was changed, or one before it is missing",
        hint=DAMAGED_EXPORT_HINT,
    )
