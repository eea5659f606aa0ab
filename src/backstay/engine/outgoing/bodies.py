"""Reads what is sent, to tell a lookup from a change and a resend from something new. None of it is recorded."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import parse_qs, unquote

from backstay.core.values import decode

_LOOKUP_PATHS = ("/_search", "/_msearch", "/_count", "/_mget", "/chat/completions")
# Not every Get: Cognito's GetUserAttributeVerificationCode sends a message, and GetActivityTask takes a task.
_AWS_LOOKUP = re.compile(
    r"(Describe|List|AssumeRole)\w*|(Batch)?Get(Item|SecretValue)|TransactGetItems|Query|Scan"
    r"|Get(Parameters?|ParametersByPath|QueueUrl|QueueAttributes|CallerIdentity)"
)
# An authorization code is left out, since it can be spent only once.
_TOKEN_GRANT = re.compile(r"client_credentials|refresh_token|password|\S+:grant-type:(jwt-bearer|token-exchange)")
_GRAPHQL_PATH = re.compile(r"graphql|/gql\b", re.IGNORECASE)
_GRAPHQL_QUERY = re.compile(r"(?!.*\bmutation\b)\s*(query\b|fragment\b|\{)", re.DOTALL)
_LONGEST_LOOKUP = 100_000

_BOUNDARY = re.compile(r"--([^\r\n]{1,70})\r\n")
_TIME = re.compile(
    r"\d{4}-\d\d-\d\d[T +]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)?"
    r"|(?<!\d)(?P<seconds>\d{10})(\.\d+|(\d{3}){0,3})(?!\d)"
)
_RECENT_SECONDS = 600


def is_lookup(path: str, body: bytes | None, aws_target: str | None) -> bool:
    """Says whether a POST only asks for something: a token, a search, a model's answer, or a GraphQL or AWS read.

    `aws_target` is its `X-Amz-Target` header.
    """
    if aws_target:
        return bool(_AWS_LOOKUP.fullmatch(aws_target.rpartition(".")[2]))
    path = path.partition("?")[0]
    if path.endswith(_LOOKUP_PATHS):
        return True
    if body and path.endswith("/embeddings"):
        # An API of the user's own may store embeddings at such a path.
        return b'"model"' in body and b'"input"' in body
    if not body or len(body) > _LONGEST_LOOKUP:
        return False
    if b"grant_type" in body and "token" in path.lower():
        return bool(_TOKEN_GRANT.fullmatch(_field(body, "grant_type")))
    if body.startswith(b"Action=") and b"&Version=" in body:
        return bool(_AWS_LOOKUP.fullmatch(_field(body, "Action")))
    return bool(_GRAPHQL_PATH.search(path) and _GRAPHQL_QUERY.match(_field(body, "query")))


def _field(body: bytes, name: str) -> str:
    """Returns a text field of a JSON object or a form, or an empty text."""
    try:
        fields = decode(body)
    except (ValueError, RecursionError):
        return parse_qs(body.decode("latin-1")).get(name, [""])[-1]
    return value if isinstance(fields, dict) and isinstance(value := fields.get(name), str) else ""


def request_hash(path: str, body: bytes | None) -> int:
    """Hashes a request without what a client makes anew for each try: a multipart boundary, and the current time."""
    text = (body or b"").decode("latin-1")
    if boundary := _BOUNDARY.match(text):
        text = text.replace(boundary[1], "")
    return hash(_TIME.sub(_unless_recent, unquote(f"{path} {text}", "latin-1")))


def _unless_recent(found: re.Match[str]) -> str:
    moments = [float(found["seconds"] or 0)]
    with suppress(ValueError, OverflowError, OSError):
        moment = datetime.fromisoformat(found[0])
        # A time with no zone may be local or UTC.
        moments += [moment.timestamp(), moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()]
    return "" if any(abs(each - time.time()) < _RECENT_SECONDS for each in moments) else found[0]
