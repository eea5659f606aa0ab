"""Prompt templates. They are written as for `str.format`, with only plain names between the braces."""

import re
from collections.abc import Mapping
from functools import lru_cache

from backstay.core.errors import InvalidInput

_PLACEHOLDER = r"\{([^\W\d]\w*)\}"
_TOKEN = re.compile(r"\{\{|\}\}|" + _PLACEHOLDER + r"|[{}]")
_LONE_PLACEHOLDER = re.compile(r"(?<![{$\\/])" + _PLACEHOLDER + r"(?!\})")


@lru_cache(maxsize=64)
def _parse(template: str) -> list[tuple[str, str | None]]:
    """Splits a template into pieces of text, each with the variable that follows it."""
    parts: list[tuple[str, str | None]] = []
    start = 0
    for token in _TOKEN.finditer(template):
        if len(token[0]) == 1:
            line = template.count("\n", 0, token.start()) + 1
            raise InvalidInput(
                f"line {line} of the template has a {token[0]} that is not part of a {{name}}",
                hint="Write {{ and }} for braces that the model should see.",
            )
        parts.append((template[start : token.start()] + ("" if token[1] else token[0][0]), token[1]))
        start = token.end()
    return [*parts, (template[start:], None)]


def template_variables(template: str) -> list[str]:
    """Returns the names that a template uses, sorted. Raises `InvalidInput` for a stray brace."""
    return sorted({name for _, name in _parse(template) if name})


def apparent_variables(text: str) -> list[str]:
    """Returns the names in a plain text that look like a template's variables."""
    return sorted(set(_LONE_PLACEHOLDER.findall(text)))


def fill(template: str, values: Mapping[str, object]) -> str:
    """Puts each value in as text. Braces inside a value are not read."""
    return "".join(text if name is None else text + str(values[name]) for text, name in _parse(template))
