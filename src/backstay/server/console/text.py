"""Template filters that show untrusted text as text, and reveal any character that a reader would miss."""

import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
from markupsafe import Markup, escape

from backstay.core.values import decode, to_text

# Python calls these printable, but they draw nothing: joiners, fillers, a blank, and variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U000e0100-\U000e01ef]"
)
_EMOJI = "\u00a9\u00ae\u203c-\u2bff\u3030\u303d\u3297\u3299\U0001f000-\U0001faff"
_JOINING = "\u0600-\u0dff"
"""Arabic, Persian and the Indic scripts, which are spelt with joiners."""
_UK_FLAGS = ("".join(chr(0xE0000 + ord(letter)) for letter in name) for name in ("gbeng", "gbsct", "gbwls"))
_ORDINARY = re.compile(
    f"""(
        (?<=[{_JOINING}]) [\u200c\u200d] (?![\u200c\u200d!-~])
        | (?<=[{_EMOJI}\ufe0f]) \u200d (?=[{_EMOJI}])
        | (?<=[{_EMOJI}]) [\ufe0e\ufe0f]
        | (?<=[0-9#*]) \ufe0f (?=\u20e3)
        | (?<=\U0001f3f4) (?:{"|".join(_UK_FLAGS)}) \U000e007f
        | (?<=[\u3400-\u9fff]) [\U000e0100-\U000e01ef]
        | [\u00a0\u202f\u3000\U0001f000-\U0001faff]
        | \\r (?=\\n)
    )""",
    re.VERBOSE,
)
"""Unprintable characters, in the places where ordinary writing has them. Python doesn't know the newest emoji."""
# Greek, Cyrillic, Armenian, Cherokee, full-width and mathematical letters, less the mu and omega of units.
_LIKE_LATIN = "\u0370-\u03a8\u03aa-\u03bb\u03bd-\u058f\u13a0-\u13ff\uff21-\uff3a\uff41-\uff5a\U0001d400-\U0001d7ff"
_MIXED_WORD = re.compile(f"[A-Za-z][{_LIKE_LATIN}]|[{_LIKE_LATIN}][A-Za-z]")
_IN_ADDRESS = f"[-.0-9A-Za-z_\u00c0-\u02af\u1e00-\u1eff{_LIKE_LATIN}]"
_ADDRESS = re.compile(f"(?<!{_IN_ADDRESS}){_IN_ADDRESS}*+(?:@|://){_IN_ADDRESS}++")
_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*+")')
_LONGEST_LAID_OUT = 100_000
"""Indenting can make deep JSON a hundred times longer."""
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def _replace_hidden(text: str, show: Callable[[str], str]) -> str:
    """Replaces control and format characters, those that turn text around, and spaces that are hard to see."""
    if text.isascii() and text.isprintable():
        return text
    hidden = {
        ord(each): show(each) for each in set(text) - {"\n", "\t"} if not each.isprintable() or _BLANK.match(each)
    }
    if not hidden:
        return text
    return "".join(part if index % 2 else part.translate(hidden) for index, part in enumerate(_ORDINARY.split(text)))


def _code_point(character: str) -> str:
    return f"\u27e6U+{ord(character):04X}\u27e7"


def visible(value: Any) -> Any:
    """Replaces hidden characters by their code points. Every value that a template prints comes through here."""
    if isinstance(value, Markup | int | float):
        return value
    return "" if value is None else _replace_hidden(str(value), _code_point)


def marked(text: str) -> Markup:
    """Returns escaped text in which each hidden character is a highlighted code point."""
    return Markup(_replace_hidden(str(escape(text)), lambda each: f'<mark class="unseen">{_code_point(each)}</mark>'))


def verbatim(text: str) -> Markup:
    """Escapes text and changes nothing else, for a field whose value must come back as it was."""
    return escape(text)


