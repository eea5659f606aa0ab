"""Checks of a remote caller's arguments. The operations trust callers in their own process to have made them."""

import re
from typing import Any

import msgspec

from backstay.client.wire import AnyOperation, Forbidden, signature_of
from backstay.core.calls import AttemptReport, Call, fingerprint_of, within_run
from backstay.core.errors import InvalidInput
from backstay.core.offline import OfflineBatch, OfflineRead
from backstay.core.record import LARGEST_COUNT, Record
from backstay.core.runs import RunEntry, RunExit, StateSave
from backstay.core.schemas import is_digest_of
from backstay.core.values import (
    MAX_ARGUMENTS_BYTES,
    MAX_DEPTH,
    MAX_NAME_LENGTH,
    MAX_RECEIPT_BYTES,
    MAX_STATE_BYTES,
    MAX_TEXT_LENGTH,
    MIB,
    checked_name,
    decode,
    encode,
)
from backstay.core.workers import Attestation
from backstay.engine.effects import effect_of, find_intent
from backstay.engine.operations import Context, Role
from backstay.engine.reconcile import Finding, cannot_ask, record_finding
from backstay.engine.run_state import Submission
from backstay.server.limits import check_nesting
from backstay.store.commits import MAX_BATCH

_ID = re.compile("[0-9a-f]{21}")
_HEX = re.compile("[0-9a-f]{0,64}")
_SLOT = re.compile("[0-9a-f]{32}[.:][0-9a-f]{1,32}")
_REDACTION = re.compile(r"\[redacted \w{1,128}\]")
_MAX_ATTESTATION_BYTES = 8 * MIB
_MOST_PAYLOAD_BYTES = MAX_RECEIPT_BYTES + 2**16
"""A receipt, with room for a reason and for what the tool was seen to do."""


class _Payload(Record, frozen=True, forbid_unknown_fields=True):
    """The keys that an outcome's payload may have. Payloads are merged, so another key could rewrite the arguments."""

    receipt: Any = None
    reason: str = ""
    returned: Any = None
    seen: list[str] = []


