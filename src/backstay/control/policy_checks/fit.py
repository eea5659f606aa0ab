"""Finds the faults that a rule has against the schema of one tool."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from backstay.compat.document import SchemaDocument
from backstay.control.policy_checks.rule import (
    ALL_KINDS,
    KIND_OF_KEYWORD,
    LOGIC,
    NOUNS,
    Argument,
    Path,
    Rule,
    RuleFinding,
    RulePart,
    Solver,
    ancestry,
    declared_kinds,
    kinds_of,
    listed_values,
    name_of,
)
from backstay.core.schemas import defaults_of
from backstay.core.values import to_text
from backstay.manifest.reading import Keys, suggest

_TYPO_LIKENESS = 0.8
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")


@dataclass(frozen=True)
class Missing(RuleFinding):
    """An argument, or a value or type of one, that this tool lacks and another release's may have."""

    path: Path = ()
    value: str | None = None
    """As JSON."""
    kind: str | None = None


class Fit:
    """Compares one rule with one tool's schema."""

    def __init__(self, rule: Rule, tool: str, schema: dict[str, Any]) -> None:
        self._rule, self._tool = rule, tool
        self._document = SchemaDocument(schema, "tool")
        self._filled = {"required": list(defaults_of(schema))}
        self._solver = Solver(rule.document, self._document)
        self.arguments = Argument(self._document, [self._document.root])
        self.named = {(*part.path, name) for part in rule.parts if part.path is not None for _, name in _names(part)}
        """The arguments that the rule names."""

    @cached_property
    def findings(self) -> list[RuleFinding]:
        """What is wrong with the parts of the rule."""
        return list(dict.fromkeys(finding for each in self._judged for finding in self._of_part(*each)))

    @cached_property
    def matches(self) -> str | None:
        """`no` if the whole rule matches no call that the tool accepts, and `every` if it matches all."""
        rule, tool = (self._rule.document, self._rule.document.root), self._document
        calls = (tool, tool.root), (tool, self._filled)
        if any(self._reads_text_as_number(part, argument) for part, _, argument in self._judged):
            return None
        if self._solver.is_empty(*calls, rule, kind="object"):
            return "no"
        return "every" if self._solver.is_empty(*calls, kind="object", failing=rule) else None

    @cached_property
    def _judged(self) -> list[tuple[RulePart, Path, Argument]]:
        """Each part of the rule that judges something that the tool has."""
        return [
            (part, part.path, argument)
            for part in self._rule.parts
            if part.path is not None and isinstance(part.schema, dict) and (argument := self.arguments.at(part.path))
            if not any(map(self._is_for_another_type, ancestry(part)))
        ]

    def has(self, missing: Missing) -> bool:
        """Returns whether this tool has what another release's lacks."""
        argument = self.arguments.at(missing.path)
        if argument is None or (missing.kind and missing.kind not in argument.kinds):
            return False
        if missing.value:
            return missing.value in map(to_text, argument.values)
        parent = self.arguments.at(missing.path[:-1])
        return bool(missing.kind or (parent and missing.path[-1] in parent.fields))

    def named_values(self, path: Path) -> set[str]:
        """Returns the values of an argument that the rule lists, as JSON."""
        parts = [part for part in self._rule.parts if part.path == path and isinstance(part.schema, dict)]
        return {to_text(value) for part in parts for value in listed_values(part.schema)}

    def _of_part(self, part: RulePart, path: Path, argument: Argument) -> Iterator[RuleFinding]:
        yield from self._unknown_arguments(part, path, argument)
        yield from self._required_defaults(part, argument)
        if path:
            yield from self._wrong_types(part, path, argument)
            yield from self._impossible_values(part, path, argument)
            yield from self._when_left_out(part, path, argument)

    def _is_for_another_type(self, part: RulePart) -> bool:
        """Returns whether it is a branch, such as one of `anyOf`, for a type that the argument lacks."""
        is_branch = part.parent and part.parent.path == part.path and not part.always
        argument = self.arguments.at(part.path) if is_branch and part.path else None
        if argument is None or self._reads_text_as_number(part, argument):
            return False
        return argument.kinds.isdisjoint(declared_kinds(part.schema))

    def _unknown_arguments(self, part: RulePart, path: Path, argument: Argument) -> Iterator[RuleFinding]:
        for keys, name in _names(part) if "object" in argument.kinds else ():
            if name in argument.fields:
                continue
            others = [field for field in argument.fields if (*path, field) not in self.named]
            # A tool that takes any argument may take this one. It still shows if another release lists it.
            blocks = argument.child(name) is None or bool(get_close_matches(name, others, 1, _TYPO_LIKENESS))
            deeper = [name_of(other) for other in self.arguments.paths() if other[-1] == name] if blocks else []
            hint = f"Did you mean {deeper[0]}?" if deeper else suggest(name, argument.fields)
            yield Missing(keys, f"{self._tool} has no argument {name_of((*path, name))}", hint, blocks, (*path, name))

    def _wrong_types(self, part: RulePart, path: Path, argument: Argument) -> Iterator[RuleFinding]:
        schema, name, kinds = part.schema, name_of(path), argument.kinds - {"null"}
        if not kinds:
            return
        if self._reads_text_as_number(part, argument):
            kinds = (kinds if "pattern" in schema else kinds - {"string"}) | {"number"}
        if not listed_values(schema) and kinds.isdisjoint(own := kinds_of(self._rule.document, schema)):
            if own != {"null"} or "null" not in argument.kinds:
                yield RuleFinding(part.keys, f"can't match {name}, which is {_either(kinds)}")
            return
        bounded = {keyword: KIND_OF_KEYWORD[keyword] for keyword in schema if keyword in KIND_OF_KEYWORD}
        unbounded = kinds - {*bounded.values()}
        for keyword, kind in bounded.items():
            if kind not in kinds | argument.kinds:
                keys = (*part.keys, keyword)
                problem = f"applies only to {NOUNS[kind]}, and {name} is {_either(kinds)}"
                hint = _other_bound(keyword, kinds)
                # A rule may bound each of the types that the argument has in different releases.
                yield (
                    RuleFinding(keys, problem, hint)
                    if unbounded
                    else Missing(keys, problem, hint, path=path, kind=kind)
                )
        applied = sorted(kinds.intersection(bounded.values()))
        is_untyped = argument.kinds == ALL_KINDS
        # Where no type is declared, only a list and text can stand in for each other.
        can_escape = unbounded and applied and (not is_untyped or applied[0] in ("array", "string"))
        if can_escape and part.allows and part.always and not schema.keys() & LOGIC:
            what = "of any type" if is_untyped else _either(unbounded)
            hint = f"Say which types may pass: add `type: {applied[0]}`, or a list of types."
            yield RuleFinding(part.keys, f"{name} may also be {what}, which this doesn't limit", hint)

    def _reads_text_as_number(self, part: RulePart, argument: Argument) -> bool:
        """Returns whether the rule means to read a text argument as a number.

        The fence does so wherever a rule speaks of numbers. That is meant only if the text may well be a number.
        """
        if "string" not in argument.kinds:
            return False
        same_value = (each.schema for each in ancestry(part) if each.path == part.path)
        if any(declared_kinds(schema) - {"null"} == {"number"} for schema in same_value):
            return True
        has_bound = any(KIND_OF_KEYWORD.get(keyword) == "number" for keyword in part.schema)
        return has_bound and ("number" in argument.kinds or any("pattern" in member for member in argument.members))

    def _impossible_values(self, part: RulePart, path: Path, argument: Argument) -> Iterator[RuleFinding]:
        values, name = listed_values(part.schema), name_of(path)
        impossible = [value for value in values if self._never_takes(argument, value)]
        named = self.named_values(path)
        others = [value for value in argument.values if isinstance(value, str) and to_text(value) not in named]
        for value in impossible:
            near = [other for other in others if isinstance(value, str) and _is_like(value.lower(), other.lower())]
            # A spare value is harmless in a list of allowed ones. In a list of those to catch it may be a typo.
            if len(impossible) == len(values) or (near and not part.allows):
                keys = (*part.keys, "const" if "const" in part.schema else "enum")
                hint = (
                    suggest(near[0] if near else str(value), others) or f"It is {_either(argument.kinds - {'null'})}."
                )
                yield Missing(keys, f"{name} is never {to_text(value)[:140]}", hint, path=path, value=to_text(value))
        if "pattern" in part.schema and "string" in argument.kinds and argument.values:
            pattern = self._rule.document, part.schema
            if all(self._solver.is_empty((self._document, each), pattern, kind="string") for each in argument.schemas):
                yield RuleFinding((*part.keys, "pattern"), f"matches no value of {name}", suggest("", others))

    def _never_takes(self, argument: Argument, value: Any) -> bool:
        """Returns whether the argument can never have this value.

        Only a wrong type or a value off its list counts: a rule may well reach beyond a tool's own range.
        """
        if not argument.values:
            return kinds_of(self._document, {"const": value}).isdisjoint(argument.kinds)
        return all(self._solver.rejects(self._document, schema, value) for schema in argument.schemas)

    def _required_defaults(self, part: RulePart, argument: Argument) -> Iterator[RuleFinding]:
        """Finds each `required` that can have no effect.

        A rule sees the arguments with their defaults filled in, so an argument that has one is never absent.
        """
        schema = part.schema
        defaults = {name: value for member in argument.members for name, value in defaults_of(member).items()}
        for index, name in enumerate(schema.get("required", ())):
            if name not in defaults:
                continue
            default, bound = defaults[name], schema.get("properties", {}).get(name)
            if part.allows and default is None:
                is_void = not self._solver.rejects(self._rule.document, True if bound is None else bound, None)
            else:
                is_void = bound is None and (not part.allows or "properties" not in schema)
            if is_void:
                shown = to_text(default)[:140]
                yield RuleFinding(
                    (*part.keys, "required", index),
                    f"{name} is always there, as its default ({shown}) is filled in first",
                    f"To mean that it was given, write properties: {{{name}: {{not: {{const: {shown}}}}}}}",
                )

    def _when_left_out(self, part: RulePart, path: Path, argument: Argument) -> Iterator[RuleFinding]:
        holder, name = self.arguments.at(path[:-1]), name_of(path)
        if not (part.always and part.parent and holder) or part.keys[-2:] != ("properties", path[-1]):
            return
        is_required = path[-1] in part.parent.schema.get("required", ())
        has_default = any("default" in member for member in argument.members)
        if part.allows and any(bound in part.schema for bound in _UPPER_BOUNDS):
            if argument.kinds != ALL_KINDS and "null" in argument.kinds & kinds_of(self._rule.document, part.schema):
                hint = "If null means no limit to the tool, add `type: number`."
                yield RuleFinding(part.keys, f"{name} may be null, which passes this bound", hint, blocks=False)
            elif not (has_default or is_required or holder.requires(path[-1])):
                hint = f"If the tool then picks an amount itself, add {path[-1]} to `required`."
                yield RuleFinding(part.keys, f"{name} may be left out, which passes this bound", hint, blocks=False)


