"""Finds secrets without knowing their values: by a name, by the look of a value, or by a label in a text."""

import base64
import re
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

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

# Ids that only name a key, such as AWS's AKIA…, are left out: a compensator needs them to delete it.
_KEY_PREFIXES = (
    *("sk-", "sk_live_", "sk_test_", "rk_live_", "rk_test_", "whsec_", "gsk_", "xai-", "hf_", "AIza", "ya29.", "SG."),
    *("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "npm_", "pypi-", "shpat_", "tvly-"),
    *("xoxb-", "xoxp-", "xoxa-", "xoxs-", "xoxe-", "xapp-", "hooks.slack.com/services/", "discord.com/api/webhooks/"),
)
_PREFIX = "|".join(map(re.escape, _KEY_PREFIXES))
_KEY = re.compile(rf"(?:{_PREFIX})(?:(?<=/)[\w/-]{{20,}}|(?<=SG\.)[\w-]{{16,}}\.[\w-]{{16,}}|[\w-]{{16,}})", re.ASCII)
# A name that only starts like a key, such as `hf_hub_download_Llama3_8B_Instruct`.
_WORDS = re.compile(r"(?>(?:(?:[A-Z]?[a-z]++|[A-Z]++){1,3}\d*+|\d++[A-Za-z]?)(?:[_-]|$)){5,}")
# The header alone is no key: code that handles keys mentions it.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?s:.){0,200}?[A-Za-z0-9+/]{40}"
    r"[A-Za-z0-9+/=\s\\]*(?:-----END [A-Z0-9 ]{0,50}-----)?"
)
_URL_PASSWORD = re.compile(r"""://[^\s/:@"'<>]{0,200}:([^\s/?#"'<>]{1,500})@""")
_QUERY_VALUE = re.compile(r"""[?&;]([\w.-]{1,60})=([^\s&#"'<>\\]*[^\s&#"'<>\\.,;)])""")
_SCHEME = re.compile(r"(Bearer|bearer|Basic) +([\w.~+/-]{7,}[\w+/-]=*)", re.ASCII)
# With no scheme before it, an `authorization` is often a payment's id.
_AUTHORIZATION = re.compile(r"[\w-]+ +(\S+)")
_QUOTED_FIELD = re.compile(r"""(["'])([\w-]{3,60})\1: ?(["'])((?:(?!\3)[^\\\n]|\\.){4,4096}+)\3""")
_LABELLED = re.compile(
    r"""(?i:(key|token|secret|pass(?:word|wd|phrase)?|pwd|authorization|cookie)(?: provided)?)\\?["']?"""
    r"""( ?[:=] ?|, (?=b?["'])| (?=["']))(?:b?\\?(["'])((?:(?!\3)[^\n]){1,4096}?)\\?\3"""
    r"""|(?:(?i:token|bot|api-?key) )?([^\s&"'<>,;]{0,4096}[^\s&"'<>,;.:)}\]]))"""
)
_FLAG = re.compile(r"--([\w-]{3,60}) +([^\s\"'-][^\s\"']*)")
_LABEL_START = re.compile(r"(?:[A-Za-z]+ )?[\w-]*$")
_SIGNED_TOKEN = re.compile(r"(?<![\w-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{8,}|(?<=/bot)\d{6,12}:[\w-]{30,}", re.ASCII)
_SIGNATURES = ("sig", "signature", "x-amz-signature", "x-goog-signature", "appid")
# Stripe gives this to the customer's browser, which a replayed receipt must still be able to do.
_CHECKOUT_SECRET = re.compile(r"(pi|seti|cs)_\w+_secret_\w+")

# A label may go on with what `_normalized` drops, as in `api_key_prod` and `accessTokenV2`.
_LABEL_END = rf"""(?=(?:{_SUFFIXES.pattern}|[^a-z\\"'=]){{0,20}}[\\"'=])""".encode()
_LABEL_ENDS = [(word, re.compile(word + _LABEL_END)) for word in (b"key", b"token", b"secret")]
_PLAIN_HINTS = (b"passw", b"passphrase", b"bearer ", b"basic ", b"private key", b"authorization")
_ANY_HINT = re.compile(rb"key|token|secret|pass|authorization|b(?:earer|asic) |@")
_SHORT_TEXT = 200
_URL_LOGIN = re.compile(rb"://[^/\s:@]{0,200}+:[^/\s@]{0,500}+@")
# There is one pattern for each character that ends a key's prefix. `re` skips quickly to a fixed first character, so on
# a long text these few are several times faster than a search for each prefix, or than one pattern for all.
_AFTER_PREFIX = {
    end: "|".join(f"(?<={re.escape(prefix)})" for prefix in _KEY_PREFIXES if prefix.endswith(end))
    for end in sorted({prefix[-1] for prefix in _KEY_PREFIXES})
}
_KEY_STARTS = [re.compile(rf"[{end}](?=[\w/-]{{16}})(?:{after})".encode()) for end, after in _AFTER_PREFIX.items()]
_KEY_CHARACTERS = bytes(1 if chr(byte).isalnum() or chr(byte) in "_-./" else 0 for byte in range(256))
_KEY_RUN = b"\1" * 19


