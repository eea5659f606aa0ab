"""`backstay init`: drafts a manifest for an agent that already exists, and ships it.

`from_python`, `from_mcp`, `from_openclaw` and `draft_starter` each make a `Draft`. `writing` turns one into files.
"""

import re
from pathlib import Path
from typing import Any

from backstay.core.record import Record

LANGGRAPH_CONFIG = "langgraph.json"
UNKNOWN_MODEL = "unknown"
"""Stands for `model.id` in a draft whose model was not found. Such a draft is not shipped."""
_PROMPT = "You are a careful assistant. Write one note for each request.\n"
_TOOLS = '''\
def write_note(text: str) -> dict:
    """Add a line to notes.txt."""
    with open("notes.txt", "a", encoding="utf-8") as notes:
        notes.write(text + "\\n")
    return {"written": text}
'''
_AGENT = """\
import uuid

import backstay

agent = backstay.connect()

with agent.run(f"hello-{uuid.uuid4()}") as run:
    # Give these to your model, and make the calls that it asks for through run.call.
    print(run.release.id, run.release.model.id, run.release.prompt("system"))
    print(run.call("write_note", {"text": "My first fenced call."}))
"""


class Draft(Record, frozen=True):
    """What `init` has learnt about an agent, before any file is written."""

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
    """Returns the folder's name, with what an agent's name can't hold replaced."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", root.resolve().name).strip("-.")[:128] or "agent"


def draft_starter(root: Path) -> Draft:
    """Drafts the smallest agent that works, for a folder that has none yet."""
    manifest = {
        "agent": agent_name_for(root),
        "model": {"id": "anthropic/claude-sonnet-4-6"},
        "sampling": {"temperature": 0.2, "max_tokens": 1024},
        "prompts": {"system": "system.md"},
        "tools": {"write_note": {"python": "note_tools:write_note"}},
    }
    return Draft(
        manifest,
        {"system.md": _PROMPT, "note_tools.py": _TOOLS, "note_agent.py": _AGENT},
        notes=["This is an example. For an agent that you already have, use `backstay init --from MODULE:AGENT`."],
        change=["python note_agent.py"],
    )
