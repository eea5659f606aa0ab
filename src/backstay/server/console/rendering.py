"""Templates and static files, the headers of every response, and rewording a command's messages for a page."""

import re
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from backstay.client.wire import problem_of
from backstay.core.errors import BackstayError
from backstay.core.wording import duration, plural
from backstay.server.console import browser, text
from backstay.server.console.sessions import ROOT
from backstay.server.console.text import marked
from backstay.server.console.visit import agent_url

_CODE = re.compile("`([^`\n]+)`")
_OPTION = re.compile(r"(?<= )(--[a-z-]{0,30})")
_COMMANDS_WITH_A_FORM = re.compile(
    r"; `backstay (?:accept|runs unblock) [^`]+` accepts that"
    r"| with `backstay runs unblock [^`]+`"
    r"| \(`backstay effects --run [^`]+`\)"
)
"""Clauses that name a command, in messages that are shown beside a form or a link that does the same."""
_FIELDS_FOR_OPTIONS = {
    r"^Add --reason TEXT\.": "Fill it in, and send the form again.",
    r", with --reason TEXT\.": ", and send the form again.",
    r"add --waive (\w+) --reason TEXT": r"waive \1, with a reason",
    r"add --waive (\w+)": r"waive \1",
    r"(?:add )?--in-flight (\w+)": r"choose “\1” for unfinished runs",
    r"(?:add )?--park": "choose “park”",
    r"With --rolling": "With “Rolling” ticked",
    r"add --(free-keys|using R)": r"run the command with --\1",
    r"Give (?:either )?(?:their|the effects') ids,? or --release R\.": "Start from the page of a release or an effect.",
}
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}
_HERE = Path(__file__).parent
_STATIC = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}


def render(request: Request, template: str, values: dict[str, Any], problem: BackstayError | None = None) -> Response:
    """Returns a template as a response. `problem` is shown at its top, and sets its status."""
    session = getattr(request.state, "session", None)
    theme = request.cookies.get(browser.THEME)
    common: dict[str, Any] = {
        "session": session,
        "visit": getattr(request.state, "visit", None),
        "status": None,
        "source": None,
        "live": False,
        "here": browser.page_url(request),
        "query": request.query_params,
        "theme": theme if theme in ("light", "dark") else "auto",
        "notice": None,
        "epoch": None,
        "state": "",
        "about": None,
        "halt": None,
        "undoing": [],
        "problem": problem,
    }
    html = _templates().get_template(template).render(common | values)
    return HTMLResponse(html, problem_of(problem)[0] if problem else 200)


def static_file(name: str) -> Response:
    """Returns the stylesheet, the script or the icon."""
    if name not in _STATIC:
        return Response(status_code=404)
    headers = HEADERS | {"cache-control": "max-age=86400"}
    return Response(_content(name), media_type=_STATIC[name], headers=headers)


@cache
def _content(name: str) -> bytes:
    return (_HERE / "static" / name).read_bytes()


@cache
def _static_url(name: str) -> str:
    return f"{ROOT}/static/{name}?v={sha256(_content(name)).hexdigest()[:12]}"


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        finalize=text.visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= text.FILTERS | {"advice": _advice, "command": _command, "sentence": _sentence}
    environment.filters["without_form_commands"] = partial(_COMMANDS_WITH_A_FORM.sub, "")
    environment.filters |= {"plural": plural, "duration": duration, "number": "{:,}".format}
    environment.globals |= {"root": ROOT, "static": _static_url, "agent_url": agent_url, "nonce": lambda: token_hex(8)}
    return environment


@pass_context
def _command(context: Context, text: str, agent: str | None = None) -> Markup:
    """Shows a command that can be pasted in any folder, by naming `agent` or else the agent of the page."""
    if agent := agent or _agent_of(context):
        text = re.sub(r"^backstay (?!--agent)", f"backstay --agent {agent} ", text)
    # A browser would otherwise break a line between an option's dashes.
    option = Markup('<span class="option">{}</span>')
    parts = (option.format(part) if index % 2 else marked(part) for index, part in enumerate(_OPTION.split(text)))
    return Markup("<code>{}</code>").format(Markup().join(parts))


@pass_context
def _advice(context: Context, text: str | None, agent: str | None = None) -> Markup:
    """Shows a message with its commands whole, and with a form's fields in place of a command's options."""
    parts = _CODE.split(text or "")
    return Markup().join(
        _command(context, part, agent) if index % 2 else marked(_for_a_form(part)) for index, part in enumerate(parts)
    )


@pass_context
def _sentence(context: Context, text: str) -> str:
    """Capitalises the first word, unless it is the agent's name or an id such as r2."""
    word = re.match(r"[a-z]+(?=[ ,])", text)
    return text[0].upper() + text[1:] if word and word[0] != _agent_of(context) else text


def _agent_of(context: Context) -> str | None:
    visit = context.get("visit")
    return visit.backend.agent if visit else None


def _for_a_form(text: str) -> str:
    for option, field in _FIELDS_FOR_OPTIONS.items() if "--" in text else ():
        text = re.sub(option, field, text)
    return text
