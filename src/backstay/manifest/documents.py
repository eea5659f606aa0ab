"""The one reader of YAML and JSON files. A mistake names the file, the line and the key."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import inspect as types
from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer, MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from backstay.core.errors import InvalidInput
from backstay.core.values import MIB
from backstay.manifest.reading import (
    MAX_DEPTH,
    MAX_DOCUMENT_BYTES,
    MAX_EXPANDED_TEXT,
    MAX_VALUES,
    Keys,
    Mistake,
    error_at,
    read_text,
    suggest,
)

_TAG_PREFIX = "tag:yaml.org,2002:"
# Where JSON is not quite YAML: tabs between tokens, and characters that YAML refuses or breaks lines at.
_JSON_AS_YAML = {9: " "} | {c: f"\\u{c:04x}" for c in (*range(0x7F, 0xA0), 0x2028, 0x2029, 0xFFFE, 0xFFFF)}
# Text in quotes or in a block. It may match too much, since the composer still counts any values that it hides.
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

T = TypeVar("T")

_PLAIN_TAGS = {"map", "seq", "str", "int", "float", "bool", "null", "timestamp", "merge", "value"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_ANY = types.AnyType()
_LISTS = (types.ListType, types.VarTupleType)
_MAPPINGS = (types.DictType, types.StructType)
_WANTED: dict[type[types.Type], str] = {
    types.StrType: "text",
    types.IntType: "a whole number",
    types.FloatType: "a number",
    types.BoolType: "true or false",
    **dict.fromkeys(_LISTS, "a list"),
    **dict.fromkeys(_MAPPINGS, "a mapping of keys to values"),
}
_type_info: Callable[[Any], types.Type] = cache(types.type_info)


@dataclass(frozen=True)
class Document(Generic[T]):
    """A file that was read as a record, with the line of each key."""

    path: Path
    text: str
    value: T
    lines: dict[Keys, int]

    def line_of(self, keys: Keys) -> int:
        """Returns the line of a key, or of the nearest one above it that the file has."""
        return _line_of(self.lines, keys)


def read_document(path: Path, record: type[T]) -> T:
    """Reads a YAML or JSON file as a record of this type."""
    return load_document(path, record).value


def load_document(path: Path, record: type[T], *, partial: bool = False) -> Document[T]:
    """Reads a file as a record, with the line of each key for later checks. `partial` ignores unknown keys."""
    text = read_text(path, MAX_DOCUMENT_BYTES)
    root = _parse(path, text)
    reader = _Reader(partial)
    with locating(path, reader.lines):
        data = reader.read(root, _type_info(record), ())
        try:
            return Document(path, text, msgspec.convert(data, record), reader.lines)
        except msgspec.ValidationError as error:
            raise Mistake((), str(error)) from None


@contextmanager
def locating(path: Path, lines: dict[Keys, int]) -> Iterator[None]:
    """Adds the file and the line to a `Mistake` that is raised in the block."""
    try:
        yield
    except Mistake as mistake:
        raise error_at(path, _line_of(lines, mistake.keys), mistake.message, mistake.hint, mistake.keys) from None


def _line_of(lines: dict[Keys, int], keys: Keys) -> int:
    while keys and keys not in lines:
        keys = keys[:-1]
    return lines.get(keys, 1)


class _TooManyValues(Exception):
    pass


class _CountingComposer(Composer):
    """Stops at the limit on values, in a text whose punctuation did not show that it has too many."""

    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise _TooManyValues
        return super().compose_node(parent, index)


def _kind_of(node: Node) -> str:
    """Returns a node's YAML type, such as `str`, `int` or `map`."""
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


