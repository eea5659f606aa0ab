"""The smallest agent that works, for a folder that has none yet."""

from pathlib import Path

from backstay.integrations.adoption.draft import Draft, agent_name_for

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


def draft_starter(root: Path) -> Draft:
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