def _names(part: RulePart) -> Iterator[tuple[Keys, str]]:
    """Yields each field that a subschema names, with the keys of that place."""
    schema = part.schema if isinstance(part.schema, dict) else {}
    for index, name in enumerate(schema.get("required", ())):
        yield (*part.keys, "required", index), name
    for keyword in ("properties", "dependentRequired", "dependentSchemas", "dependencies"):
        for name, value in schema.get(keyword, {}).items():
            for each in (name, *(value if isinstance(value, list) else ())):
                yield (*part.keys, keyword, name), each


def _is_like(value: str, other: str) -> bool:
    return value.startswith(other) or other.startswith(value) or bool(get_close_matches(value, [other]))


def _either(kinds: frozenset[str]) -> str:
    return " or ".join(NOUNS[kind] for kind in sorted(kinds)) or "null"


def _other_bound(keyword: str, kinds: frozenset[str]) -> str | None:
    advice = {
        "number": "Did you mean {}imum?",
        "array": "Did you mean {}Items? To bound each item, put it under items.",
        "string": "Did you mean {}Length? If the text holds a number, add `type: number`.",
    }
    if keyword[:3] in ("min", "max"):
        return next((text.format(keyword[:3]) for kind, text in advice.items() if kind in kinds), None)
    return "To apply it to each item, put it under items." if "array" in kinds else None
