"""All that a release knows of OpenClaw: how it reads its config, and how to tell a secret in that config.

The config is JSON5, with `$include` and `${VAR}`, read by OpenClaw's own rules. A secret is known by its key, as
OpenClaw knows it, or by its shape. Running OpenClaw is the job of `integrations/openclaw`.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from backstay.core.errors import InvalidInput, missing_extra
from backstay.core.release import Bundle, Spec
from backstay.core.values import MIB
from backstay.manifest.reading import (
    MAX_DEPTH,
    MAX_DOCUMENT_BYTES,
    MAX_EXPANDED_TEXT,
    MAX_VALUES,
    Keys,
    Mistake,
    as_text,
    dotted,
    read_text,
)

CONFIG_NAME = "openclaw.json"
VARIABLE = re.compile(r"(\$?)\$\{([A-Z_][A-Z0-9_]*)\}")
"""Matches `${NAME}`. The first group holds the extra `$` that escapes it, if there is one."""

_MOST_NESTED_INCLUDES = 10

_SECRET_NAME = re.compile(
    r"(token|secret|pass(word|wd|phrase)|_pass|(api|access|encrypt|private|signing|secret|_).?keys?"
    r"|auth.?tag|authorization|cookie|credentials?|service.?account|webhook.?url|_dsn)$",
    re.IGNORECASE,
)
_SECRET_ENDINGS = {("auth", "value"), ("tls", "key")}
_PLAIN_HEADERS = {"accept", "content-type", "user-agent", "http-referer", "x-title", "anthropic-beta"}
_TOKEN = re.compile(
    r"(?<![\w-])(?:(?:sk-|xox[a-z]-|xapp-|gh[pousr]_|github_pat_|gsk_|xai-|AIza|hf_)(?=[\w-]{0,200}\d)[\w-]{24,}"
    r"|\d{8,10}:AA[\w-]{30,})|hooks\.slack\.com/services/\w+/\w+/\w{20,}",
    re.ASCII,
)
_IN_TEXT = re.compile(
    r"://[^\s/:@]{0,200}:[^\s/@]{1,200}@|[?&](?:\w{0,30}(?:token|secret|password|key))=[^\s&]|\bBearer +\S{8}"
    r"|PRIVATE KEY-----|--[\w-]{0,30}(?:token|secret|password|key)=\S",
    re.IGNORECASE,
)
_PAIR = re.compile(r"""(?<![\w-])([\w-]{1,80})["']?\s{0,20}[:=]\s{0,20}(["'])([^\n"']{8,})\2""")
_REFERENCE = re.compile(r"\s*(?:(?:Bearer|Basic|Bot|token) +)?|\$[A-Z][A-Z0-9_]*")


@dataclass(frozen=True)
class OpenClawConfig:
    """An OpenClaw config that has been read."""

    data: dict[str, Any]
    """The config with its includes in place, and its variables as written."""
    texts: dict[Path, str]
    """The text of each file that it was read from."""

    def get(self, *keys: str) -> Any:
        """Returns the value under these keys, or None."""
        level: Any = self.data
        for key in keys:
            level = level.get(key) if isinstance(level, dict) else None
        return level

    def text(self, *keys: str) -> str | None:
        """Returns the text under these keys, or None if it is blank or no text."""
        value = self.get(*keys)
        return (value.strip() or None) if isinstance(value, str) else None

    def variables(self) -> set[str]:
        """Returns the names of the variables that the config needs from outside."""
        texts = dict(strings(self.data))
        names = {name for text in texts.values() for escape, name in VARIABLE.findall(text) if not escape}
        for keys, text in texts.items():
            if keys[-1] == "id" and texts.get((*keys[:-1], "source")) == "env":
                names.add(text)
        own = {keys[-1] for keys, text in texts.items() if keys[:-1] == ("env", "vars") and not VARIABLE.search(text)}
        return names - own

    def settings(self) -> dict[str, Any]:
        """Returns the settings that a manifest also has, by the manifest's keys."""
        model = ("agents", "defaults", "model")
        sandbox = ("agents", "defaults", "sandbox")
        sandboxed = self.text(*sandbox, "mode") not in (None, "off")
        fallbacks = self.get(*model, "fallbacks")
        return {
            "model.id": self.text(*model) or self.text(*model, "primary"),
            "model.fallbacks": [str(name) for name in fallbacks] if isinstance(fallbacks, list) else [],
            "environment.browser_profile": self.text("browser", "defaultProfile") or "openclaw",
            # With no sandbox, its tools run on the host whatever the Docker settings say.
            "environment.network": (self.text(*sandbox, "docker", "network") or "none") if sandboxed else "host",
        }

    def literal_settings(self) -> dict[str, Any]:
        """Returns those of `settings` that use no variable, and so are the same on every machine."""
        return {key: value for key, value in self.settings().items() if not VARIABLE.search(str(value))}

    def applied_to(self, spec: Spec, path: str) -> Spec:
        """Returns the spec with this config's path and variables. Raises `InvalidInput` for a secret in the config."""
        for file, text in self.texts.items():
            _refuse_secrets(file.name, text)
        self._check_agrees_with(spec)
        credentials = sorted({*spec.runtime.credentials, *self.variables()})
        return replace(spec, runtime=replace(spec.runtime, openclaw=path, credentials=credentials))

    def _check_agrees_with(self, spec: Spec) -> None:
        """OpenClaw obeys its config, so a manifest that says otherwise would put a falsehood on the ledger."""
        for key, real in self.literal_settings().items():
            component, _, name = key.partition(".")
            declared = getattr(getattr(spec, component), name)
            if real is not None and declared != real and (declared is not None or component == "model"):
                problem = f"OpenClaw's config has {real}, and the manifest has {declared or 'none'}"
                raise Mistake((component, name), problem, hint="Give both the same value.")


