"""Serves a release's prompts and tools to an agent, and finds where the agent's tools differ from the release's."""

import inspect
import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from backstay.core.errors import InvalidInput, Refused
from backstay.core.models import named_provider, parse_id, same_model
from backstay.core.release import Model, Release, Schema, Tool
from backstay.core.schemas import defaults_of, shape_of
from backstay.engine.operations import T
from backstay.engine.secrets import Secrets
from backstay.manifest.tool_objects import code_of
from backstay.runtime.attesting import ModelBuilder
from backstay.runtime.worker import Worker

log = logging.getLogger("backstay")

PROMPT = "system"
_HOSTS = ("azure", "bedrock", "openrouter")


class LiveTool(NamedTuple):
    """A tool as the framework has it."""

    function: Callable[..., Any] | None
    schema: Callable[[], Schema]


class Switch(NamedTuple):
    name: str
    provider: str | None
    """None if it is the provider of the agent's own model, whose client and keys are then kept."""


@lru_cache(maxsize=256)
def switch_to(wanted: str | None, provider: str, name: str, is_gateway: bool = False) -> Switch | None:
    """What to call in place of the agent's own model, `name` of `provider`, if that is not the release's.

    An id that names no provider stays with a client that serves many makers' models: a gateway's, or a cloud's.
    """
    if wanted is None:
        return None
    if wanted.startswith((f"{provider}/", f"{provider}:")):
        other = wanted[len(provider) + 1 :]
        return None if other == name else Switch(other, None)
    parsed, own = parse_id(wanted), parse_id(f"{provider}/any").provider
    # Cut from the id, since parsing it changes the spelling that a provider expects.
    prefix, other = wanted.strip()[: -len(parsed.name)], wanted.strip()[-len(parsed.name) :]
    if name in (wanted, other):
        return None
    if parsed.provider in (None, own) or ((is_gateway or own in _HOSTS) and not named_provider(wanted)):
        return Switch(other, None)
    # A stand-in, as in a test, is never swapped for a paid model. If it is another model, that is drift.
    if own is None or (parse_id(name).family == parsed.family and same_model(Model(wanted), name)):
        return None
    return Switch(other, prefix.rstrip("/:") or parsed.provider)


def attest_models(worker: Worker, key: Hashable, builder: Callable[[], ModelBuilder]) -> None:
    """Has the worker try each release's model before it is promoted, so that the `workers` gate can tell.

    Call it for each request. `builder` is called once for each `key`, which tells the agent's own models apart.
    """
    if worker.attester.models.wants(key):
        worker.attester.models.add(key, builder())
        worker.renew_soon()


def cannot_build(release: Release, error: Exception, name: str | None = None) -> Refused:
    """Returns the refusal for a release's model, or its named one, that could not be built."""
    why = Secrets(release.spec).text(str(error))
    return Refused(
        f"this process can't build {release.model_for(name).id}, the model of {release.id}: {why}",
        hint="Install and configure its provider, or pass models=FUNCTION, which builds a model from its id.",
    )


def refuse_unfenced(names: Iterable[str], accepted: Collection[str]) -> None:
    if others := sorted(set(names) - set(accepted)):
        raise Refused(
            f"Backstay can't fence {', '.join(others)}: such a tool runs where no hook reaches it",
            hint=f"Remove it, or let it run with no fence and no ledger by passing unfenced={[*accepted, *others]}.",
        )


class Offer(NamedTuple):
    """What the manifest says of a tool, for the model. Where it is None, the framework's own stands."""

    schema: Schema | None
    description: str | None


class Offers:
    """A release's offers. Each is worked out once, since every step of every chat asks for them all."""

    def __init__(self, release: Release) -> None:
        self._release = release
        self._known: dict[str, Offer | None] = {}

    def of(self, name: str, tool: T, function_of: Callable[[T], Callable[..., Any] | None]) -> Offer | None:
        """None for a tool that the release lacks, which is hidden from the model."""
        if name not in self._known:
            self._known[name] = self._work_out(name, function_of(tool))
        return self._known[name]

    def _work_out(self, name: str, function: Callable[..., Any] | None) -> Offer | None:
        release = self._release
        if (tool := release.spec.tools.get(name)) is None:
            log.warning("%s has no tool %s, so the model isn't offered it; add it to backstay.yaml", release.id, name)
            return None
        docstring = inspect.cleandoc((function and function.__doc__) or "").strip()
        return Offer(_written_schema(tool), None if tool.description in ("", docstring) else tool.description)


def _written_schema(tool: Tool) -> Schema | None:
    """A schema that the manifest gives a function. One from its signature is what the framework has already."""
    return tool.schema if tool.python and (tool.schema_path or tool.schema_inline) else None


def for_framework(tool: Tool | None, args: dict[str, Any]) -> dict[str, Any]:
    """Converted arguments, with the manifest's defaults. Not every tool converts, or knows those defaults."""
    schema = tool and _written_schema(tool)
    if tool:
        args = shape_of(tool.schema).converted(args)
    defaults = defaults_of(schema) if schema else {}
    return {name: value for name, value in defaults.items() if value is not None} | args


def difference(tool: Tool, released: Callable[..., Any], live: LiveTool) -> str | None:
    """How the agent's tool differs from the release's, in words that follow its name."""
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
    return _unworded([schema.get("properties", {}), schema.get("$defs", {})]), set(schema.get("required", ()))


def _unworded(value: Any) -> Any:
    if isinstance(value, dict):
        words = [key for key in ("title", "description") if isinstance(value.get(key), str)]
        return {key: _unworded(inner) for key, inner in value.items() if key not in words}
    return [_unworded(inner) for inner in value] if isinstance(value, list) else value


Variables = Mapping[str, object] | Callable[[Any], Mapping[str, object]] | None
"""A template's values, or a function that gets them from the run's context."""

_MISSING = object()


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


_TOOL_LISTS = ("tools", "openai_native_tools", "openai_builtin_tools")
_SWITCHES = ("mcp_servers", "web_search_options")
_NESTED = ("extra_body", "extra_args")


def hosted_in(settings: Any) -> Iterator[str]:
    """Yields the name under which `unfenced` accepts each."""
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
