"""Finding secrets in text by their shape or their label, without knowing their values."""

import base64
import re
from collections.abc import Iterator
from typing import NamedTuple

from backstay.core.secret_names import (
    RedactionScope,
    is_credential_field,
    is_placeholder,
    is_plain_key,
    is_secret_name,
    looks_random,
    scope_of,
)


class Span(NamedTuple):
    """Where a secret lies in a text, and what to call it."""

    start: int
    end: int
    name: str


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

_LABEL_ENDS = [(word, re.compile(word + rb"""(?=[\\"'=])""")) for word in (b"key", b"token", b"secret")]
_PLAIN_HINTS = (b"passw", b"passphrase", b"bearer ", b"basic ", b"private key", b"authorization")
_ANY_HINT = re.compile(rb"key|token|secret|pass|authorization|b(?:earer|asic) |@")
_SHORT_TEXT = 200
_URL_LOGIN = re.compile(rb"://[^/\s:@]{0,200}+:[^/\s@]{0,500}+@")
_PREFIX_BYTES = [prefix.encode() for prefix in _KEY_PREFIXES]
_KEY_CHARACTERS = bytes(1 if chr(byte).isalnum() or chr(byte) in "_-./" else 0 for byte in range(256))
_KEY_RUN = b"\1" * 19


def may_hold_secret(text: bytes) -> bool:
    """A quick test of text or JSON. If it is false, neither `in_data` nor `is_secret_field` would find anything.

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
    return _has_long_run(text) and max(map(text.find, _PREFIX_BYTES)) >= 0


def _has_long_run(text: bytes) -> bool:
    return text.translate(_KEY_CHARACTERS).find(_KEY_RUN) >= 0


def redaction_marker(name: str) -> str:
    """The text that takes a secret's place."""
    return f"[redacted {re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[-100:] or 'secret'}]"


def is_secret_field(name: str, value: str) -> bool:
    """Whether a field of an argument or a receipt holds a secret."""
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
        if not is_placeholder(match[1]):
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
    """Returns the text with a mark in place of each span. Overlapping spans share one."""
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
