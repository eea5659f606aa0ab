"""Guesses what a new probe needs: arguments from the tool's schema, and the rest from the errors that it raises."""

import re
from copy import deepcopy
from typing import Any

from msgspec.structs import replace

from backstay.core.release import Schema
from backstay.core.schemas import compile_schema, defaults_of
from backstay.evidence.contained.fake_api import DEFAULT_ANSWER, Answer
from backstay.evidence.probes.file import Probe
from backstay.evidence.probes.judging import missing_context, missing_key
from backstay.manifest.functions import AWAITED, RETURNS

_MAX_DEPTH = 6
_FORMATS = {
    "date": "2025-01-31",
    "date-time": "2025-01-31T09:00:00Z",
    "time": "09:00:00",
    "duration": "PT1H",
    "email": "probe@example.com",
    "uri": "https://example.com/probe",
    "uuid": "00000000-0000-4000-8000-000000000001",
}
_NO_ATTRIBUTE = re.compile(r"'str' object has no attribute '(\w+)'")
_NOT_A_NUMBER = re.compile(
    r"Unknown format code|'(?:str' and '(?:int|float)|(?:int|float)' and 'str)'|convert string to"
    r"|Input should be a valid (?:integer|number)"
)
_NOT_AWAITABLE = re.compile(r"can't be used in 'await'|can't be awaited")


def sample_arguments(schema: Schema, rule: Schema | None = None) -> dict[str, Any]:
    """Returns readable arguments if they fit the schema and the policy's rule, and else any that do."""
    readable = _sample(schema, schema, "probe", 0)
    readable = readable if isinstance(readable, dict) else {}
    both = schema | {"type": "object", "allOf": [*schema.get("allOf", []), rule or {}]}
    validator = compile_schema(both if not rule or "$ref" not in str(rule) else schema)
    if validator.is_valid(defaults_of(schema) | readable):
        return readable
    from backstay.compat import check_schemas

    # No value fits `false`, so the witness is simply one that fits the tool.
    witness = check_schemas(both, False).witness
    if not isinstance(witness, dict):
        return readable
    arguments = witness
    for name, value in readable.items():
        if validator.is_valid(defaults_of(schema) | arguments | {name: value}):
            arguments = arguments | {name: value}
    return arguments


def _sample(schema: Any, root: Schema, name: str, depth: int) -> Any:
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return f"{name}-1" if depth <= _MAX_DEPTH else None
    for keyword in ("examples", "enum"):
        if schema.get(keyword):
            return schema[keyword][0]
    if "const" in schema:
        return schema["const"]
    if isinstance(reference := schema.get("$ref"), str):
        return _sample(_referred_to(reference, root), root, name, depth + 1)
    if "properties" not in schema and (options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")):
        return _sample(options[0], root, name, depth + 1)
    kind = schema.get("type", "object" if "properties" in schema else "string")
    match kind if isinstance(kind, str) else kind[0]:
        case "object":
            rules = schema.get("properties", {})
            return {key: _sample(rules.get(key), root, key, depth + 1) for key in schema.get("required", [])}
        case "array":
            return [_sample(schema.get("items"), root, name.removesuffix("s"), depth + 1)]
        case "integer" | "number":
            return schema.get("minimum", 1) or 1
        case "boolean":
            return True
        case "null":
            return None
    return _FORMATS.get(schema.get("format", ""), f"{name}-1")


def _referred_to(reference: str, root: Schema) -> Any:
    """Returns the part of the schema that a `$ref` such as `#/$defs/Order` points at, or None."""
    part: Any = root
    for step in reference.split("/")[1:]:
        members = {str(index): each for index, each in enumerate(part)} if isinstance(part, list) else part
        part = members.get(step) if isinstance(members, dict) else None
    return part if reference.startswith("#/") else None


class ProbeGuesses:
    """Adds to a probe's variables, context and scripted answer whatever its tool turns out to ask for."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._is_scripted = bool(probe.answers)
        self._answer: dict[str, Any] = dict(DEFAULT_ANSWER)
        self._level = self._answer
        self._last = "id"
        self._context = ContextGuesses({} if isinstance(probe.context, str) else probe.context or {})

    def learn(self, problem: str, answered: bool) -> bool:
        """Changes `probe` to get past this error, and says whether it could. `answered`: the tool made a request."""
        if not isinstance(self.probe.context, str) and (context := self._context.learn(problem)):
            self.probe = replace(self.probe, context=context)
            return True
        key = missing_key(problem)
        if key and key.isupper() and key not in self.probe.env:
            self.probe = replace(self.probe, env=self.probe.env | {key: f"{key.lower()}-1"})
            return True
        if self._is_scripted or not answered:
            return False
        if "string indices must be integers" in problem:
            self._level[self._last] = {}
            self._level = self._level[self._last]
        elif key and not (key in self._answer and key in self._level):
            if key in self._level:
                self._level = self._answer
            self._level[key], self._last = f"{key}-1", key
        else:
            return False
        self.probe = replace(self.probe, answers=[Answer(json=deepcopy(self._answer))])
        return True


class ContextGuesses:
    """Guesses a context. A field starts as a text, and becomes an object, a method or a number if used as one."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._context = deepcopy(given)
        self._texts: list[tuple[dict[str, Any], str]] = []
        """Where each guessed text is, in the order in which the tool asked for them."""

    def learn(self, problem: str) -> dict[str, Any] | None:
        """Returns a context that may get past this error, or None if the error says nothing of one."""
        if path := missing_context(problem):
            level = self._context
            *parents, field = path.split(".")
            for step in parents:
                if not isinstance(level := level.setdefault(step, {}), dict):
                    return None
            self._add(level, field, f"{field}-1")
        elif not self._texts:
            return None
        elif found := _NO_ATTRIBUTE.search(problem):
            self._add(self._make_object(-1), found[1], f"{found[1]}-1")
        elif "'str' object is not callable" in problem:
            # A call's arguments are read after its method, which is more likely a field of an object.
            index = max((i for i, (level, _) in enumerate(self._texts) if level is not self._context), default=0)
            name = self._texts[index][1]
            self._add(self._make_object(index), RETURNS, f"{name}-1")
        elif _NOT_AWAITABLE.search(problem) and self._texts[-1][1] == RETURNS:
            level, _ = self._texts.pop()
            self._add(level, AWAITED, level.pop(RETURNS))
        elif _NOT_A_NUMBER.search(problem):
            level, field = self._texts.pop()
            level[field] = 1
        else:
            return None
        return deepcopy(self._context)

    def _add(self, level: dict[str, Any], field: str, text: str) -> None:
        level[field] = text
        self._texts.append((level, field))

    def _make_object(self, index: int) -> dict[str, Any]:
        level, field = self._texts.pop(index)
        made: dict[str, Any] = {}
        level[field] = made
        return made
