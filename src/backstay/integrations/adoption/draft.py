"""What `backstay init` learns from an agent that already exists."""

import re
from pathlib import Path
from typing import Any

from backstay.core.record import Record

UNKNOWN_MODEL = "unknown"
"""Stands for `model.id` in a draft whose model was not found. Such a draft is not shipped."""


class Draft(Record, frozen=True):
    manifest: dict[str, Any]
    """The content of `backstay.yaml`."""
    files: dict[str, str] = {}
    """Prompts and schemas to write beside it, by path."""
    proposed_reads: list[str] = []
    """Tools with a read-only hint. They stay writes until the user says otherwise."""
    unfenced: dict[str, str] = {}
    """Tools that can't be fenced, and why."""
    notes: list[str] = []
    change: list[str] = []
    """How to make the first call, once there is a release."""
    edits: dict[str, list[str]] = {}
    """The lines that the user has yet to change, by file. A release that held such a file would be outdated at once."""
    context_fields: dict[str, list[str]] = {}
    """By tool, the fields of the context that its framework gives it."""


def agent_name_for(root: Path) -> str:
    """The folder's name, as far as an agent's name can spell it."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", root.resolve().name).strip("-.")[:128] or "agent"
