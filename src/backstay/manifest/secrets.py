"""A release is kept for ever and shown to many, so it must hold no secret."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.core.redaction import own_credentials

PLACEHOLDER = "backstay-placeholder"
SHORTEST_SECRET = 8
"""A shorter value, such as `test`, turns up in ordinary text by chance."""

_ENV_FILE = re.compile(r"(.*\.env|\.envrc|\.env\..*|\.netrc|\.pgpass)", re.IGNORECASE)
_TEMPLATE_SUFFIXES = (".example", ".sample", ".template", ".dist")
# The header alone is no key: code that handles keys mentions it.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?s:.){0,200}?[A-Za-z0-9+/]{40}")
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
    placeholders = {name: PLACEHOLDER for name in (*credentials, *MODEL_KEYS) if not inherited.get(name)}
    return inherited | placeholders | {"BACKSTAY_EVAL_STORE": str(scratch / "backstay.db")}


class SecretGuard:
    def __init__(self, credentials: Iterable[str]) -> None:
        self._values: dict[str, bytes] = {}
        self.add([*credentials, *own_credentials(os.environ)])

    def add(self, credentials: Iterable[str], environment: Mapping[str, str] = os.environ) -> None:
        values = {name: environment.get(name, "").strip() for name in credentials}
        self._values |= {name: os.fsencode(value) for name, value in values.items() if len(value) >= SHORTEST_SECRET}

    def check(self, path: str, content: bytes) -> None:
        name = path.rpartition("/")[2]
        if _ENV_FILE.fullmatch(name) and not name.endswith(_TEMPLATE_SUFFIXES):
            raise InvalidInput(f"{path} is a file of secrets, which a release can't store", hint=_HINT)
        found = {f"the value of {name}": content.find(value) for name, value in self._values.items()}
        if key := _PRIVATE_KEY.search(content):
            found["a private key"] = key.start()
        for secret, position in found.items():
            if position >= 0:
                line = content.count(b"\n", 0, position) + 1
                raise InvalidInput(
                    f"{path}, line {line}, holds {secret}, and a release can't store a secret", hint=_HINT
                )
