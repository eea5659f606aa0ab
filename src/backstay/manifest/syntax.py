"""YAML or JSON text to a tree of nodes, each with its line."""

import re
from itertools import islice
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer, MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from backstay.core.errors import InvalidInput
from backstay.manifest.limits import MAX_DEPTH, MAX_VALUES
from backstay.manifest.mistakes import error_at

_TAG_PREFIX = "tag:yaml.org,2002:"
# Where JSON is not quite YAML: tabs between tokens, and characters that YAML refuses or breaks lines at.
_JSON_AS_YAML = {9: " "} | {c: f"\\u{c:04x}" for c in (*range(0x7F, 0xA0), 0x2028, 0x2029, 0xFFFE, 0xFFFF)}
# It may take in too much, since the composer counts what this hides.
_TEXT = re.compile(
    r"""(?<![^\s\[{,:]) (?:
      "(?:[^"\\]++|\\[\s\S])*+"? | '(?:[^']++|'')*+'?  # in quotes
    | [|>][-+0-9]*+\n++([ ]++).*+(?:\n++\1.*+)*+       # a block
    )""",
    re.VERBOSE,
)
_SIGN_OF_A_VALUE = re.compile(
    r"""(?=:\s|(?<="):) | :\s | (?<="):   # a key, and then its value
    | (?<!\S)[-?]\s | \[(?!\])           # an item of a list
    | ,(?![^,:\[\]{}]*+:(?:\s|(?<=":)))  # a later item, unless it is a key
    """,
    re.VERBOSE,
)


class _TooManyValues(Exception):
    pass


class _CountingComposer(Composer):
    """Stops at the limit, in a text that has fewer signs than values."""

    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise _TooManyValues
        return super().compose_node(parent, index)


def _kind_of(node: Node) -> str:
    """Such as `str`, `int` or `map`."""
    return str(node.tag).removeprefix(_TAG_PREFIX)


def _line_of_node(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _parse(path: Path, text: str) -> Node:
    if path.suffix == ".json":
        text = text.translate(_JSON_AS_YAML)
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _CountingComposer
    yaml.max_depth = MAX_DEPTH
    yaml.composer.warn_double_anchors = False
    try:
        # Counted by their punctuation first, since parsing that many takes seconds.
        if _has_too_many_signs(text) and _has_too_many_signs(_TEXT.sub('""', text)):
            raise _TooManyValues
        root: Node | None = yaml.compose(text)
    except _TooManyValues:
        raise InvalidInput(f"{path} holds more than {MAX_VALUES:,} values") from None
    except MaxDepthExceededError as error:
        raise error_at(path, error.problem_mark.line + 1, f"nested deeper than {MAX_DEPTH} levels") from None
    except MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise error_at(path, line, f"the character U+{error.character:04X} is not allowed") from None
    except (AssertionError, ValueError, OverflowError) as error:
        # ruamel's answer to an unknown %YAML version, or to an escape beyond Unicode.
        raise InvalidInput(f"{path} is not valid YAML: {error}") from None
    return root or ScalarNode(_TAG_PREFIX + "null", "")


def _has_too_many_signs(text: str) -> bool:
    return any(islice(_SIGN_OF_A_VALUE.finditer(text), MAX_VALUES, None))


def _syntax_error(path: Path, text: str, error: MarkedYAMLError) -> InvalidInput:
    line = (error.problem_mark or error.context_mark).line + 1
    problem = ", ".join(part for part in (error.context, error.problem) if part)
    if error.context_mark and error.context_mark.line + 1 != line:
        problem += f" (it starts on line {error.context_mark.line + 1})"
    hint = "Indent with spaces, and put quotes round text that holds ': ' or starts with *, {, [, @ or %."
    if "\xa0" in text:
        where = text.count("\n", 0, text.index("\xa0")) + 1
        hint = f"Line {where} holds a no-break space, which YAML doesn't take for a space."
    return error_at(path, line, problem, hint)
