"""Parses JSON-RPC messages and keeps their original bytes. A client's message that is ambiguous is refused."""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NoReturn

import msgspec
from msgspec import Raw

from backstay.core.values import MIB, decode, encode

MAX_MESSAGE_BYTES = 64 * MIB
MAX_BATCH = 100
TOO_LARGE = f"a message can be at most {MAX_MESSAGE_BYTES // MIB} MiB"

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
NO_ANSWER_CODES = (-32000, -32001)
"""The SDKs answer with these when a further server, behind this one, hangs up or times out."""
ENVELOPE_ERRORS = (-32020, -32021, -32022)
"""These mean a header that contradicts the body, a capability that the client lacks, and a version not served."""

RESERVED = "io.modelcontextprotocol/"
VERSION = f"{RESERVED}protocolVersion"
CAPABILITIES = f"{RESERVED}clientCapabilities"
CLIENT = f"{RESERVED}clientInfo"
SUBSCRIPTION = f"{RESERVED}subscriptionId"
TOOLS_CHANGED = "notifications/tools/list_changed"
CANCELLED = "notifications/cancelled"
RUN, TENANT, RELEASE = "backstay/run", "backstay/tenant", "backstay/release"
CONTEXT = "backstay/context"

_MEMBERS = frozenset({"jsonrpc", "id", "method", "params", "result", "error"})
_CALL_PARAMS = frozenset({"name", "arguments", "_meta"})
_NOT_A_LETTER = re.compile("[^a-z]")
_members = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode
_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"} | dict.fromkeys(
    ("tasks/get", "tasks/update", "tasks/cancel"), "taskId"
)


class Malformed(Exception):
    """A client's message is refused. `answer` is the error to send back."""

    def __init__(self, code: int, reason: str, request_id: Any = None) -> None:
        super().__init__(reason)
        self.answer = error(request_id, code, reason)


class Message:
    """One JSON-RPC message. Its members keep their bytes unless they are replaced, so any number stays exact."""

    def __init__(self, members: dict[str, Raw]) -> None:
        self._members = members
        self.method: Any = self._value("method")
        self.id: Any = self._value("id")

    @classmethod
    def of(cls, **members: Any) -> "Message":
        """Builds a message from its members."""
        return cls(_members(encode({"jsonrpc": "2.0"} | members)))

    @cached_property
    def params(self) -> dict[str, Any]:
        """The parameters, or an empty dict if they are no object."""
        return as_object(self._value("params"))

    @cached_property
    def result(self) -> dict[str, Any]:
        """The result, or an empty dict if it is no object."""
        return as_object(self._value("result"))

    @cached_property
    def error(self) -> dict[str, Any] | None:
        """The protocol error, if the message has one."""
        error = self._value("error")
        return None if error is None else as_object(error)

    @property
    def meta(self) -> dict[str, Any]:
        """The `_meta` of the parameters."""
        return as_object(self.params.get("_meta"))

    @property
    def is_error(self) -> bool:
        """Whether it reports an error of the protocol or of a tool."""
        return self.error is not None or bool(self.result.get("isError"))

    @property
    def is_request(self) -> bool:
        """Whether it expects an answer."""
        return self.method is not None and self.id is not None

    @property
    def is_stateless(self) -> bool:
        """Whether it names its own protocol version, as requests do from 2026-07-28 on, in place of a handshake."""
        return VERSION in self.meta

    @property
    def envelope(self) -> dict[str, Any]:
        """The part of `_meta` that the gateway's own requests copy, in order to speak as this client does."""
        meta = self.meta
        return {name: meta[name] for name in (VERSION, CAPABILITIES, CLIENT) if name in meta}

    def raw(self, name: str) -> Raw:
        """Returns a member's bytes."""
        return self._members[name]

    def with_value(self, *path: str, value: Any) -> "Message":
        """Returns a copy with the value at this path replaced."""
        return Message(_replaced(self._members, path, value))

    def line(self) -> bytes:
        """Returns the message as one line of JSON, with no line break."""
        # A line break between tokens is white space in JSON, but would end the message for a reader of lines.
        return encode(self._members).replace(b"\r", b" ").replace(b"\n", b" ")

    def _value(self, name: str) -> Any:
        if name not in self._members:
            return None
        try:
            return decode(self._members[name])
        except (msgspec.DecodeError, UnicodeDecodeError):
            # A byte that is no UTF-8, or a number beyond a float's range, is no reason to lose an answer.
            return json.loads(str(self._members[name], "utf-8", "replace"))


def _replaced(members: dict[str, Raw], path: tuple[str, ...], value: Any) -> dict[str, Raw]:
    name = path[0]
    if path[1:]:
        inner = bytes(members.get(name, b""))
        value = _replaced(_members(inner) if inner.startswith(b"{") else {}, path[1:], value)
    return members | {name: Raw(encode(value))}


def as_object(value: Any) -> dict[str, Any]:
    """Returns the value if it is a JSON object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def is_id(value: Any) -> bool:
    """Whether the value can be a request's id."""
    return type(value) in (str, int)


