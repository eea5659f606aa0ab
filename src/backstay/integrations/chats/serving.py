"""Serves a release's prompts and tools to an agent, and finds where the agent's tools differ from the release's."""

import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from backstay.core.errors import InvalidInput, Refused
from backstay.core.release import Release, Schema, Tool
from backstay.core.schemas import defaults_of, shape_of
from backstay.engine.operations import T
from backstay.manifest.tool_objects import code_of

log = logging.getLogger("backstay")

PROMPT = "system"
Variables = Mapping[str, object] | Callable[[Any], Mapping[str, object]] | None
"""A template's values, or a function that gets them from the run's context."""
_MISSING = object()
_TOOL_LISTS = ("tools", "openai_native_tools", "openai_builtin_tools")
_SWITCHES = ("mcp_servers", "web_search_options")
_NESTED = ("extra_body", "extra_args")


class LiveTool(NamedTuple):
    """A tool as the framework has it."""

    function: Callable[..., Any] | None
    schema: Callable[[], Schema]


def refuse_unfenced(names: Iterable[str], accepted: Collection[str]) -> None:
    """Raises `Refused` if any of these tools, which no hook reaches, is not among the accepted ones."""
    if others := sorted(set(names) - set(accepted)):
        raise Refused(
            f"Backstay can't fence {', '.join(others)}: such a tool runs where no hook reaches it",
            hint=f"Remove it, or let it run with no fence and no ledger by passing unfenced={[*accepted, *others]}.",
        )


class ToolOverride(NamedTuple):
    """What the manifest says of a tool, for the model. Where it is None, the framework's own stands."""

    schema: Schema | None
    description: str | None


class ToolOverrides:
    """A release's overrides. Each is worked out once, since every step of every chat asks for them all."""

    def __init__(self, release: Release) -> None:
        self._release = release
        self._known: dict[str, ToolOverride | None] = {}

    def of(self, name: str, tool: T, function_of: Callable[[T], Callable[..., Any] | None]) -> ToolOverride | None:
        """Returns a tool's override, or None if the release lacks the tool, which is then hidden from the model."""
        if name not in self._known:
            self._known[name] = self._override_for(name, function_of(tool))
        return self._known[name]

    def _override_for(self, name: str, function: Callable[..., Any] | None) -> ToolOverride | None:
        release = self._release
        if (tool := release.spec.tools.get(name)) is None:
            log.warning("%s has no tool %s, so the model isn't offered it; add it to backstay.yaml", release.id, name)
            return None
        docstring = inspect.cleandoc((function and function.__doc__) or "").strip()
        return ToolOverride(_written_schema(tool), None if tool.description in ("", docstring) else tool.description)


def _written_schema(tool: Tool) -> Schema | None:
    """Returns the schema that the manifest gives a function, unless that came from the function's signature."""
    return tool.schema if tool.python and (tool.schema_path or tool.schema_inline) else None


def converted_arguments(tool: Tool | None, args: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments converted, with the manifest's defaults. Not every tool converts, or knows those."""
    schema = tool and _written_schema(tool)
    if tool:
        args = shape_of(tool.schema).converted(args)
    defaults = defaults_of(schema) if schema else {}
    return {name: value for name, value in defaults.items() if value is not None} | args


def tool_difference(tool: Tool, released: Callable[..., Any], live: LiveTool) -> str | None:
    """Returns how the agent's tool differs from the release's, in words that follow its name, or None."""
    if tool.python and live.function:
        return None if code_of(live.function) == code_of(released) else f"runs a function other than {tool.python}"
    if tool.python:
        same = _parameter_names(live.schema()) == _parameter_names(tool.schema)
    else:
        same = _shape(live.schema()) == _shape(tool.schema)
    return None if same else "takes other arguments"


def _parameter_names(schema: Schema) -> set[str]:
    return set(schema.get("properties", ()))


def _shape(schema: Schema) -> Any:
    return _without_wording([schema.get("properties", {}), schema.get("$defs", {})]), set(schema.get("required", ()))


def _without_wording(value: Any) -> Any:
    if isinstance(value, dict):
        words = [key for key in ("title", "description") if isinstance(value.get(key), str)]
        return {key: _without_wording(inner) for key, inner in value.items() if key not in words}
    return [_without_wording(inner) for inner in value] if isinstance(value, list) else value


def served_prompt(release: Release, name: str | None, variables: Variables, context: Any) -> str | None:
    """Returns the prompt, if the release has it. A variable that is not given is the context's field of that name."""
    prompt = release.spec.prompts.get(name or "")
    if prompt is None:
        return None
    if not prompt.variables:
        return release.prompt(name or "")
    values = dict(variables(context) if callable(variables) else variables or {})
    for variable in set(prompt.variables) - values.keys():
        field = (
            context.get(variable, _MISSING) if isinstance(context, Mapping) else getattr(context, variable, _MISSING)
        )
        if field is not _MISSING:
            values[variable] = field
    try:
        return release.prompt(name or "", **values)
    except InvalidInput as error:
        hint = "Pass the adapter variables=lambda context: {NAME: VALUE}, or give the context a field of that name."
        raise InvalidInput(error.message, hint=hint) from None


def hosted_in(settings: Any) -> Iterator[str]:
    """Yields the hosted tools that a request gets from its settings, by the names that `unfenced` accepts."""
    if not isinstance(settings, Mapping):
        return
    yield from (key for key in _SWITCHES if settings.get(key) not in (None, []))
    for key in _TOOL_LISTS:
        for tool in settings.get(key) or ():
            kind = tool.get("type", key) if isinstance(tool, Mapping) else key
            if kind != "function":  # The framework runs a function, or doesn't know it.
                yield str(kind)
    for key in _NESTED:
        yield from hosted_in(settings.get(key))
