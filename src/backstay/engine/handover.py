"""Handing a run's state and payload to the release that enters it: the last check, whatever came before."""

from collections.abc import Iterator
from typing import Any

from backstay.core.release import Release
from backstay.core.runs import RunRow
from backstay.core.stored import FormatCheck, Reading, StoredRecord, format_of, stamp_of
from backstay.core.values import decode
from backstay.engine.catalog import Catalog
from backstay.engine.readers import unreadable
from backstay.store import rehearsals, runs, snapshots
from backstay.store.transaction import Transaction


class RunRecords:
    """Making one changes nothing, and raises `Refused` if the release's contract rules a record out."""

    def __init__(self, tx: Transaction, catalog: Catalog, run: RunRow, release: Release) -> None:
        self.release = release
        self.for_the_reader: list[StoredRecord] = []
        self.rejected: list[tuple[StoredRecord, str]] = []
        """What the reader said in a rehearsal. A worker asks its own."""
        self._run = run
        self._bridged: dict[str, Reading] = {}
        for kind, writer, version, stamp in _headers(tx, run):
            declared = FormatCheck(release.id, format_of(release.spec, kind))
            if version in declared.format.reads and (
                writer == release.id or declared.vouches_for(format_of(catalog.release(tx, writer).spec, kind))
            ):
                continue
            reading = rehearsals.readings_of(tx, run.id, release.id).get(kind)
            reading = reading if reading and reading.stamp == stamp else None
            if reading and (reading.verdict == "converted" or (reading.verdict, kind) == ("declined", "state")):
                self._bridged[kind] = reading
                continue
            record = StoredRecord(kind, run.id, writer, version, stamp, rehearsals.body(tx, kind, run.id))
            if problem := declared.problem(version, record.body):
                raise unreadable(record, release.id, reading.detail if reading and reading.bridge else problem)
            if declared.format.reader:
                self.for_the_reader.append(record)
            if reading:
                self.rejected.append((record, reading.detail))

    def complete(self, tx: Transaction) -> Any:
        """Puts a bridge's state in place, and returns the payload. The stored payload stays as it was submitted."""
        run, release = self._run.id, self.release
        if state := self._bridged.get("state"):
            keeps = next(
                bridge.keeps for bridge in rehearsals.bridges_in_use(tx, release.id) if bridge.id == state.bridge
            )
            snapshots.add_to(tx, keeps or "", run)
            if state.verdict == "converted":
                runs.replace_state(tx, run, release.id, release.spec.contract.state.writes, state.detail)
            else:
                snapshots.remove_states(tx, [run])
            rehearsals.keep_readings(tx, release.id, [Reading("state", run, state.stamp, "read")])
        if payload := self._bridged.get("queue"):
            return decode(payload.detail)
        return None if self._run.payload_version is None else runs.payload(tx, run)


def _headers(tx: Transaction, run: RunRow) -> Iterator[tuple[str, str, int, str]]:
    """Kind, writer, version and stamp."""
    if state := runs.state_header(tx, run.id):
        yield "state", state.release, state.version, stamp_of(state.release, state.revision, state.saved_at)
    if run.payload_release and run.payload_version is not None:
        yield "queue", run.payload_release, run.payload_version, stamp_of(run.payload_release, 0, run.created_at)
