"""Recognises the release's writes in code that is not served the release, such as an agent that a tool runs."""

from collections.abc import Callable
from typing import Any

from backstay.integrations.chats.chat import Chat
from backstay.manifest.frameworks import code_of


def write_named(chat: Chat, name: str, function: Callable[..., Any] | None) -> str | None:
    """Returns the release's name for the write that has this name or runs this function."""
    if chat.is_write(name):
        return name
    spec, loader = chat.release.spec, chat.worker.attester.loader
    writes = (each for each, tool in spec.tools.items() if function and tool.python and tool.effect == "write")
    return next(
        (each for each in writes if function and code_of(loader.tool(spec, each).function) == code_of(function)), None
    )