def error(request_id: Any, code: int, message: str) -> Message:
    """Returns a JSON-RPC error."""
    return Message.of(id=request_id, error={"code": code, "message": message})


def from_server(data: bytes) -> list[Message]:
    """Parses what a server sent, leniently. Raises `ValueError` if it is no message."""
    try:
        try:
            return _split(data)
        except msgspec.DecodeError:
            # JavaScript writes half a surrogate pair when it cuts a string, which is no reason to lose an answer.
            return _split(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
    except (msgspec.DecodeError, RecursionError) as cause:
        raise ValueError(str(cause)) from None


def _split(data: bytes) -> list[Message]:
    parts = [_members(item) for item in _items(data)] if data.lstrip().startswith(b"[") else [_members(data)]
    if not all("jsonrpc" in members for members in parts):
        raise ValueError("it is not JSON-RPC")
    return [Message(members) for members in parts]


def from_client(data: bytes) -> Message | list[Message]:
    """Parses what a client sent. Raises `Malformed` for anything that two parsers could read in two ways."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise Malformed(INVALID_REQUEST, TOO_LARGE)
    data = data.removeprefix(b"\xef\xbb\xbf")
    value = None
    try:
        try:
            value = _read_strictly(data.decode())
        except KeyError as twice:
            key, value = twice.args[0], json.loads(data)
            raise Malformed(INVALID_REQUEST, f"the key {key[:100]!a} is given twice", _id_of(value)) from None
        if not isinstance(value, list):
            return _checked(data, value)
        if not 0 < len(value) <= MAX_BATCH:
            raise Malformed(INVALID_REQUEST, f"a batch holds from 1 to {MAX_BATCH} messages")
        return list(map(_checked, _items(data), value))
    except (ValueError, msgspec.DecodeError, RecursionError) as cause:
        raise Malformed(PARSE_ERROR, f"the message is not valid JSON: {cause}", _id_of(value)) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise KeyError(Counter(name for name, _ in pairs).most_common(1)[0][0])
    return members


def _no_number(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


_read_strictly = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_no_number).decode


def _id_of(value: Any) -> Any:
    found = as_object(value).get("id")
    return found if is_id(found) and str(found).isprintable() else None


def _checked(data: bytes | Raw, value: Any) -> Message:
    if problem := _problem(value):
        raise Malformed(INVALID_REQUEST, problem, _id_of(value))
    message = Message(_members(data))
    message.params = as_object(value.get("params"))
    return message


def _problem(value: Any) -> str | None:
    if not isinstance(value, dict) or value.get("jsonrpc") != "2.0":
        return 'a message is an object with "jsonrpc": "2.0"'
    # Go's parser, for one, takes "Method" for "method".
    if unknown := value.keys() - _MEMBERS:
        return f"a message has no member {min(unknown)[:100]!a}"
    if "method" not in value:
        return None if "result" in value or "error" in value else "a message needs a method, a result or an error"
    method = value["method"]
    if not isinstance(method, str) or not (method.isascii() and method.isprintable()):
        return "a method is a string of printable ASCII"
    if "id" in value and not is_id(value["id"]):
        return "a request's id is a string or an integer"
    if _NOT_A_LETTER.sub("", method.lower()) != "toolscall":
        return None
    if method != "tools/call":
        return f"the method is spelt tools/call, not {method[:100]!a}"
    if "id" not in value:
        return "tools/call needs an id, and was not sent"
    params = as_object(value.get("params"))
    if not isinstance(params.get("name"), str):
        return "tools/call needs a tool's name"
    return misspelt(params, _CALL_PARAMS)


def misspelt(given: dict[str, Any], names: Any) -> str | None:
    """Describes a key that differs from one of `names` only in case, if there is one.

    A server that ignores case would read it in place of the key that was checked.
    """
    if others := [key for key in given if key not in names]:
        by_fold = {name.casefold(): name for name in names}
        for key in others:
            if name := by_fold.get(key.casefold()):
                return f"{key!a} must be spelt {name!a}"
    return None


def routing_headers(message: Message, schema: Any = None) -> Iterator[tuple[str, str]]:
    """Yields the HTTP headers in which a stateless request repeats parts of its body. `schema` is its tool's."""
    if not message.is_stateless:
        return
    yield "mcp-protocol-version", header_value(message.meta[VERSION])
    yield "mcp-method", message.method
    if (name := message.params.get(_NAMED_BY.get(message.method, ""))) is not None:
        yield "mcp-name", header_value(name)
    yield from _argument_headers(schema, message.params.get("arguments"))


def _argument_headers(schema: Any, value: Any) -> Iterator[tuple[str, str]]:
    for name, rule in as_object(as_object(schema).get("properties")).items():
        given = as_object(value).get(name)
        if isinstance(given, dict):
            yield from _argument_headers(rule, given)
        elif isinstance(given, str | int | float) and (header := as_object(rule).get("x-mcp-header")):
            yield f"mcp-param-{header}", header_value(given)


def header_value(value: Any) -> str:
    """Returns a value as MCP spells it in a header, which is in base64 unless it is plain ASCII."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if text.isascii() and text.isprintable() and text == text.strip() and not text.startswith("=?base64?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="
