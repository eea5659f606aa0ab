"""Whether the events of an export match their hashes."""

from collections.abc import Iterator

from backstay.control.exports import ExportLine, RawExportLine, identity_hash
from backstay.core.errors import InvalidInput
from backstay.core.events import AGENT_SUBJECT, hash_of, seal_of
from backstay.core.values import checked_name, decode, storable, to_text
from backstay.store import Store, backups

DAMAGED_EXPORT_HINT = "Use another copy of the export. If there is none, --accept-damage takes it at its word."


class ExportChecker:
    """Is shown each line of some exports, in any order, and raises `InvalidInput` for the first that was changed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._new: dict[tuple[str, str], list[tuple[str, RawExportLine]]] = {}
        """By agent and subject: the lines that the store lacks, each with its place."""
        self._overlapping: set[str] = set()

    def see(self, place: str, line: ExportLine, written: RawExportLine, stored: backups.StoredEvent | None) -> None:
        """`stored` is the store's event with the same id, if it has one."""
        if line.write and line.write.hash not in (None, identity_hash(line.hash, line.write)):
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
    """What a line's hash covers: as it is spelt, and then as Backstay spells it, since `jq` or the like may not."""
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