class RedactionScope(IntEnum):
    """Where a value is redacted."""

    NOWHERE = 0
    MESSAGES = 1
    """As a whole word in errors. It is short or a plain word, so arguments and receipts may hold it by chance."""
    EVERYWHERE = 2


class Span(NamedTuple):
    """Where a secret lies in a text, and what to call it."""

    start: int
    end: int
    name: str


@lru_cache(maxsize=4096)
def _normalized(name: str) -> str:
    """Returns `stripe_api_key` for `stripeApiKey`, `Stripe-API-Key` and `STRIPE_API_KEY_PROD`."""
    words = [word.lower() for word in _WORD.findall(name)]
    while len(words) > 1 and _SUFFIXES.fullmatch(words[-1]):
        words.pop()
    return "_".join(words)


@lru_cache(maxsize=4096)
def is_credential_field(name: str) -> bool:
    """Says whether a field of this name holds a secret in anyone's data. A bare `token` or `key` is often an id."""
    return bool(_CREDENTIAL_ENDING.search(_normalized(name)))


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Says whether a variable is named like a secret: `STRIPE_KEY` is, and `SORT_KEY` and `MAX_TOKENS` are not."""
    if is_credential_field(name):
        return True
    normal = _normalized(name)
    *_, before, last = "", *normal.split("_")
    if last in ("key", "token"):
        return not _NOT_SECRET.fullmatch(before) or bool(_SERVICE_KEY.search(normal))
    return bool(_SECRET_ENDING.search(normal))


def is_plain_key(name: str) -> bool:
    """Says whether the name says only "key", so that its value must show that it is a secret."""
    return _normalized(name).rpartition("_")[2] == "key" and not is_credential_field(name)


def _is_placeholder(value: str) -> bool:
    """Says whether the value only stands for a secret, as `${TOKEN}` and `****` do."""
    return bool(_PLACEHOLDER.fullmatch(value))


def looks_random(value: str) -> bool:
    """Says whether the value looks generated, and not chosen by a person."""
    if any(not (run.isalpha() or run.isdigit()) for run in _LONG_RUN.findall(value)):
        return True
    kinds = (str.islower, str.isupper, str.isdigit)
    return len(value) >= 20 and not {" ", "."} & set(value) and all(any(map(kind, value)) for kind in kinds)


def scope_of(name: str, value: str, *, declared: bool = False) -> RedactionScope:
    """Returns where to redact the value of a secret. `declared` means that its owner said that it is one."""
    if len(value) < _SHORTEST or _COMMON_VALUES.fullmatch(value.lower()):
        return RedactionScope.NOWHERE
    is_plain = bool(_PLAIN_WORDS.fullmatch(value))
    if declared:
        return RedactionScope.EVERYWHERE if len(value) >= _SHORTEST_IN_DATA else RedactionScope.MESSAGES
    is_location = _PATH.fullmatch(value) or _ADDRESS.fullmatch(value)
    if _is_placeholder(value) or is_location or (is_plain and value[0].isdigit() and len(value) < 8):
        return RedactionScope.NOWHERE
    if is_plain_key(name) or "://" in value:
        is_key = looks_random(value) or (_normalized(name) != "key" and _UUID.search(value))
        return RedactionScope.EVERYWHERE if is_key else RedactionScope.NOWHERE
    return (
        RedactionScope.EVERYWHERE
        if len(value) >= (_SHORTEST_PHRASE if is_plain else _SHORTEST_IN_DATA)
        else RedactionScope.MESSAGES
    )


def may_hold_secret(text: bytes) -> bool:
    """Tests text or JSON quickly. If it is false, neither `in_data` nor `is_secret_field` would find anything.

    Every call pays for it, and plain searches are many times faster than one regular expression.
    """
    lower = text.lower()
    if len(text) < _SHORT_TEXT and not _ANY_HINT.search(lower) and not _has_long_run(text):
        return False
    if max(map(lower.find, _PLAIN_HINTS)) >= 0 or (lower.find(b"@") >= 0 and _URL_LOGIN.search(lower)):
        return True
    for word, pattern in _LABEL_ENDS:
        if lower.find(word) >= 0:
            labels = {lower[max(0, found.end() - 20) : found.end()] for found in pattern.finditer(lower)}
            if any(is_credential_field(label.decode("latin-1")) for label in labels):
                return True
    return _may_hold_key(text)


def _may_hold_key(text: bytes) -> bool:
    return _has_long_run(text) and any(pattern.search(text) for pattern in _KEY_STARTS)


def _has_long_run(text: bytes) -> bool:
    return text.translate(_KEY_CHARACTERS).find(_KEY_RUN) >= 0


def redaction_marker(name: str) -> str:
    """Returns the text that takes a secret's place."""
    return f"[redacted {re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[-100:] or 'secret'}]"


