"""Calls that a release really made, as evidence of how its prompts use its tools."""

from typing import Any

from backstay.store import events
from backstay.store.transaction import Transaction

_LATEST = 200


def latest_arguments(tx: Transaction, release: str, tool: str) -> dict[str, dict[str, Any]]:
    """By intent, as the caller gave them: the tool's successes among the release's latest calls."""
    rows = tx.page(
        """SELECT id FROM (
            SELECT id, tool, outcome, compensates FROM intents WHERE agent = :agent AND release = :release
            ORDER BY id DESC LIMIT :limit
        ) latest WHERE tool = :tool AND outcome = 'SUCCEEDED' AND compensates IS NULL""",
        release=release,
        tool=tool,
        limit=_LATEST,
    )
    firsts = {name: chain[0].payload for name, chain in events.of_subjects(tx, (name for (name,) in rows)).items()}
    return {name: first["args"] for name, first in firsts.items() if first and not first.get("redacted")}
