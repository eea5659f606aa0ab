"""Releases, with their stages, stored files and evidence."""

from collections.abc import Iterable
from typing import Any

import msgspec

from backstay.core.canonical import digest_bytes
from backstay.core.evidence import Evidence
from backstay.core.record import Record
from backstay.core.release import MANIFEST_VERSION, Bundle, InFlight, Release, Spec
from backstay.core.snapshot import CanaryScope, Stage
from backstay.core.values import decode, to_text
from backstay.store import events
from backstay.store.transaction import Transaction, assignments, columns


class ReleaseRow(Record, frozen=True):
    """A release's row, less its spec."""

    id: str
    number: int
    digest: str
    parent: str | None
    creator: str
    reason: str
    created_at: float
    manifest_version: int
    stage: Stage
    live_since: int | None
    activated_at_epoch: int | None
    revoked: bool
    """It has been rolled back from since it was last promoted."""
    drain_until: float | None
    scope: str | None
    in_flight: InFlight | None
    """While it is outgoing: what becomes of its unfinished runs at the end."""
    idle_since: float | None
    """While it is outgoing: when the leases of all its workers were found to have lapsed."""

    def canary_scope(self) -> CanaryScope | None:
        """Returns which work it gets, if it is a canary."""
        return msgspec.json.decode(self.scope, type=CanaryScope) if self.scope else None


_SELECT = f"SELECT {columns(ReleaseRow)} FROM releases WHERE agent = :agent"


def find(tx: Transaction, name: str) -> ReleaseRow | None:
    """Returns a release by its id or its digest."""
    return tx.one(ReleaseRow, f"{_SELECT} AND (id = :name OR digest = :name)", name=name)


def every(tx: Transaction) -> list[ReleaseRow]:
    """Returns all releases, oldest first."""
    return tx.all(ReleaseRow, f"{_SELECT} ORDER BY number")


def live(tx: Transaction) -> list[ReleaseRow]:
    """Returns the releases that may serve, oldest first."""
    return tx.all(ReleaseRow, f"{_SELECT} AND stage IN ('active', 'canary', 'outgoing', 'draining') ORDER BY number")


def latest_ids(tx: Transaction, limit: int) -> list[str]:
    """Returns the ids of the latest releases. Candidates come last, since few of them have ever served."""
    sql = "SELECT id FROM releases WHERE agent = :agent ORDER BY stage = 'candidate', number DESC LIMIT :limit"
    return [release_id for (release_id,) in tx.rows(sql, limit=limit)]


def load(tx: Transaction, row: ReleaseRow) -> Release:
    """Returns a release as it is stored, unchecked. If its spec can't be read it is empty, and fails its digest."""
    text = tx.value("SELECT spec FROM releases WHERE agent = :agent AND id = :id", id=row.id)
    try:
        spec = msgspec.json.decode(text, type=Spec)
    except msgspec.DecodeError:
        spec = Spec(tx.agent, {})
    return Release(row.id, row.digest, spec, row.parent, row.creator, row.reason, row.created_at, row.manifest_version)


def insert(tx: Transaction, bundle: Bundle, digest: str, parent: str | None, reason: str) -> str:
    """Stores a candidate and those of its files that are new. Returns its id."""
    number = tx.value("SELECT coalesce(max(number), 0) + 1 FROM releases WHERE agent = :agent")
    tx.execute(
        """INSERT INTO releases (agent, id, number, digest, parent, creator, reason, created_at, manifest_version, spec)
        VALUES (:agent, :id, :number, :digest, :parent, :creator, :reason, {now}, :version, :spec)""",
        id=f"r{number}",
        number=number,
        digest=digest,
        parent=parent,
        creator=tx.actor,
        reason=reason,
        version=MANIFEST_VERSION,
        spec=to_text(bundle.spec),
    )
    sql = "SELECT digest FROM blobs WHERE agent = :agent AND digest IN ({values})"
    stored = {known for (known,) in tx.rows_among(sql, bundle.blobs)}
    write_blobs(tx, {key: content for key, content in bundle.blobs.items() if key not in stored})
    return f"r{number}"


def write_blobs(tx: Transaction, contents: dict[str, bytes]) -> None:
    """Stores files by digest, in place of any that are there."""
    tx.execute_many(
        """INSERT INTO blobs (agent, digest, content) VALUES (:agent, :digest, :content)
        ON CONFLICT (agent, digest) DO UPDATE SET content = excluded.content""",
        ({"digest": digest, "content": content} for digest, content in contents.items()),
    )


def update(tx: Transaction, release_id: str, /, **changes: object) -> None:
    """Sets columns of a release."""
    sql = f"UPDATE releases SET {assignments(changes)} WHERE agent = :agent AND id = :id"
    tx.execute(sql, id=release_id, **changes)


def blobs(tx: Transaction, digests: Iterable[str]) -> dict[str, bytes]:
    """Returns stored files, by digest. One that doesn't match its digest is left out, as a missing one is."""
    sql = "SELECT digest, content FROM blobs WHERE agent = :agent AND digest IN ({values})"
    return {digest: content for digest, content in tx.rows_among(sql, set(digests)) if digest_bytes(content) == digest}


def add_evidence(tx: Transaction, digest: str, kind: str, name: str, summary: Any, detail: Any = None) -> None:
    """Stores a result. Its summary goes into the ledger for good, so only its detail may hold users' data."""
    detail_text = to_text(detail)
    tx.execute(
        """INSERT INTO evidence (agent, digest, kind, name, actor, created_at, summary, detail)
        VALUES (:agent, :digest, :kind, :name, :actor, {now}, :summary, :detail)""",
        digest=digest,
        kind=kind,
        name=name,
        actor=tx.actor,
        summary=to_text(summary),
        detail=detail_text,
    )
    detail_digest = digest_bytes(detail_text.encode())
    events.record(tx, "evidence", digest=digest, kind=kind, name=name, summary=summary, detail=detail_digest)


def latest_evidence(tx: Transaction, digest: str, kind: str | None = None) -> list[Evidence]:
    """Returns a release's latest result of each kind and name."""
    rows = tx.rows(
        """SELECT id, digest, kind, name, summary, actor, created_at FROM evidence WHERE id IN (
            SELECT max(id) FROM evidence WHERE agent = :agent AND digest = :digest GROUP BY kind, name
        ) ORDER BY kind, name""",
        digest=digest,
    )
    return [
        Evidence(number, digest, found, name, decode(summary), actor, at)
        for number, digest, found, name, summary, actor, at in rows
        if kind in (None, found)
    ]


def erase_evidence_details(tx: Transaction, digest: str, kind: str) -> int:
    """Erases the details of one kind of a release's results, and returns how many there were."""
    sql = "UPDATE evidence SET detail = 'null' WHERE agent = :agent AND digest = :digest AND kind = :kind"
    return tx.execute(f"{sql} AND detail <> 'null'", digest=digest, kind=kind)


def evidence_detail(tx: Transaction, evidence: Evidence) -> str:
    """Returns a result's detail, as JSON."""
    return str(tx.value("SELECT detail FROM evidence WHERE agent = :agent AND id = :id", id=evidence.id))
