"""Puts one record through a bridge, and tells a value that the bridge derived from one that it made up."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.stored import Bridge, FormatCheck, Reading, StoredRecord
from backstay.core.values import MAX_STATE_BYTES, checked_json, decode, to_text
from backstay.engine.readers import answer_of, raised

_MISSING = object()
_MOST_VALUES_TRIED = 200
_MOST_OTHER_VALUES = 20
_ALPHABETS = ("abcdefghijklmnopqrstuvwxyz", "ABCDEFGHIJKLMNOPQRSTUVWXYZ", "0123456789")
_SHIFTED = str.maketrans("".join(_ALPHABETS), "".join(letters[1:] + letters[0] for letters in _ALPHABETS))


_Keys = tuple[str | int, ...]


class BridgeRunner:
    """Runs and checks one bridge. `objection` says why the target can't read a value; `others` are real records."""

    def __init__(
        self,
        bridge: Bridge,
        function: Callable[[Any], Any],
        declared: FormatCheck,
        objection: Callable[[Any], str | None],
        others: list[str],
    ) -> None:
        self._bridge = bridge
        self._function = function
        self._objection = objection
        self._others = others
        self._judged = declared.format.schema is not None or declared.format.reader is not None
        self._fixed: set[tuple[object, str]] = {(None, to_text(value)) for value in _constants(declared.format.schema)}
        self._fixed |= {(key, str(declared.format.writes)) for key in ("v", "version", "schema_version")}

    def reading(self, record: StoredRecord) -> Reading:
        """Converts the record, or says why the bridge's result can't be used."""
        name = f"bridge {self._bridge.id or self._bridge.function}"

        def reading(verdict: Any, detail: str) -> Reading:
            return Reading(record.kind, record.run, record.stamp, verdict, self._bridge.id, detail)

        try:
            made = answer_of(self._function, decode(record.body))
        except (Exception, SystemExit) as error:
            return reading("rejected", f"{name} raised {raised(error)}")
        if made is None:
            return reading("declined", f"{name} declined it")
        try:
            body = checked_json(made, "its result", MAX_STATE_BYTES).decode()
        except InvalidInput as error:
            return reading("rejected", f"{name} failed: {error.message}")
        made = decode(body)
        if problem := self._objection(made):
            return reading("rejected", f"{name} converted it, but {problem}")
        if self._convert(decode(record.body)) != made:
            return reading("rejected", f"{name} gives another result each time, so it invents a value")
        if invented := next(self._invented(decode(record.body), made), None):
            place, value = ".".join(map(str, invented[0])) or "record", to_text(invented[1])[:80]
            return reading("rejected", f"{name} invents the required {place}: {value} does not come from the record")
        return reading("converted", body)

    def _convert(self, value: Any) -> Any:
        try:
            return decode(to_text(answer_of(self._function, decode(to_text(value)))))
        except (Exception, SystemExit):
            return _MISSING

    def _invented(self, given: Any, made: Any) -> Iterator[tuple[_Keys, Any]]:
        """Yields the required values of the result that stay the same however the record is changed."""
        given_at = dict(_leaves(given))
        carried = {to_text(value) for _, value in _leaves(made)}
        # A null or a long text that the record holds was plainly carried over. A 0, a "" or a true may be chance.
        known = {value for value in given_at.values() if value is None or (isinstance(value, str) and len(value) > 3)}
        suspects = {
            path: value
            for path, value in _leaves(made)
            if not (isinstance(value, str | None) and value in known)
            and not (path in given_at and given_at[path] == value)
            and self._fixed.isdisjoint({(None, to_text(value)), (path[-1] if path else None, to_text(value))})
        }
        variants = self._variants(given)
        while suspects and (variant := next(variants, None)):
            changed, old = variant
            result = self._convert(changed)
            if result is not _MISSING and result is not None:
                suspects = {path: value for path, value in suspects.items() if _at(result, path) == value}
            elif old is not _MISSING and to_text(old) not in carried:
                # The bridge looked this value up, and used it up: it accounts for one value of the result.
                del suspects[next(iter(suspects))]
        for path, value in suspects.items():
            if self._is_required(made, path):
                yield path, value

    def _variants(self, given: Any) -> Iterator[tuple[Any, Any]]:
        """Yields the record with something changed and, if that is one text, what it was. No field is added."""
        yield _altered(given), _MISSING
        if isinstance(given, dict):
            for key, value in given.items():
                for other in self._other_values.get(key, {}).values() if value is not None else ():
                    if other != value:
                        yield given | {key: other}, _MISSING
        for path, value in islice(_leaves(given), _MOST_VALUES_TRIED):
            if value is not None:
                yield _with(given, path, _altered(value)), value if isinstance(value, str) else _MISSING
            if path and isinstance(path[-1], int):
                yield _with(given, path, _MISSING), _MISSING
            if value == []:
                yield _with(given, path, [1]), _MISSING
                yield _with(given, path, [{}]), _MISSING

    @cached_property
    def _other_values(self) -> dict[str, dict[str, Any]]:
        """By field, a few of the values that real records have there."""
        found: dict[str, dict[str, Any]] = {}
        for record in map(decode, self._others):
            for key, value in record.items() if isinstance(record, dict) else ():
                if value is not None and len(values := found.setdefault(key, {})) < _MOST_OTHER_VALUES:
                    values[to_text(value)] = value
        return found

    def _is_required(self, made: Any, path: _Keys) -> bool:
        """Says whether the target needs the field at this path. With no schema and no reader, it may need any."""
        while path and isinstance(path[-1], int):
            path = path[:-1]
        return not (self._judged and path) or self._objection(_with(made, path, _MISSING)) is not None


def _leaves(value: Any, path: _Keys = ()) -> Iterator[tuple[_Keys, Any]]:
    if value and isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, step))
    else:
        yield path, value


def _at(value: Any, path: _Keys) -> Any:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return _MISSING
    return value


def _with(value: Any, path: _Keys, new: Any) -> Any:
    if not path:
        return new
    copy = value.copy()
    if len(path) == 1 and new is _MISSING:
        del copy[path[0]]
    else:
        copy[path[0]] = _with(value[path[0]], path[1:], new)
    return copy


def _altered(value: Any) -> Any:
    """Returns the value with every part changed. A null stays, since a bridge that fills one in is inventing."""
    match value:
        case bool():
            return not value
        case int() | float():
            return value * 2 + 1001
        case str():
            shifted = value.translate(_SHIFTED)
            return f"x{value}x" if shifted == value else shifted
        case list():
            return [*map(_altered, value), *value[:1]] if value else ["x"]
        case dict():
            return {key: _altered(item) for key, item in value.items()} if value else {"x": "x"}
    return value


def _constants(schema: Any) -> Iterator[Any]:
    """Yields the values that the schema itself dictates, such as a tag."""
    if isinstance(schema, dict):
        if "const" in schema:
            yield schema["const"]
        if isinstance(options := schema.get("enum"), list) and len(options) == 1:
            yield options[0]
    for item in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _constants(item)