def checked_arguments(
    context: Context, role: Role, operation: AnyOperation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Returns an operation's arguments by name, or raises if one is malformed or needs a higher role."""
    arguments = signature_of(operation).arguments(args, kwargs)
    for name, value in arguments.items():
        if name not in signature_of(operation).untyped:
            _check_argument(name, value)
    if operation is record_finding and role != Role.OPERATOR:
        _check_has_reconciler(context, arguments["asked"].effect.id)
    return arguments


def _check_argument(name: str, value: Any) -> None:
    match value:
        case str():
            _require("\0" not in value, f"{name} can't hold a NUL character")
        case int():
            _require(0 <= value <= LARGEST_COUNT, f"{name} is a whole number from 0 to {LARGEST_COUNT}")
        case list() | tuple():
            for item in value:
                _check_argument(name, item)
        case Attestation():
            _require(len(encode(value)) <= _MAX_ATTESTATION_BYTES, "an attestation can be at most 8 MiB")
        case OfflineBatch():
            _check_offline(value)
        case Finding():
            _require(len(encode(value)) <= _MOST_PAYLOAD_BYTES, "a finding can be at most 1 MiB")


def _check_offline(batch: OfflineBatch) -> None:
    _check_ids(batch.id, batch.worker)
    _require(len(batch.records) <= MAX_BATCH, f"a batch holds at most {MAX_BATCH} records")
    for record in batch.records:
        checked_name(record.release, "a release")
        if isinstance(record, OfflineRead):
            _check_ids(record.id)
            checked_name(record.policy, "a policy")
            _require(_HEX.fullmatch(record.digest), "a read's digest is a hash")
            _check_json(record.request, "a read's request", 2 * MAX_ARGUMENTS_BYTES, dict[str, Any])
            _check_json(record.answer, "a read's answer", _MOST_PAYLOAD_BYTES, _Payload)


def _check_has_reconciler(context: Context, intent_id: str) -> None:
    """Refuses a worker's finding for a tool that has no reconciler, since that would let it `resolve` the effect."""
    with context.read() as tx:
        effect = effect_of(tx, context.catalog, find_intent(tx, intent_id))
        spec = context.catalog.release(tx, effect.release).spec
    if effect.tool not in spec.tools or cannot_ask(spec, effect):
        raise Forbidden(
            f"no reconciler can speak for {effect.id}, so only an operator can settle it",
            hint=f"`backstay resolve {effect.id} --as OUTCOME --reason TEXT`",
        )


def check_record(context: Context, record: Any) -> None:
    """Raises `InvalidInput` if a hot operation's request is malformed."""
    match record:
        case Call():
            _check_call(record)
            _check_digest(context, record)
        case AttemptReport():
            _check_ids(record.intent_id, record.token)
            _require(_HEX.fullmatch(record.head), "a report's head is a hash")
            _check_json(record.payload, "a report's payload", _MOST_PAYLOAD_BYTES, _Payload)
        case StateSave():
            _check_holder(record)
            _check_counts(record.version, record.revision)
            _check_json(record.body, "the state", MAX_STATE_BYTES)
            _require(all(map(_SLOT.fullmatch, record.unseen)), "unseen lists request slots")
        case RunEntry():
            _check_holder(record)
            _check_ids(record.worker)
            if record.message and record.message.digest is not None:
                checked_name(record.message.digest, "a message's digest")
        case Submission():
            pass  # Its payload is any JSON, and `submit` checks that and the names.
        case RunExit():
            _check_holder(record)
        case _:
            for name, value in msgspec.structs.asdict(record).items():
                _check_argument(name, value)


def _check_call(call: Call) -> None:
    _check_holder(call)
    _check_ids(
        call.token, call.worker, *call.unconfirmed_effects, *call.asked, *([] if call.intent is None else [call.intent])
    )
    _check_counts(call.turn, call.checkpoint, call.planned.epoch if call.planned else 0)
    for name in (call.release, call.tenant, call.planned and call.planned.release):
        if name is not None:
            checked_name(name, "a call's release or tenant")
    # A model may have made the name up, and that is recorded as a refusal.
    _require(len(call.tool) <= MAX_NAME_LENGTH and "\0" not in call.tool, "a tool's name is too long, or holds NUL")
    _require(_HEX.fullmatch(call.digest) and _HEX.fullmatch(call.fingerprint), "digest and fingerprint are hashes")
    _require(_HEX.fullmatch(call.head or ""), "a plan's head is a hash")
    _require(call.slot is None or _SLOT.fullmatch(call.slot), "a slot is FINGERPRINT.ORDINAL or FINGERPRINT:DIGEST")
    _require(len(call.problem or "") <= MAX_TEXT_LENGTH * 2, "a call's problem is too long")
    text = encode(call.args)
    _require(max(len(text), len(call.key or "") // 2) <= MAX_ARGUMENTS_BYTES, "the arguments can be at most 4 MiB")
    check_nesting(text, MAX_DEPTH)
    if call.context is not None:
        _check_json(encode(call.context).decode(), "a call's context", MAX_ARGUMENTS_BYTES, dict[str, Any])
    if given := call.as_given:
        _require(_HEX.fullmatch(given.digest) and _HEX.fullmatch(given.fingerprint), "an identity is two hashes")
    # The approver reads the redacted copy, and the approval binds the digest.
    _require(call.redacted is None or _only_redacts(call.redacted, call.args), "redacted differs from the arguments")
    if call.problem:
        return
    _require(isinstance(call.args, dict), "arguments are an object")
    if call.slot:
        identities = (call.digest, within_run(call.run, call.digest))
        own = call.key is not None or any(
            call.fingerprint == fingerprint_of(call.tenant, call.tool, each) for each in identities
        )
        _require(own and call.slot[:32] == call.fingerprint, "the call's fingerprint and slot are not its own")


def _check_digest(context: Context, call: Call) -> None:
    """Checks a call's digest if its tool is in the cached snapshot. If not, the decision under the lock checks it."""
    snapshot = context.catalog.cached
    release = snapshot.live.get(call.release) if snapshot else None
    if release and not call.problem and (tool := release.spec.tools.get(call.tool)):
        _require(is_digest_of(call.digest, call.args, tool.schema), "the call's digest is not that of its arguments")


def _only_redacts(shown: Any, real: Any) -> bool:
    """Returns whether `shown` equals `real`, apart from parts that are replaced by redaction markers."""
    if isinstance(real, dict):
        return isinstance(shown, dict) and _only_redacts([*shown, *shown.values()], [*real, *real.values()])
    if isinstance(real, list):
        return isinstance(shown, list) and len(shown) == len(real) and all(map(_only_redacts, shown, real))
    if isinstance(shown, str) and len(kept := _REDACTION.split(shown)) > 1:
        return _is_made_of(str(real), kept)
    return type(shown) is type(real) and bool(shown == real)


def _is_made_of(text: str, pieces: list[str]) -> bool:
    """Returns whether the text is these pieces in order, with at least one character between each two."""
    first, *middle, last = pieces
    position = len(first)
    for piece in middle:
        if (position := text.find(piece, position + 1)) < 0:
            return False
        position += len(piece)
    return text.startswith(first) and text[position + 1 :].endswith(last) and position < len(text)


def _check_json(text: str, what: str, limit: int, shape: Any = Any) -> None:
    """Checks JSON text that the ledger stores unchanged, and exports within one line."""
    raw = text.encode()
    _require(len(raw) <= limit, f"{what} can be at most {limit // MIB} MiB")
    _require(b"\n" not in raw and b"\r" not in raw, f"{what} must be JSON on one line")
    check_nesting(raw, MAX_DEPTH + 1)
    try:
        msgspec.convert(decode(raw), shape)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"{what} is malformed: {str(error)[:200]}") from None


def _check_holder(record: Call | StateSave | RunEntry | RunExit) -> None:
    checked_name(record.run, "a run id")
    _check_ids(record.holder)


def _check_ids(*ids: str) -> None:
    # An intent's id names its chain of events; an empty one would name the agent's own.
    _require(all(map(_ID.fullmatch, ids)), "an id is 21 lowercase hexadecimal digits")


def _check_counts(*counts: int) -> None:
    _require(all(0 <= count <= LARGEST_COUNT for count in counts), "a count is negative or too large")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidInput(message)
