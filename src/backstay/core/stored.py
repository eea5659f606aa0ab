"""Saved state and queued work, as a release that did not write them meets them."""

from functools import cached_property
from typing import Any, Literal

from backstay.core.canonical import digest_bytes, digest_value
from backstay.core.errors import Damaged
from backstay.core.record import Record
from backstay.core.release import Format, Spec
from backstay.core.schemas import Validator, compile_schema, violation
from backstay.core.values import decode

RecordKind = Literal["state", "queue"]
KINDS: tuple[RecordKind, ...] = ("state", "queue")
NOUNS = {"state": "saved state", "queue": "payload"}
PROVES_NOTHING = "proves nothing"
"""Said of a check that accepts a record known to be bad."""


class StoredRecord(Record, frozen=True, array_like=True, gc=False):
    """One record. For a recorded call, `kind` is the intent's id."""

    kind: str
    run: str
    writer: str
    version: int
    stamp: str
    """Changes whenever the record is written."""
    body: str


class Reading(Record, frozen=True, array_like=True, gc=False):
    """What a release's own code, or a bridge to it, made of a record."""

    kind: str
    run: str
    stamp: str
    verdict: Literal["read", "rejected", "converted", "declined"]
    bridge: str | None = None
    detail: str = ""
    """The converted record as JSON, or else the reason."""


class Bridge(Record, frozen=True):
    id: str
    digest: str
    function: str
    kind: Literal["state", "queue", "tool"]
    tool: str | None
    source: str
    version: int
    """Of the records that it takes."""
    target: str
    keeps: str | None = None
    """The snapshot that keeps each state as it was before this bridge replaced it."""

    def damage(self, files: dict[str, bytes]) -> Damaged | None:
        """The error to raise if these are not the files that it was added with."""
        if bridge_digest(self.function, files) == self.digest:
            return None
        return Damaged(f"bridge {self.id} no longer matches its digest", hint="Add it again: `backstay bridge add`.")


def bridge_digest(function: str, files: dict[str, bytes]) -> str:
    """The digest of a bridge's function and code."""
    return digest_value({"function": function, "code": {path: digest_bytes(code) for path, code in files.items()}})


class RecordToRead(Record, frozen=True, array_like=True, gc=False):
    """A record for a reader or a bridge."""

    record: StoredRecord
    problem: str | None
    """What the contract alone has against it."""
    has_reading: bool = False


def stamp_of(writer: str, revision: int, written_at: float) -> str:
    return f"{writer}:{revision}:{round(written_at * 1e6)}"


def format_of(spec: Spec, kind: str) -> Format:
    return spec.contract.state if kind == "state" else spec.contract.queue


class FormatCheck:
    """What a release's contract alone says of one kind of record. No code of the release is run.

    The schema describes the version that the release writes. Its reader judges any other that it lists.
    """

    def __init__(self, release: str, format: Format) -> None:
        self.release = release
        self.format = format

    @cached_property
    def _validator(self) -> Validator:
        return compile_schema(self.format.schema)

    def vouches_for(self, writer: Format) -> bool:
        """Whether all that the writer stored is readable, unseen. Records are validated as they are written."""
        return writer.writes in self.format.reads and not self.format.reader and not self.needs_body(writer)

    def needs_body(self, writer: Format) -> bool:
        return writer.writes == self.format.writes and self.format.schema not in (None, writer.schema)

    def problem(self, version: int, body: str | None) -> str | None:
        """Without a body, only the version is judged."""
        if version not in self.format.reads:
            return f"it has version {version}, and {self.release} reads only {list(self.format.reads)}"
        if body is None or self.format.schema is None or version != self.format.writes:
            return None
        return self.mismatch(decode(body))

    def mismatch(self, value: Any) -> str | None:
        if self.format.schema is None or self._validator.is_valid(value):
            return None
        return f"the schema of {self.release} rejects it ({violation(self._validator, value)})"
