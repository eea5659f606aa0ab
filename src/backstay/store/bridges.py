"""Bridges and their files. Only those that have passed on real records are here."""

import msgspec

from backstay.core.stored import Bridge
from backstay.core.values import to_text
from backstay.store.transaction import Transaction


def bridges_in_use(tx: Transaction, target: str | None = None) -> list[Bridge]:
    rows = tx.rows("SELECT target, body FROM bridges WHERE agent = :agent AND in_use = 1 ORDER BY number")
    return [msgspec.json.decode(body, type=Bridge) for to, body in rows if target in (None, to)]


def insert_bridge(tx: Transaction, bridge: Bridge, files: dict[str, bytes]) -> Bridge:
    number = tx.value("SELECT count(*) + 1 FROM bridges WHERE agent = :agent")
    bridge = msgspec.structs.replace(bridge, id=f"b{number}")
    tx.execute(
        "INSERT INTO bridges VALUES (:agent, :id, :number, :target, 1, :body, :files)",
        id=bridge.id,
        number=number,
        target=bridge.target,
        body=to_text(bridge),
        files=to_text(files),
    )
    return bridge


def bridge_files(tx: Transaction, bridge_id: str) -> dict[str, bytes]:
    text = tx.value("SELECT files FROM bridges WHERE agent = :agent AND id = :id", id=bridge_id)
    return msgspec.json.decode(text, type=dict[str, bytes])


def withdraw_bridge(tx: Transaction, bridge_id: str) -> None:
    """With it go the conversions that no run has taken up yet."""
    tx.execute("UPDATE bridges SET in_use = 0 WHERE agent = :agent AND id = :id", id=bridge_id)
    tx.execute("DELETE FROM readings WHERE agent = :agent AND bridge = :id", id=bridge_id)
    tx.execute("UPDATE rehearsals SET read_until = 0 WHERE agent = :agent")