def is_secret_field(name: str, value: str) -> bool:
    """Says whether a field of an argument or a receipt holds a secret."""
    if name.lower() in ("authorization", "proxy-authorization"):
        return bool((header := _AUTHORIZATION.fullmatch(value)) and looks_random(header[1]))
    return (
        is_credential_field(name)
        and scope_of(name, value) != RedactionScope.NOWHERE
        and not _CHECKOUT_SECRET.match(value)
    )


def keys_in(text: str) -> Iterator[Span]:
    """Finds private keys, and API keys of well-known shapes."""
    for match in _PRIVATE_KEY.finditer(text):
        yield Span(*match.span(), "private_key")
    if not _may_hold_key(text.encode(errors="replace")):
        return
    for match in _KEY.finditer(text):
        before = text[max(0, match.start() - 3) : match.start()]
        starts_word = not re.search(r"[A-Za-z0-9]\Z", before) or re.search(r"(\\[nrt]|%[0-9A-F]{2})$", before)
        if starts_word and looks_random(match[0]) and not _WORDS.fullmatch(match[0]):
            yield Span(*match.span(), "key")


def in_data(text: str) -> Iterator[Span]:
    """Finds what is a secret beyond doubt. A compensator or a replay may need everything else."""
    if not may_hold_secret(text.encode(errors="replace")):
        return
    yield from keys_in(text)
    for match in _URL_PASSWORD.finditer(text):
        if not _is_placeholder(match[1]):
            yield Span(*match.span(1), "password")
    for match in _QUERY_VALUE.finditer(text):
        if is_secret_field(match[1], match[2]):
            yield Span(*match.span(2), match[1])
    for match in _QUOTED_FIELD.finditer(text):
        if is_secret_field(match[2], match[4]):
            yield Span(*match.span(4), match[2])
    for match in _SCHEME.finditer(text):
        if _is_login(match[2]) if match[1] == "Basic" else scope_of("token", match[2]) == RedactionScope.EVERYWHERE:
            yield Span(*match.span(2), "authorization")


def in_message(text: str) -> Iterator[Span]:
    """Finds what is probably a secret. People and models read a message, and no code depends on it."""
    yield from in_data(text)
    for match in _SIGNED_TOKEN.finditer(text):
        yield Span(*match.span(), "token")
    for match in _QUERY_VALUE.finditer(text):
        name, value = match.groups()
        if (is_secret_name(name) and scope_of(name, value)) or (name.lower() in _SIGNATURES and looks_random(value)):
            yield Span(*match.span(2), name)
    for match in _FLAG.finditer(text):
        if is_secret_name(match[1]) and scope_of(match[1], match[2]) == RedactionScope.EVERYWHERE:
            yield Span(*match.span(2), match[1])
    position = 0
    while found := _LABELLED.search(text, position):
        start = _LABEL_START.search(text, max(0, found.start() - 40), found.start())
        name, group = (start[0] if start else "") + found[1], 4 if found[3] else 5
        # A value that is no secret may itself hold a label, as in "key: token=…".
        position = max(found.end(2), found.end() - 200)
        if is_secret_name(name) and not is_plain_key(name) and "[redacted" not in found[group]:
            # In "password: too short" the plain word is prose.
            is_assigned = is_credential_field(name) and (found[2] == "=" or bool(found[3]) or not found[5].isalpha())
            if scope_of(name, found[group]) >= (RedactionScope.MESSAGES if is_assigned else RedactionScope.EVERYWHERE):
                yield Span(*found.span(group), name.rpartition(" ")[2])
                position = found.end()


def without(text: str, spans: Iterator[Span]) -> str:
    """Returns the text with a marker in place of each span. Overlapping spans share one."""
    parts: list[str] = []
    position = 0
    for span in sorted(spans):
        if span.start >= position:
            parts += text[position : span.start], redaction_marker(span.name)
        position = max(position, span.end)
    return "".join([*parts, text[position:]]) if parts else text


def _is_login(encoded: str) -> bool:
    try:
        login = base64.b64decode(encoded, validate=True).decode()
    except ValueError:
        return False
    return ":" in login and login.isprintable()
