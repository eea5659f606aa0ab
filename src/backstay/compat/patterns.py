"""Parses the regular part of ECMA-262 patterns, and finds a shortest string that matches some and not others.

The parser refuses whatever engines may read differently.
"""

import re
import string
from collections.abc import Iterable
from functools import lru_cache
from itertools import count, pairwise
from typing import Any, NamedTuple

from backstay.compat.logic import StepBudget

Ranges = tuple[tuple[int, int], ...]
_LAST_CHARACTER = 0x10FFFF


class Unsupported(Exception):
    """A pattern can't be compared. The message names what it uses."""


class Chars(NamedTuple):
    """One character from any of these ranges of code points."""

    ranges: Ranges


class Anchor(NamedTuple):
    """`^` or `$`."""

    at_start: bool


class Repetition(NamedTuple):
    """A piece that is repeated from `least` to `most` times, or without limit."""

    body: "Piece"
    least: int
    most: int | None


class Lookahead(NamedTuple):
    """`(?=...)` or, if it is not `wanted`, `(?!...)`."""

    body: "Alternation"
    wanted: bool


class Alternation(NamedTuple):
    """Sequences of pieces, of which any one may match."""

    sequences: tuple[tuple["Piece", ...], ...]


Piece = Chars | Anchor | Repetition | Lookahead | Alternation


def _ranges(*spans: str) -> Ranges:
    return tuple((ord(span[0]), ord(span[-1])) for span in spans)


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for first, last in sorted(ranges):
        gaps.append((start, first - 1))
        start = max(start, last + 1)
    return tuple((first, last) for first, last in [*gaps, (start, _LAST_CHARACTER)] if first <= last)


_CLASSES = {
    "d": _ranges("09"),
    "w": _ranges("09", "AZ", "_", "az"),
    "s": _ranges("\t\r", "\u2000\u200a", *" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"),
}
_CLASSES |= {name.upper(): _complement(ranges) for name, ranges in _CLASSES.items()}
_CLASSES |= {name: _ranges(character) for name, character in zip("tnvfr", "\t\n\v\f\r", strict=True)}
_DOT = _complement(_ranges(*"\n\r\u2028\u2029"))
_ANY_CHARACTER = Chars(((0, _LAST_CHARACTER),))

_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]+)(,([0-9]*))?\})\??")
_GROUP = re.compile(r"\((?:\?(?:([=!])|:|P?<\w+>)|(?!\?))")
_CODE = re.compile(r"x([0-9a-fA-F]{2})|u(?![dD][89a-fA-F])([0-9a-fA-F]{4})")
_SET_OPERATOR = re.compile(r"&&|~~|--|\[[:^]")


@lru_cache(maxsize=512)
def parse(text: str) -> Alternation:
    """Returns a pattern's syntax tree, or raises `Unsupported`."""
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


_NONE, _ALL, _END = 0, 1, 2
_NO_CHARACTER = -1  # The derivative by this is _ALL if the text may end here, else _NONE.
_SURROGATES = (0xD800, 0xDFFF)
_READABLE = [ord(c) for c in "x" + string.ascii_letters + string.digits + string.punctuation + " "]

_Layer = dict[int, tuple[int, int]]  # Each state, with the state and the character that led to it.