class _Reader:
    """Turns nodes into JSON data, led by the wanted type: so `python: 3.10` stays "3.10"."""

    def __init__(self, partial: bool) -> None:
        self.lines: dict[Keys, int] = {}
        self._partial = partial
        self._values = 0
        self._characters = 0

    def read(self, node: Node, wanted: types.Type, keys: Keys) -> Any:
        self._count(node, keys, len(keys))
        if _kind_of(node) not in _PLAIN_TAGS:
            raise Mistake(keys, f"the tag {node.tag} is not supported", hint="Put the value in quotes.")
        options = wanted.types if isinstance(wanted, types.UnionType) else (wanted,)
        if _kind_of(node) == "null" and isinstance(node, ScalarNode) and types.NoneType() in options:
            return None
        for option in options:
            value = self._read_as(node, option, keys)
            if value is not msgspec.UNSET:
                return value
        raise _wrong_type(node, options, keys)

    def _count(self, node: Node, keys: Keys, depth: int) -> None:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if self._characters > MAX_EXPANDED_TEXT:
            raise Mistake(keys[:1], f"the file holds more than {MAX_EXPANDED_TEXT // MIB} MiB, with aliases expanded")
        if self._values > MAX_VALUES:
            raise Mistake(keys[:1], f"the file holds more than {MAX_VALUES:,} values, with aliases expanded")
        if depth > MAX_DEPTH:
            raise Mistake(keys[:3], f"nested deeper than {MAX_DEPTH} levels, with aliases expanded")

    def _read_as(self, node: Node, wanted: types.Type, keys: Keys) -> Any:
        anything = isinstance(wanted, types.AnyType)
        if isinstance(node, MappingNode):
            if isinstance(wanted, types.StructType):
                return self._record(self._entries(node, keys), wanted, keys)
            if anything or isinstance(wanted, types.DictType):
                inner = getattr(wanted, "value_type", _ANY)
                entries = self._entries(node, keys)
                return {key: self.read(item, inner, (*keys, key)) for key, item in entries.items()}
        elif isinstance(node, SequenceNode):
            if anything or isinstance(wanted, _LISTS):
                inner = getattr(wanted, "item_type", _ANY)
                for index, item in enumerate(node.value):
                    self.lines[*keys, index] = _line_of_node(item)
                return [self.read(item, inner, (*keys, index)) for index, item in enumerate(node.value)]
        elif _kind_of(node) == "null" and isinstance(wanted, types.StructType):
            return self._record({}, wanted, keys)
        else:
            return _scalar(node, wanted, keys)
        return msgspec.UNSET

    def _entries(self, node: MappingNode, keys: Keys, merges: int = 0) -> dict[str, Node]:
        own: dict[str, tuple[int, Node]] = {}
        sources: list[dict[str, Node]] = []
        for key_node, item in node.value:
            self._count(key_node, keys, merges)
            if not isinstance(key_node, ScalarNode):
                raise Mistake(keys, "a key must be text", hint="Put quotes round text that holds braces.")
            key, line = _text(key_node, keys), _line_of_node(key_node)
            if _kind_of(key_node) == "merge":
                for source in item.value if isinstance(item, SequenceNode) else [item]:
                    if not isinstance(source, MappingNode):
                        raise Mistake(keys, "<< takes a mapping, or a list of mappings")
                    self._count(source, keys, merges)
                    sources.append(self._entries(source, keys, merges + 1))
            elif key in own:
                self.lines[*keys, key] = line
                raise Mistake((*keys, key), f"duplicate key, first given on line {own[key][0]}")
            else:
                own[key] = line, item
        self.lines.update({(*keys, key): line for key, (line, _) in own.items()})
        # Of two merged mappings, the earlier wins.
        merged = {key: item for entries in reversed(sources) for key, item in entries.items()}
        return merged | {key: item for key, (_, item) in own.items()}

    def _record(self, entries: dict[str, Node], wanted: types.StructType, keys: Keys) -> dict[str, Any]:
        fields = {field.encode_name: field for field in wanted.fields}
        for key in entries:
            if key not in fields and not self._partial:
                raise Mistake((*keys, key), "unknown key", hint=suggest(key, fields))
        data: dict[str, Any] = {}
        for key, field in fields.items():
            node = entries.get(key)
            if node is None:
                if field.required:
                    raise Mistake(keys, f"the key {key} is required")
            elif _kind_of(node) == "null" and isinstance(field.type, (*_LISTS, types.DictType)):
                data[key] = {} if isinstance(field.type, types.DictType) else []
            else:
                data[key] = self.read(node, field.type, (*keys, key))
        return data


def _scalar(node: Node, wanted: types.Type, keys: Keys) -> Any:
    kind, text = _kind_of(node), _text(node, keys)
    if kind == "null":
        return None if isinstance(wanted, types.AnyType) else msgspec.UNSET
    if isinstance(wanted, types.IntType | types.FloatType) and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text):
        kind = "float" if "." in text else "int"  # It may be in quotes.
    match wanted:
        case types.StrType():
            return text
        case types.BoolType():
            return _TRUTH.get(text.lower(), msgspec.UNSET)
        case types.LiteralType():
            return next((value for value in wanted.values if str(value) == text), msgspec.UNSET)
        case types.AnyType() if kind not in ("int", "float"):
            return _TRUTH.get(text.lower(), text) if kind == "bool" else text
        case types.AnyType() | types.FloatType() if kind in ("int", "float"):
            return _number(kind, text, keys)
        case types.IntType() if kind in ("int", "float"):
            number = _number(kind, text, keys)
            return int(number) if number == int(number) else msgspec.UNSET
    return msgspec.UNSET


def _number(kind: str, text: str, keys: Keys) -> float:
    try:
        number = float(text) if kind == "float" else int(text, 0 if re.match("[-+]?0[xob]", text) else 10)
        if math.isfinite(number):
            return number
    except (ValueError, OverflowError):
        pass
    raise Mistake(keys, f"{text[:40]} is not a finite number")


def _text(node: Node, keys: Keys) -> str:
    text: str = node.value
    try:
        # JSON spells an emoji as two escapes, which ruamel leaves apart.
        return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise Mistake(keys, "the text holds half of a surrogate pair") from None


def _wrong_type(node: Node, options: tuple[types.Type, ...], keys: Keys) -> Mistake:
    # The value itself is left out, since it may be a secret in the wrong place.
    for option in options:
        if isinstance(option, types.LiteralType):
            choices = [str(value) for value in option.values]
            near = suggest(node.value, choices) if isinstance(node, ScalarNode) else None
            return Mistake(keys, f"expected one of {', '.join(choices)}", hint=near)
    wanted = " or ".join(_WANTED[type(option)] for option in options if type(option) in _WANTED)
    names = {"map": "a mapping", "seq": "a list", "null": "nothing", "int": "a number", "float": "a number"}
    found = names.get(_kind_of(node), "true or false" if _kind_of(node) == "bool" else "text")
    hint = None
    if wanted == "a list":
        hint = "Write it as [first, second]."
    elif wanted == "text" and not isinstance(node, ScalarNode):
        hint = "Put quotes round text that starts with { or [."
    return Mistake(keys, f"expected {wanted}, found {found}", hint=hint)