def exact(value: Any) -> Markup:
    """Shows all of a JSON value. Each string is isolated, so that right-to-left text can't reorder its neighbours."""
    text = to_text(value)
    if len(text) > _LONGEST_LAID_OUT:
        return marked(text)
    parts = _JSON_STRING.split(msgspec.json.format(text, indent=2))
    shown = [parts[0]]
    for string, after in zip(parts[1::2], parts[2::2], strict=True):
        if after.startswith(":") or "\n" not in (content := decode(string)):
            kind = "key" if after.startswith(":") else "string"
            shown += Markup('<span class="{}">"<bdi>{}</bdi>"</span>').format(kind, marked(string[1:-1])), after
        else:
            # Its lines are in a box, so that they can't pass for more arguments.
            block = Markup('<span class="string block">{}</span>').format(marked(content))
            shown += block, after.removeprefix(",").removeprefix("\n")
    return Markup().join(shown)


def deception_warning(value: Any) -> str | None:
    """Returns a sentence about what in the arguments could deceive a reader, or None."""
    text = "\n".join(decode(string) for string in _JSON_STRING.findall(to_text(value)))
    if visible(text) != text:
        return "These arguments hold characters that draw nothing or reorder text. Each is shown by its code point."
    if text.isascii():
        return None
    if mixed := _MIXED_WORD.search(text):
        word = text[: mixed.end()].rsplit(maxsplit=1)[-1][-30:-1] + text[mixed.end() - 1 :].split(maxsplit=1)[0]
        return f"“{brief(word, 60)}” mixes Latin letters with others that can look the same."
    if odd := next((address for address in _ADDRESS.findall(text) if not address.isascii()), None):
        return f"The address “{brief(odd, 60)}” holds letters outside ASCII, which can look like others."
    return None


def outline(value: Any, length: int = 200) -> Markup:
    """Shows the start of a JSON value on one line. Each string is isolated, as in `exact`."""
    shown: list[str] = []
    for index, part in enumerate(_JSON_STRING.split(to_text(value))):
        text = brief(" ↵ ".join(decode(part).split("\n")).replace("\r ↵", " ↵") if index % 2 else part, length)
        shown.append(Markup('"<bdi>{}</bdi>"').format(marked(text)) if index % 2 else text)
        if (length := length - len(text)) <= 1:
            break
    return Markup().join(shown)


def brief(value: Any, length: int = 120) -> str:
    """Returns a text, or a value's JSON, cut to `length` characters."""
    text = value if isinstance(value, str) else to_text(value)
    return text if len(text) <= length else text[: length - 1] + "…"


def summary(facts: dict[str, Any]) -> str:
    """Returns an evidence record's summary as one line."""

    def words(name: str, value: Any) -> str:
        name = name.replace("_", " ")
        if isinstance(value, int):
            return name if value is True else f"{value:,} {name}"
        return f"{name}: {brief(', '.join(map(brief, value)) if isinstance(value, list) else value)}"

    return " · ".join(words(name, value) for name, value in facts.items() if value and name != "imported")


def clock(at: float) -> Markup:
    """Shows a time as a date and time in UTC."""
    moment = datetime.fromtimestamp(at, UTC)
    return _time(moment, f"{moment:%b} {moment.day}, {moment:%H:%M:%S}")


def ago(at: float) -> Markup:
    """Shows a time as how long ago it was."""
    seconds = time.time() - at
    words = next((f"{seconds // size:.0f} {unit} ago" for size, unit in _UNITS if seconds >= size), "just now")
    return _time(datetime.fromtimestamp(at, UTC), words)


def _time(moment: datetime, words: str) -> Markup:
    template = Markup('<time datetime="{}" title="{}">{}</time>')
    return template.format(moment.isoformat(timespec="seconds"), f"{moment:%Y-%m-%d %H:%M:%S} UTC", words)


FILTERS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (marked, verbatim, exact, deception_warning, brief, outline, summary, clock, ago)
}
