"""Backstay's messages, which are written for a terminal, reworded for a page."""

import re

from jinja2 import pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from backstay.server.console.text import marked

_CODE = re.compile("`([^`\n]+)`")
_FIELDS_FOR_OPTIONS = {
    r"^Add --reason TEXT\.": "Fill it in, and send the form again.",
    r", with --reason TEXT\.": ", and send the form again.",
    r"add --waive (\w+) --reason TEXT": r"waive \1, with a reason",
    r"add --waive (\w+)": r"waive \1",
    r"(?:add )?--in-flight (\w+)": r"choose “\1” for unfinished runs",
    r"(?:add )?--park": "choose “park”",
    r"With --rolling": "If it is rolling",
    r"Give (?:either )?(?:their|the effects') ids,? or --release R\.": "Start from the page of a release or an effect.",
}


@pass_context
def command(context: Context, text: str) -> Markup:
    """Shows a command that can be pasted in any folder: it names the agent of the page."""
    if visit := context.get("visit"):
        text = re.sub(r"^backstay (?!--agent)", f"backstay --agent {visit.backend.agent} ", text)
    return Markup("<code>{}</code>").format(marked(text))


@pass_context
def advice(context: Context, text: str | None) -> Markup:
    """Shows a message with its commands whole, and with a form's fields in place of a command's options."""
    parts = _CODE.split(text or "")
    return Markup().join(
        command(context, part) if index % 2 else marked(_for_a_form(part)) for index, part in enumerate(parts)
    )


def _for_a_form(text: str) -> str:
    for option, field in _FIELDS_FOR_OPTIONS.items() if "--" in text else ():
        text = re.sub(option, field, text)
    return text
