"""Evidence about releases. It is only ever added to, though a detail can be erased."""

from typing import Any

from backstay.core.canonical import digest_bytes
from backstay.core.evidence import Evidence
from backstay.core.values import decode, to_text
from backstay.store import events
from backstay.store.transaction import Transaction


def add_evidence(tx: Transaction, digest: str, kind: str, name: str, summary: Any, detail: Any = None) -> None:
    """The summary goes into the ledger, so it holds no user's data. The detail is read only on request."""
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
    """The latest result of each kind and name."""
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
    sql = "UPDATE evidence SET detail = 'null' WHERE agent = :agent AND digest = :digest AND kind = :kind"
    return tx.execute(f"{sql} AND detail <> 'null'", digest=digest, kind=kind)


def evidence_detail(tx: Transaction, evidence: Evidence) -> str:
    """As JSON."""
    return str(tx.value("SELECT detail FROM evidence WHERE agent = :agent AND id = :id", id=evidence.id))