class Automaton:
    """The strings that meet some requirements, explored by taking derivatives.

    A state stands for the set of texts that may still follow. States are numbers, and equal terms share one.
    """

    def __init__(self, budget: StepBudget) -> None:
        self._budget = budget
        self._terms: list[tuple[Any, ...]] = [("none",), ("all",), ("end",)]
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._derived: dict[tuple[int, int, bool], int] = {}
        self._sets: set[Ranges] = set()
        self._state = _ALL

    def require(self, pattern: Alternation, wanted: bool) -> None:
        """Keeps only the strings that match a pattern or, if it is not `wanted`, those that don't."""
        found = self._then(pattern, _ALL)
        if not all(sequence[:1] == (Anchor(True),) for sequence in pattern.sequences):
            found = self._then(Repetition(_ANY_CHARACTER, 0, None), found)
        self._note_sets(pattern)
        self._state = self._join("and", [self._state, found if wanted else self._not(found)])

    def exclude(self, texts: Iterable[str]) -> None:
        """Rules out these strings."""
        words = (tuple(Chars(((ord(c), ord(c)),)) for c in text) for text in texts)
        self.require(Alternation(tuple((Anchor(True), *word, Anchor(False)) for word in words)), wanted=False)

    def shortest(self, least: int, most: float) -> str | None:
        """Returns a shortest remaining string whose length is from `least` to `most`, if there is one."""
        alphabet = self._alphabet()
        layers: list[_Layer] = [{self._state: (_NONE, _NO_CHARACTER)}]
        following: dict[tuple[tuple[int, ...], bool], _Layer] = {}
        seen: set[int] = set()
        for length in count():
            states, first = tuple(layers[-1]), length == 0
            if length >= least:
                states = tuple(state for state in states if state not in seen)
                seen.update(() if first else states)
                for state in states:
                    if self._derive(state, _NO_CHARACTER, first) == _ALL:
                        return _spell(layers, state)
            if not states or length >= most:
                break
            # Layers soon repeat, which makes a long minimum length cheap.
            self._budget.spend(len(states) // 16 + (length % 8 == 0))
            if (states, first) not in following:
                layer = following[states, first] = {}
                for state in states:
                    for character in alphabet:
                        layer.setdefault(self._derive(state, character, first), (state, character))
                layer.pop(_NONE, None)
            layers.append(following[states, first])
        return None

    def _alphabet(self) -> list[int]:
        """Returns one character of each class that the patterns tell apart, readable ones first."""
        spans = [_SURROGATES, (0, _LAST_CHARACTER), *(span for ranges in self._sets for span in ranges)]
        edges = sorted({edge for first, last in spans for edge in (first, last + 1)})
        others = [first for first, _ in pairwise(edges) if not _inside(first, (_SURROGATES,))]
        self._budget.spend((len(_READABLE) + len(others)) * len(self._sets) // 8)
        classes: dict[tuple[bool, ...], int] = {}
        for character in _READABLE + others:
            classes.setdefault(tuple(_inside(character, ranges) for ranges in self._sets), character)
        return list(classes.values())

    def _note_sets(self, piece: Piece) -> None:
        if isinstance(piece, Chars):
            self._sets.add(piece.ranges)
        elif isinstance(piece, Alternation):
            for sequence in piece.sequences:
                for part in sequence:
                    self._note_sets(part)
        elif not isinstance(piece, Anchor):
            self._note_sets(piece.body)

    def _then(self, piece: Piece, rest: int) -> int:
        """Returns the state that matches `piece` and then `rest`."""
        self._budget.spend()
        match piece:
            case Chars(ranges):
                return self._term("chars", ranges, rest)
            case Anchor(at_start):
                return self._term("start", rest) if at_start else self._join("and", [_END, rest])
            case Lookahead(body, wanted):
                ahead = self._then(body, _ALL)
                return self._join("and", [ahead if wanted else self._not(ahead), rest])
            case Repetition(_, _, most):
                return rest if most == 0 else self._term("repeat", piece, rest)
            case Alternation(sequences):
                states = [rest] * len(sequences)
                for index, sequence in enumerate(sequences):
                    for part in reversed(sequence):
                        states[index] = self._then(part, states[index])
                return self._join("or", states)

    def _derive(self, state: int, character: int, first: bool, inside: tuple[int, ...] = ()) -> int:
        """Returns what may follow `character`. `inside` holds the loops entered since the last character."""
        self._budget.spend()
        if state <= _ALL:
            return state
        if not inside and (known := self._derived.get((state, character, first))) is not None:
            return known
        match self._terms[state]:
            case ("chars", ranges, rest):
                result = rest if _inside(character, ranges) else _NONE
            case ("start", rest):
                result = self._derive(rest, character, first, inside) if first else _NONE
            case ("not", inner):
                result = self._not(self._derive(inner, character, first, inside))
            case ("and" | "or" as operator, members):
                result = self._join(operator, [self._derive(m, character, first, inside) for m in members])
            case ("repeat", (body, least, most), rest):
                if state in inside:
                    return _NONE
                again = self._then(Repetition(body, max(least - 1, 0), most and most - 1), rest)
                ways = [self._derive(self._then(body, again), character, first, (*inside, state))]
                if not least:
                    ways.append(self._derive(rest, character, first, inside))
                result = self._join("or", ways)
            case _:
                result = _ALL if character == _NO_CHARACTER else _NONE
        if not inside:
            self._derived[state, character, first] = result
        return int(result)

    def _not(self, state: int) -> int:
        return _ALL - state if state <= _ALL else self._term("not", state)

    def _join(self, operator: str, states: list[int]) -> int:
        neutral, decisive = (_ALL, _NONE) if operator == "and" else (_NONE, _ALL)
        members: set[int] = set()
        for state in states:
            term = self._terms[state]
            members.update(term[1] if term[0] == operator else (state,))
        members.discard(neutral)
        if decisive in members:
            return decisive
        return self._term(operator, frozenset(members)) if len(members) > 1 else next(iter(members), neutral)

    def _term(self, *term: Any) -> int:
        number = self._numbers.setdefault(term, len(self._terms))
        if number == len(self._terms):
            self._terms.append(term)
        return number


def _inside(character: int, ranges: Ranges) -> bool:
    return any(first <= character <= last for first, last in ranges)


def _spell(layers: list[_Layer], state: int) -> str:
    characters = []
    for layer in reversed(layers[1:]):
        state, character = layer[state]
        characters.append(chr(character))
    return "".join(reversed(characters))
