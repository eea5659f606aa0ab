"""Telling a secret from a setting, by its name and by the look of its value."""

import re
from enum import IntEnum
from functools import lru_cache


class RedactionScope(IntEnum):
    """Where a value is redacted."""

    NOWHERE = 0
    MESSAGES = 1
    """As a whole word in errors. It is short or a plain word, so arguments and receipts may hold it by chance."""
    EVERYWHERE = 2


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SUFFIXES = re.compile(r"prod|production|live|test|dev|staging|sandbox|old|new|base|b|v|value|str")
_CREDENTIAL_ENDING = re.compile(
    r"(pass(word|wd|phrase)|(api|private|secret|secret_?access|signing|encryption|subscription)_?key"
    r"|(access|refresh|auth|bearer|api|bot|id|security|private)_?token|(client|api|app|webhook|signing)_?secret)$"
)
_SECRET_ENDING = re.compile(
    r"(token|secret|api_?keys|credentials?|authorization|cookie|(webhook|hook)_url"
    r"|_(pass|pwd|pw|pat|dsn|auth|webhook)|^(pass|auth|dsn))$"
)
# Before "key" or "token", these words name an id, a position or a piece of text.
_NOT_SECRET = re.compile(
    r"sort|partition|hash|range|primary|foreign|unique|duplicate|index|row|column|field|group|order|lookup|search"
    r"|cache|object|bucket|file|storage|prefix|message|dedup|dedupe|idempotency|business|request|project|issue|space"
    r"|public|publishable|site|page|next|prev|previous|last|continuation|pagination|paging|cursor|sync|delta|resume"
    r"|scroll|start|end|stop|eos|bos|pad|unk|sep|mask|max|min|per|lock|lease|task|cancel|cancellation|undo"
    r"|change|card|payment|source|device|push|share|client|sheet|spreadsheet|document|folder"
)
# After a provider's name, as in AZURE_STORAGE_KEY, these name a service or the first of its two keys.
_SERVICE_KEY = re.compile(r"_(storage|search|payment|primary)_key$")
_COMMON_VALUES = re.compile(
    r"admin|administrator|changeit|changeme|default|demo|development|disabled|dummy|elastic|empty|enabled|example"
    r"|false|guest|local|localhost|minio|minioadmin|mongo|mysql|neo4j|none|null|ollama|optional|pass|password"
    r"|placeholder|postgres|postgresql|production|rabbitmq|redis|required|root|secret|string|test|testing|token|true"
    r"|undefined|unset|unused|user|authorization|x-api-key|api-key|same-origin|include"
)
_PLACEHOLDER = re.compile(r"\$\{.*|\$[A-Z_]+|\{.*\}|<.*>|\[redacted.*|%\(?\w*\)?s|[*xX.\u2022-]+|[A-Z]+(_[A-Z]+)+")
_PATH = re.compile(r"(~|\.{0,2})/([a-z0-9_./-]*|.*\.[a-z]{2,5})|[\w./-]+\.(json|pem|key|txt|toml|ya?ml)")
# A secret's address in AWS, Google Cloud or 1Password, and a token's contract on a blockchain.
_ADDRESS = re.compile(r"arn:aws[\w-]*:\S+|projects/[^/]+/secrets/\S+|op://.+|0x[0-9a-fA-F]{40}")
_PLAIN_WORDS = re.compile(r"[A-Z]?[a-z]+([ _.-][a-z]+)*|[A-Z]+|[\d.]+")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_SHORTEST, _SHORTEST_IN_DATA, _SHORTEST_PHRASE = 4, 8, 16


@lru_cache(maxsize=4096)
def _normalized(name: str) -> str:
    """Returns `stripe_api_key` for `stripeApiKey`, `Stripe-API-Key` and `STRIPE_API_KEY_PROD`."""
    words = [word.lower() for word in _WORD.findall(name)]
    while len(words) > 1 and _SUFFIXES.fullmatch(words[-1]):
        words.pop()
    return "_".join(words)


@lru_cache(maxsize=4096)
def is_credential_field(name: str) -> bool:
    """Whether a field of this name holds a secret in anyone's data. A bare `token` or `key` is often an id."""
    return bool(_CREDENTIAL_ENDING.search(_normalized(name)))


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether a variable is named like a secret: `STRIPE_KEY` is, and `SORT_KEY` and `MAX_TOKENS` are not."""
    if is_credential_field(name):
        return True
    normal = _normalized(name)
    *_, before, last = "", *normal.split("_")
    if last in ("key", "token"):
        return not _NOT_SECRET.fullmatch(before) or bool(_SERVICE_KEY.search(normal))
    return bool(_SECRET_ENDING.search(normal))


def is_plain_key(name: str) -> bool:
    """Whether the name says only "key", so that its value must show that it is a secret."""
    return _normalized(name).rpartition("_")[2] == "key" and not is_credential_field(name)


def is_placeholder(value: str) -> bool:
    """Whether the value only stands for a secret, as `${TOKEN}` and `****` do."""
    return bool(_PLACEHOLDER.fullmatch(value))


def looks_random(value: str) -> bool:
    """Whether the value looks generated, and not chosen by a person."""
    if any(not (run.isalpha() or run.isdigit()) for run in _LONG_RUN.findall(value)):
        return True
    kinds = (str.islower, str.isupper, str.isdigit)
    return len(value) >= 20 and not {" ", "."} & set(value) and all(any(map(kind, value)) for kind in kinds)


def scope_of(name: str, value: str, *, declared: bool = False) -> RedactionScope:
    """Where to redact the value of a secret. `declared` means that its owner said that it is one."""
    if len(value) < _SHORTEST or _COMMON_VALUES.fullmatch(value.lower()):
        return RedactionScope.NOWHERE
    is_plain = bool(_PLAIN_WORDS.fullmatch(value))
    if declared:
        return RedactionScope.EVERYWHERE if len(value) >= _SHORTEST_IN_DATA else RedactionScope.MESSAGES
    is_location = _PATH.fullmatch(value) or _ADDRESS.fullmatch(value)
    if is_placeholder(value) or is_location or (is_plain and value[0].isdigit() and len(value) < 8):
        return RedactionScope.NOWHERE
    if is_plain_key(name) or "://" in value:
        is_key = looks_random(value) or (_normalized(name) != "key" and _UUID.search(value))
        return RedactionScope.EVERYWHERE if is_key else RedactionScope.NOWHERE
    return (
        RedactionScope.EVERYWHERE
        if len(value) >= (_SHORTEST_PHRASE if is_plain else _SHORTEST_IN_DATA)
        else RedactionScope.MESSAGES
    )
