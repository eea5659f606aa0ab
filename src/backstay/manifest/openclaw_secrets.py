"""Secrets written out in an OpenClaw config. They are known by their key, as OpenClaw knows them, or by their shape."""

import re
from collections.abc import Iterator
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.release import Runtime
from backstay.manifest.mistakes import Keys, dotted
from backstay.manifest.openclaw import VARIABLE, parse_json5, strings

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


def is_secret_key(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def literal_secrets(data: Any) -> Iterator[tuple[Keys, str]]:
    texts = dict(strings(data))
    for keys, text in texts.items():
        flag = texts.get((*keys[:-1], keys[-1] - 1), "") if keys and isinstance(keys[-1], int) else ""
        named = _is_secret_place(keys) or (flag.startswith("--") and is_secret_key(flag))
        if (named and _is_literal(text)) or _TOKEN.search(text) or _has_secret_within(text):
            yield keys, text


def variable_for(keys: Keys) -> str:
    """A name for the variable that takes a secret's place."""
    if keys[:-1] == ("env", "vars"):
        return str(keys[-1])
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", "_".join(map(str, keys)))
    return re.sub(r"[^A-Z0-9]+", "_", words.upper()).strip("_")[-128:].lstrip("0123456789")


def refuse_secrets(name: str, text: str) -> None:
    if found := next(literal_secrets(parse_json5(name, text)), None):
        keys, _ = found
        raise InvalidInput(
            f"{name} holds a secret at {dotted(keys)}, and a release can't store a secret",
            hint=f'Write "${{{variable_for(keys)}}}" there, and set that variable where OpenClaw runs.',
        )
    # A comment, or a key that a later one overrides, is stored too.
    for pair in _PAIR.finditer(text):
        if is_secret_key(pair[1]) and _is_literal(pair[3]):
            raise _at(name, text, pair.start())
    refuse_tokens(name, text)


def refuse_tokens(name: str, text: str) -> None:
    if token := _TOKEN.search(text):
        raise _at(name, text, token.start())


def _is_secret_place(keys: Keys) -> bool:
    names = [key for key in keys if isinstance(key, str)]
    if len(names) > 1 and names[-2] == "headers":
        return names[-1].lower() not in _PLAIN_HEADERS
    return bool(names) and (is_secret_key(names[-1]) or tuple(names[-2:]) in _SECRET_ENDINGS)


def _is_literal(text: str) -> bool:
    return not _REFERENCE.fullmatch(VARIABLE.sub(lambda match: match[0] if match[1] else "", text))


def _has_secret_within(text: str) -> bool:
    return bool(_IN_TEXT.search(VARIABLE.sub(" ", text)))


def _at(name: str, text: str, position: int) -> InvalidInput:
    line = text.count("\n", 0, position) + 1
    return InvalidInput(
        f"{name}, line {line}, holds a secret, and a release can't store a secret",
        hint="Take it out, also from a comment, and keep it in the environment.",
    )


def runtime_secrets(runtime: Runtime) -> list[str]:
    """Its credentials. OpenClaw's list is of every variable in its config, so there the name tells a mere setting."""
    return [name for name in runtime.credentials if runtime.openclaw is None or is_secret_key(name)]
