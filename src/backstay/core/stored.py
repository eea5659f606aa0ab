"""Saved state and queued work, and whether a release that did not write them can read them."""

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
"""The words for a check that accepts a record known to be bad."""


class StoredRecord(Record, frozen=True, array_like=True, gc=False):
    """One saved state or queued payload. For a recorded call, `kind` is the intent's id."""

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
    """A user's function that converts the records of the release `source` for the release `target`."""

    id: str
    digest: str
    function: str
    kind: Literal["state", "queue", "tool"]
    tool: str | None
    source: str
    version: int
    """The version of the records that it takes."""
    target: str
    keeps: str | None = None
    """The snapshot that keeps each state as it was before this bridge replaced it."""

    def damage(self, files: dict[str, bytes]) -> Damaged | None:
        """Returns the error to raise if these are not the files that it was added with."""
        if bridge_digest(self.function, files) == self.digest:
            return None
        return Damaged(f"bridge {self.id} no longer matches its digest", hint="Add it again: `backstay bridge add`.")


def bridge_digest(function: str, files: dict[str, bytes]) -> str:
    """Returns the digest of a bridge's function and code."""
    return digest_value({"function": function, "code": {path: digest_bytes(code) for path, code in files.items()}})


class RecordToRead(Record, frozen=True, array_like=True, gc=False):
    """A record that is to be put to a release's reader or to a bridge."""

    record: StoredRecord
    problem: str | None
    """Why the release's contract rules it out, if it does."""
    has_reading: bool = False


def stamp_of(writer: str, revision: int, written_at: float) -> str:
    """Returns a text that changes whenever a record is written, so that a reading applies to one version of it."""
    return f"{writer}:{revision}:{round(written_at * 1e6)}"


def format_of(spec: Spec, kind: str) -> Format:
    """Returns what a release's contract says of saved state, or of queued work."""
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
        """Says whether the release can read all that a writer of this format stored, without looking at it.

        That can be known because each record was validated as it was written.
        """
        return writer.writes in self.format.reads and not self.format.reader and not self.needs_body(writer)

    def needs_body(self, writer: Format) -> bool:
        """Says whether this writer's records must each be checked against the release's schema."""
        return writer.writes == self.format.writes and self.format.schema not in (None, writer.schema)

    def problem(self, version: int, body: str | None) -> str | None:
        """Says why the release can't read a record, if it can't. Without a body, only the version is judged."""
        if version not in self.format.reads:
            return f"it has version {version}, and {self.release} reads only {list(self.format.reads)}"
        if body is None or self.format.schema is None or version != self.format.writes:
            return None
        return self.mismatch(decode(body))

    def mismatch(self, value: Any) -> str | None:
        """Says how a value breaks the release's schema, if it does."""
        if self.format.schema is None or self._validator.is_valid(value):
            return None
        return f"the schema of {self.release} rejects it ({violation(self._validator, value)})"
