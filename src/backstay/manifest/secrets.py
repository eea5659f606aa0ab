"""A release is kept for ever and shown to many, so it must hold no secret."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.core.redaction import secrets_in
from backstay.core.secrets import RedactionScope, in_message, keys_in, looks_random, scope_of
from backstay.manifest.secret_files import is_env_file, settings_in

PLACEHOLDER = "backstay-placeholder"

_SHORTEST_KEY = 32
# What people type in place of a key's random part.
_FILLER = re.compile(r"(.)\1{5,}|0?12345(?:67?8?9?0?)?|abcdef(?:g[h-z]*)?|^.*example.*|\byour\w*", re.IGNORECASE)
_HINT = "Keep secrets in the environment, and give only their names, under a tool's credentials."


MODEL_KEYS = tuple(
    f"{provider}_API_KEY"
    for provider in (
        "ANTHROPIC",
        "AZURE_OPENAI",
        "DEEPSEEK",
        "GOOGLE",
        "GROQ",
        "MISTRAL",
        "OPENAI",
        "OPENROUTER",
        "XAI",
    )
)
"""No tool declares these, yet a module that builds its agent as it is imported raises without one."""


def environment_for_imports(credentials: Iterable[str], scratch: Path) -> dict[str, str]:
    """A module may read its key, or connect, as it is imported. Neither needs the real thing for a mere look."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("BACKSTAY_URL", "BACKSTAY_TOKEN")}
    # A placeholder would hide the value in `.env` from a module that parses its key.
    saved = dict(settings_in([Path()]))
    placeholders = {name: saved.get(name) or PLACEHOLDER for name in credentials if not inherited.get(name)}
    placeholders = {name: PLACEHOLDER for name in MODEL_KEYS if not inherited.get(name)} | placeholders
    return inherited | placeholders | {"BACKSTAY_EVAL_STORE": str(scratch / "backstay.db")}


class SecretGuard:
    """Refuses a file that holds a secret."""

    def __init__(self, credentials: Iterable[str], folder: Path | None = None) -> None:
        """Undeclared secrets count too, from the environment and the folder's files of secrets, if they look random."""
        self._variables = dict(settings_in([folder] if folder else [])) | dict(os.environ)
        found = secrets_in(self._variables.items())
        self._names = {os.fsencode(secret.value): secret.name for secret in found if looks_random(secret.value)}
        self.add(credentials)

    def add(self, credentials: Iterable[str], environment: Mapping[str, str] | None = None) -> None:
        """Also refuses the values of these declared credentials."""
        for name in credentials:
            value = (self._variables if environment is None else environment).get(name, "").strip()
            if scope_of(name, value, declared=True) == RedactionScope.EVERYWHERE:
                self._names[os.fsencode(value)] = name

    def check(self, path: str, content: bytes) -> None:
        """Raises `InvalidInput`, with the line, if the file can't be stored."""
        name = path.rpartition("/")[2]
        if is_env_file(name) or name.lower() in (".netrc", ".pgpass"):
            raise InvalidInput(f"{path} is a file of secrets, which a release can't store", hint=_HINT)
        found = {f"the value of {name}": content.find(value) for value, name in self._names.items() if value in content}
        if found := found or dict(_written_secrets(path, content.decode("latin-1"))):
            secret, position = next(iter(found.items()))
            line = content.count(b"\n", 0, position) + 1
            raise InvalidInput(f"{path}, line {line}, holds {secret}, and a release can't store a secret", hint=_HINT)


def _written_secrets(path: str, text: str) -> Iterator[tuple[str, int]]:
    """What each secret that is written out in a file is, and where it starts. Short examples and test keys pass."""
    # OpenClaw's config has a check of its own, whose message names the variable to use.
    is_checked_later = path.endswith("openclaw.json")
    for start, end, name in keys_in(text):
        if name == "private_key":
            yield "a private key", start
        elif end - start >= _SHORTEST_KEY and not _is_example(text[start:end]) and not is_checked_later:
            yield "an API key", start
    for start, end, _ in in_message(text) if path.endswith(".py") else ():
        is_literal = text[start - 1] in "\"':" or text.endswith("Bearer ", 0, start)
        if is_literal and not re.search("[{ ]", value := text[start:end]) and not _is_example(value):
            yield "a password or a key", start


def _is_example(value: str) -> bool:
    return "_test_" in value or not looks_random(_FILLER.sub("", value))
