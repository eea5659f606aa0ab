"""The text that a release's prompt has for one request."""

from collections.abc import Callable, Mapping
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.release import Release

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
