"""Parses the regular part of ECMA-262 patterns. Whatever engines may read differently is refused."""

import re
from functools import lru_cache
from typing import NamedTuple

Ranges = tuple[tuple[int, int], ...]
LAST_CHARACTER = 0x10FFFF


class Unsupported(Exception):
    """The message names what the pattern uses."""


class Chars(NamedTuple):
    ranges: Ranges


class Anchor(NamedTuple):
    at_start: bool


class Repetition(NamedTuple):
    body: "Piece"
    least: int
    most: int | None


class Lookahead(NamedTuple):
    body: "Alternation"
    wanted: bool


class Alternation(NamedTuple):
    sequences: tuple[tuple["Piece", ...], ...]


Piece = Chars | Anchor | Repetition | Lookahead | Alternation


def _ranges(*spans: str) -> Ranges:
    return tuple((ord(span[0]), ord(span[-1])) for span in spans)


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for first, last in sorted(ranges):
        gaps.append((start, first - 1))
        start = max(start, last + 1)
    return tuple((first, last) for first, last in [*gaps, (start, LAST_CHARACTER)] if first <= last)


_CLASSES = {
    "d": _ranges("09"),
    "w": _ranges("09", "AZ", "_", "az"),
    "s": _ranges("\t\r", "\u2000\u200a", *" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"),
}
_CLASSES |= {name.upper(): _complement(ranges) for name, ranges in _CLASSES.items()}
_CLASSES |= {name: _ranges(character) for name, character in zip("tnvfr", "\t\n\v\f\r", strict=True)}
_DOT = _complement(_ranges(*"\n\r\u2028\u2029"))
ANY_CHARACTER = Chars(((0, LAST_CHARACTER),))

_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]+)(,([0-9]*))?\})\??")
_GROUP = re.compile(r"\((?:\?(?:([=!])|:|P?<\w+>)|(?!\?))")
_CODE = re.compile(r"x([0-9a-fA-F]{2})|u(?![dD][89a-fA-F])([0-9a-fA-F]{4})")
_SET_OPERATOR = re.compile(r"&&|~~|--|\[[:^]")


@lru_cache(maxsize=512)
def parse(text: str) -> Alternation:
    parser = _Parser(text)
    choice = parser.choice()
    if parser.at < len(text):
        raise Unsupported("an unmatched bracket")
    return choice


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def choice(self) -> Alternation:
        sequences: list[list[Piece]] = [[]]
        while self.at < len(self.text) and self.text[self.at] != ")":
            if self._take("|"):
                sequences.append([])
            else:
                sequences[-1].append(self._repeated(self._piece()))
        return Alternation(tuple(map(tuple, sequences)))

    def _repeated(self, piece: Piece) -> Piece:
        if not (found := self._match(_QUANTIFIER)):
            return piece
        sign, least, comma, most = found.groups()
        if sign:
            return Repetition(piece, int(sign == "+"), 1 if sign == "?" else None)
        return Repetition(piece, int(least), int(most or least) if most or not comma else None)

    def _piece(self) -> Piece:
        if group := self._match(_GROUP):
            body = self.choice()
            self._next()
            return Lookahead(body, group[1] == "=") if group[1] else body
        match character := self._next():
            case "^" | "$":
                return Anchor(character == "^")
            case ".":
                return Chars(_DOT)
            case "[":
                return Chars(self._set())
            case "\\":
                return Chars(self._escape())
            case "(":
                raise Unsupported("a lookbehind or a flag")
            case "*" | "+" | "?" | "{":
                raise Unsupported(f"{character} where it repeats nothing")
        return Chars(_ranges(character))

    def _set(self) -> Ranges:
        negated, start = self._take("^"), self.at
        ranges: list[tuple[int, int]] = []
        while not self._take("]"):
            member = self._member()
            if not self.text.startswith("-]", self.at) and self._take("-"):
                ends = member + self._member()
                if len(ends) != 2 or any(first != last for first, last in ends):
                    raise Unsupported("a class as the end of a range")
                member = ((ends[0][0], ends[1][0]),)
            ranges += member
        if not ranges or _SET_OPERATOR.search(self.text, start, self.at):
            raise Unsupported("a character class that engines read differently")
        return _complement(tuple(ranges)) if negated else tuple(ranges)

    def _member(self) -> Ranges:
        character = self._next()
        return self._escape() if character == "\\" else _ranges(character)

    def _escape(self) -> Ranges:
        if code := self._match(_CODE):
            return _ranges(chr(int(code[1] or code[2], 16)))
        character = self._next()
        if character in _CLASSES:
            return _CLASSES[character]
        if character.isalnum() or character in "<>":
            raise Unsupported(f"\\{character}")
        return _ranges(character)

    def _next(self) -> str:
        if self.at == len(self.text):
            raise Unsupported("an unmatched bracket")
        self.at += 1
        return self.text[self.at - 1]

    def _take(self, expected: str) -> bool:
        found = self.text.startswith(expected, self.at)
        self.at += found
        return found

    def _match(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if found := token.match(self.text, self.at):
            self.at = found.end()
        return found