def read_config(path: Path, other_roots: tuple[Path, ...] = ()) -> OpenClawConfig:
    """Reads a config and its includes, which must lie in its folder or in one of `other_roots`."""
    reader = _Reader((path.parent, *other_roots))
    data = reader.load(path, (), 0)
    if not isinstance(data, dict):
        raise InvalidInput(f"{path} is not an OpenClaw config: it must hold one object")
    return OpenClawConfig(data, reader.texts)


def read_dotenv(state: Path) -> dict[str, str]:
    """Returns the variables that OpenClaw loads from its state folder."""
    path = state / ".env"
    try:
        from dotenv import dotenv_values
    except ImportError as error:
        raise missing_extra("openclaw", "Reading OpenClaw's variables") from error
    try:
        values = dotenv_values(path, interpolate=False, encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text", hint="Save it as UTF-8.") from None
    return {name: value for name, value in values.items() if value}


def variables_here(spec: Spec) -> dict[str, str]:
    """Returns the variables that OpenClaw would load on this machine, besides those of the environment."""
    state = os.environ.get("OPENCLAW_STATE_DIR") or spec.environment.state_path or "~/.openclaw"
    return read_dotenv(Path(os.path.expanduser(state)))  # noqa: PTH111 - ~nobody must not raise


def substitute(text: str, variables: Mapping[str, str]) -> str:
    """Fills in each `${VAR}`. One that is missing or empty stays as it is written."""
    return VARIABLE.sub(lambda match: match[0][1:] if match[1] else variables.get(match[2]) or match[0], text)


def strings(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, str]]:
    """Yields each text in a value, with the keys that lead to it."""
    if isinstance(value, str):
        yield keys, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from strings(item, (*keys, key))


def _parse_json5(name: str | Path, text: str) -> Any:
    try:
        import pyjson5
    except ImportError as error:
        raise missing_extra("openclaw", "Reading an OpenClaw config") from error
    try:
        return pyjson5.decode(text, maxdepth=MAX_DEPTH)
    except pyjson5.Json5NestingTooDeep:
        raise InvalidInput(f"{name} is nested deeper than {MAX_DEPTH} levels") from None
    except pyjson5.Json5DecoderException as error:
        problem, _, rest = str(error.message).partition(" near ")
        position = int(rest.partition(",")[0] or 0)
        line = text.count("\n", 0, max(position - 1, 0)) + 1
        raise InvalidInput(f"{name} is not JSON5: line {line}: " + re.sub(r"b'(\w+)'", r"\1", problem)) from None


