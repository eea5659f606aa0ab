"""Showing text that a model may have written: as text, and with nothing in it that the eye would miss."""

import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
from markupsafe import Markup, escape

from backstay.core.values import to_text

# Python calls these printable, but they draw nothing: joiners, fillers, a blank, and variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U000e0100-\U000e01ef]"
)
_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*+")')
_LONGEST_LAID_OUT = 100_000
"""Indenting can make deep JSON a hundred times longer."""
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def _hidden_in(text: str) -> set[str]:
    """Control and format characters, those that turn text around, and spaces that are not the plain one."""
    if text.isascii() and text.isprintable():
        return set()
    return {each for each in set(text) - {"\n", "\t"} if not each.isprintable() or _BLANK.match(each)}


def _replace_hidden(text: str, show: Callable[[str], str]) -> str:
    hidden = _hidden_in(text)
    return text.translate({ord(each): show(each) for each in hidden}) if hidden else text


def _code_point(character: str) -> str:
    return f"\u27e6U+{ord(character):04X}\u27e7"


def visible(value: Any) -> Any:
    """Every value that a template prints comes through here, and is then escaped."""
    if isinstance(value, Markup | int | float):
        return value
    return "" if value is None else _replace_hidden(str(value), _code_point)


def marked(text: str) -> Markup:
    """Like `visible`, with each hidden character picked out."""
    return Markup(_replace_hidden(str(escape(text)), lambda each: f'<mark class="unseen">{_code_point(each)}</mark>'))


def exact(value: Any) -> Markup:
    """All of a JSON value. Each string is isolated, so that right-to-left letters can't reorder its neighbours."""
    text = to_text(value)
    if len(text) > _LONGEST_LAID_OUT:
        return marked(text)
    parts = _JSON_STRING.split(msgspec.json.format(text, indent=2))
    shown = [parts[0]]
    for string, after in zip(parts[1::2], parts[2::2], strict=True):
        kind = "key" if after.startswith(":") else "string"
        shown += Markup('<span class="{}">{}</span>').format(kind, marked(string)), after
    return Markup().join(shown)


def oddities(value: Any) -> str | None:
    """What an approver should know before trusting their eyes."""
    text = to_text(value)
    if _hidden_in(text):
        return "These arguments hold characters that draw nothing or reorder text. Each is shown by its code point."
    if not text.isascii():
        return "These arguments hold characters outside ASCII, which can look like others. Check names and addresses."
    return None


def brief(value: Any, length: int = 120) -> str:
    text = value if isinstance(value, str) else to_text(value)
    return text if len(text) <= length else text[: length - 1] + "…"


def summary(facts: dict[str, Any]) -> str:
    """Evidence, in one line."""

    def words(name: str, value: Any) -> str:
        name = name.replace("_", " ")
        if isinstance(value, int):
            return name if value is True else f"{value:,} {name}"
        return f"{name}: {brief(', '.join(map(brief, value)) if isinstance(value, list) else value)}"

    return " · ".join(words(name, value) for name, value in facts.items() if value)


def advice(text: str | None) -> Markup:
    """Backstay's own hints, which put commands in backticks."""
    parts = (text or "").split("`")
    return Markup().join(
        Markup("<code>{}</code>").format(marked(part)) if index % 2 else marked(part)
        for index, part in enumerate(parts)
    )


def sentence(text: str) -> str:
    """A capital for a plain first word; an id such as r2 stays as it is."""
    return text[0].upper() + text[1:] if re.match(r"[a-z]+[ ,]", text) else text


def clock(at: float) -> Markup:
    moment = datetime.fromtimestamp(at, UTC)
    return _time(moment, f"{moment:%b} {moment.day}, {moment:%H:%M:%S}")


def ago(at: float) -> Markup:
    seconds = time.time() - at
    words = next((f"{seconds // size:.0f} {unit} ago" for size, unit in _UNITS if seconds >= size), "just now")
    return _time(datetime.fromtimestamp(at, UTC), words)


def _time(moment: datetime, words: str) -> Markup:
    template = Markup('<time datetime="{}" title="{}">{}</time>')
    return template.format(moment.isoformat(timespec="seconds"), f"{moment:%Y-%m-%d %H:%M:%S} UTC", words)


FILTERS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (marked, exact, oddities, brief, summary, advice, sentence, clock, ago)
}