class _Reader:
    def __init__(self, roots: tuple[Path, ...]) -> None:
        self.texts: dict[Path, str] = {}
        self._parsed: dict[Path, Any] = {}
        self._roots = [os.path.realpath(root) for root in roots]
        self._values = 0
        self._characters = 0

    def load(self, path: Path, above: tuple[Path, ...], depth: int) -> Any:
        if path in above:
            raise InvalidInput(f"{path} includes itself, by way of {above[-1].name}")
        if len(above) > _MOST_NESTED_INCLUDES:
            raise InvalidInput(f"{above[-1]}: includes can be nested at most {_MOST_NESTED_INCLUDES} deep")
        if path not in self.texts:
            self.texts[path] = read_text(path, MAX_DOCUMENT_BYTES)
            self._parsed[path] = _parse_json5(path, self.texts[path])
        self._characters += len(self.texts[path])
        if self._characters > MAX_EXPANDED_TEXT:
            raise InvalidInput(f"{above[0]} holds more than {MAX_EXPANDED_TEXT // MIB} MiB, with its includes expanded")
        return self._resolve(self._parsed[path], (*above, path), depth)

    def _resolve(self, value: Any, files: tuple[Path, ...], depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise InvalidInput(f"{files[0]} has more than {MAX_DEPTH} levels or {MAX_VALUES:,} values")
        if isinstance(value, list):
            return [self._resolve(item, files, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        own = {key: self._resolve(item, files, depth + 1) for key, item in value.items() if key != "$include"}
        if "$include" not in value:
            return own
        names = value["$include"] if isinstance(value["$include"], list) else [value["$include"]]
        included: Any = reduce(_merge, (self.load(self._locate(name, files[-1]), files, depth) for name in names), {})
        if own and not isinstance(included, dict):
            raise InvalidInput(f"{files[-1]}: $include has keys beside it, so what it names must hold an object")
        return _merge(included, own) if own else included

    def _locate(self, name: Any, including: Path) -> Path:
        if not isinstance(name, str) or "\0" in name:
            raise InvalidInput(f"{including}: $include takes a path, or a list of paths")
        path = Path(os.path.normpath(including.parent / name))
        if not any(Path(os.path.realpath(path)).is_relative_to(root) for root in self._roots):
            raise InvalidInput(
                f"{including} includes {name}, which is outside the config's folder", hint="Move it into that folder."
            )
        return path


def _merge(base: Any, over: Any) -> Any:
    if isinstance(base, list) and isinstance(over, list):
        return base + over
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: _merge(base.get(key), item) for key, item in over.items()}
    return over


def is_secret_key(name: str) -> bool:
    """Says whether a key of the config, a variable or a flag is named like a secret."""
    return bool(_SECRET_NAME.search(name))


def literal_secrets(data: Any) -> Iterator[tuple[Keys, str]]:
    """Yields each secret that is written out in a config, with the keys that lead to it."""
    texts = dict(strings(data))
    for keys, text in texts.items():
        flag = texts.get((*keys[:-1], keys[-1] - 1), "") if keys and isinstance(keys[-1], int) else ""
        named = _is_secret_place(keys) or (flag.startswith("--") and is_secret_key(flag))
        if (named and _is_literal(text)) or _TOKEN.search(text) or _has_secret_within(text):
            yield keys, text


def variable_for(keys: Keys) -> str:
    """Returns a name for the variable that takes a secret's place."""
    if keys[:-1] == ("env", "vars"):
        return str(keys[-1])
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", "_".join(map(str, keys)))
    return re.sub(r"[^A-Z0-9]+", "_", words.upper()).strip("_")[-128:].lstrip("0123456789")


def refuse_config_secrets(path: str, content: bytes) -> None:
    """Raises `InvalidInput` if a file that is named like OpenClaw's config holds a secret, whatever it is stored as."""
    if content and path.rpartition("/")[2] == CONFIG_NAME:
        _refuse_secrets(path, as_text(content) or "")


def refuse_workspace_tokens(bundle: Bundle) -> None:
    """Raises `InvalidInput` if a file or a prompt of a release that runs on OpenClaw holds a token."""
    spec = bundle.spec
    if spec.runtime.openclaw:
        for path, digest in spec.files.items():
            refuse_tokens(path, as_text(bundle.blobs[digest]) or "")
        for prompt in spec.prompts.values():
            refuse_tokens(prompt.path, prompt.text)


def _refuse_secrets(name: str, text: str) -> None:
    if found := next(literal_secrets(_parse_json5(name, text)), None):
        keys, _ = found
        raise InvalidInput(
            f"{name} holds a secret at {dotted(keys)}, and a release can't store a secret",
            hint=f'Write "${{{variable_for(keys)}}}" there, and set that variable where OpenClaw runs.',
        )
    # A comment, or a key that a later one overrides, is stored too.
    for pair in _PAIR.finditer(text):
        if is_secret_key(pair[1]) and _is_literal(pair[3]):
            raise _secret_at(name, text, pair.start())
    refuse_tokens(name, text)


def refuse_tokens(name: str, text: str) -> None:
    """Raises `InvalidInput` if the text of the file `name` holds a token of a well-known shape."""
    if token := _TOKEN.search(text):
        raise _secret_at(name, text, token.start())


def _is_secret_place(keys: Keys) -> bool:
    names = [key for key in keys if isinstance(key, str)]
    if len(names) > 1 and names[-2] == "headers":
        return names[-1].lower() not in _PLAIN_HEADERS
    return bool(names) and (is_secret_key(names[-1]) or tuple(names[-2:]) in _SECRET_ENDINGS)


def _is_literal(text: str) -> bool:
    return not _REFERENCE.fullmatch(VARIABLE.sub(lambda match: match[0] if match[1] else "", text))


def _has_secret_within(text: str) -> bool:
    return bool(_IN_TEXT.search(VARIABLE.sub(" ", text)))


def _secret_at(name: str, text: str, position: int) -> InvalidInput:
    line = text.count("\n", 0, position) + 1
    return InvalidInput(
        f"{name}, line {line}, holds a secret, and a release can't store a secret",
        hint="Take it out, also from a comment, and keep it in the environment.",
    )
