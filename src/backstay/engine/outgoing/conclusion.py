"""Turns what a tool returned or raised, and the watch's record of it, into an outcome and a report's payload."""

import os
import socket
import traceback
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from msgspec import Struct

from backstay.core.calls import Outcome
from backstay.core.errors import Failed, NotSent, Paused, Unclear
from backstay.core.outcomes import Action, ActionStatus, End, has_failed_change, judge
from backstay.core.receipts import receipt_json
from backstay.core.release import Tool
from backstay.core.schemas import Validator, compile_schema
from backstay.core.values import decode, encode, storable, to_text
from backstay.engine.outgoing import Watch
from backstay.engine.secrets import Secrets

_MOST_ACTIONS_KEPT = 20
_MOST_ERRORS = 20
_LONGEST_ACTION = 200
_APPLIED = (ActionStatus.ACCEPTED, ActionStatus.MADE, ActionStatus.UNSEEN)


class Conclusion(Struct, frozen=True):
    """The outcome of one attempt, with its evidence."""

    outcome: Outcome
    actions: list[Action] = []
    cause: Action | None = None
    """The action that decided the outcome."""
    advice: str | None = None
    """The line of the manifest that would settle such an outcome next time."""

    def reason(self, secrets: Secrets, error: BaseException | None) -> str | None:
        """Says why the attempt did not succeed, starting with the tool's own error. It is None for a success."""
        if self.outcome == Outcome.SUCCEEDED:
            return None
        parts = ["the tool returned" if error is None else secrets.describe(error)]
        if self.cause and (error is None or self.outcome == Outcome.UNKNOWN):
            parts.append(_text(secrets, self.cause))
        elif error is None:
            parts = ["the tool's result reports a failure"]
        return "; ".join([*parts, self.advice] if self.advice else parts)

    def payload(self, secrets: Secrets, value: Any, reason: str | None) -> str:
        """Returns the JSON object that the ledger keeps. `value` is what the tool returned."""
        if reason is None:
            fields = secrets.payload(value, None)
        elif value is None:
            fields = to_text({"reason": reason})
        else:
            fields = f'{{"reason":{to_text(reason)},"returned":{secrets.receipt(value).decode()}}}'
        if not self.actions:
            return fields
        seen = [_text(secrets, action) for action in self.actions[:_MOST_ACTIONS_KEPT]]
        if more := self.actions[_MOST_ACTIONS_KEPT:]:
            seen.append(f"and {len(more)} more")
        return f'{fields[:-1]},"seen":{to_text(seen)}}}'

    @property
    def only_gets(self) -> bool:
        """Whether the tool sent HTTP GETs, and was not seen to change anything."""
        has_gets = bool(self.actions) and any(each.is_request and not each.is_lookup for each in self.actions)
        return has_gets and not any(each.is_change for each in self.actions)


_PLAIN_SUCCESS = Conclusion(Outcome.SUCCEEDED)


def _text(secrets: Secrets, action: Action) -> str:
    return secrets.text(storable(str(action)))[:_LONGEST_ACTION]


def outcome_of(error: BaseException | None, is_write: bool) -> Outcome:
    """Returns the outcome of an attempt that was not watched."""
    if error is None:
        return Outcome.SUCCEEDED
    if isinstance(error, NotSent):
        return Outcome.NOT_SENT
    return Outcome.FAILED if isinstance(error, Failed) or not is_write else Outcome.UNKNOWN


def is_declared_error(tool: Tool, error: BaseException) -> bool:
    """Says whether the error's class, or the manifest, says what became of the write."""
    return isinstance(error, Failed | NotSent | Unclear | Paused) or _means_failure(tool, error)


def _means_failure(tool: Tool, error: BaseException) -> bool:
    return not isinstance(error, NotSent | Unclear | TimeoutError) and _is_named(error, tool.failed_on)


def conclude(tool: Tool, watch: Watch | None, value: Any, error: BaseException | None) -> Conclusion:
    """Decides how an attempt ended, and closes its watch. What the tool or its manifest says outranks what was seen."""
    if error is not None:
        return _after_raising(tool, watch, error)
    if tool.failed_when is not None and tool.effect == "write" and _matches(tool.failed_when, value):
        return Conclusion(Outcome.FAILED, watch.close() if watch else [])
    if watch is None:
        return _PLAIN_SUCCESS

    flag = _failure_flag(value) if type(value) is dict else None
    if flag == "ok":
        watch.note_slack_receipt(value.get("error"))
    actions = watch.close()
    # After a command or a file write, such a flag is news of the result, as of tests that ran and failed.
    if flag and all(action.is_request for action in actions if action.is_change and action.answer in _APPLIED):
        return _judged(tool, watch, "raised", None, flag)
    if _reads_as_error(value) and (has_failed_change(actions) or _changed_nothing(watch)):
        return _judged(tool, watch, "raised", None, flag)
    return _judged(tool, watch, "returned", None, flag) if actions else _PLAIN_SUCCESS


def _after_raising(tool: Tool, watch: Watch | None, error: BaseException) -> Conclusion:
    actions = watch.close() if watch else []
    if watch and isinstance(error, Paused) and not watch.runs_an_agent:
        # The framework will run the tool again from its start, which would repeat any change made so far.
        verdict = judge([action for action in actions if action.answer != ActionStatus.UNSEEN], "raised")
        if verdict.outcome == Outcome.UNKNOWN:
            return Conclusion(verdict.outcome, actions, verdict.cause, "a tool must pause before its first change")
    if _means_failure(tool, error):
        return Conclusion(Outcome.FAILED, actions)
    if watch is None or isinstance(error, Failed | NotSent | Unclear):
        return Conclusion(outcome_of(error, tool.effect == "write"), actions)
    # A plain TimeoutError may be the call's own deadline, unless it came from connecting.
    may_be_cut_short = not isinstance(error, Exception) or type(error) is TimeoutError
    return _judged(
        tool, watch, "interrupted" if may_be_cut_short and error is not watch.connect_error else "raised", error
    )


def _judged(tool: Tool, watch: Watch, end: End, error: BaseException | None, flag: str | None = None) -> Conclusion:
    """Judges a closed watch. Before it calls a write not applied, it looks for what the watch could have missed."""
    actions = watch.actions
    verdict = judge(actions, end)
    if verdict.outcome in (Outcome.FAILED, Outcome.NOT_SENT) or (error is not None and verdict.cause):
        actions += _implied_by(watch, error, verdict.outcome != Outcome.UNKNOWN)
        verdict = judge(actions, end)
    advice = _advice(tool, actions, verdict.cause, error, flag) if verdict.outcome == Outcome.UNKNOWN else None
    return Conclusion(verdict.outcome, actions, verdict.cause, advice)


def _failure_flag(receipt: dict[Any, Any]) -> str | None:
    """Returns the key by which a receipt says that the call failed, as `{"ok": false}` does."""
    return "ok" if receipt.get("ok") is False else "success" if receipt.get("success") is False else None


def _reads_as_error(result: Any) -> bool:
    """Says whether a result is an error in one of the forms that tools use for a model, such as `Error: no order`."""
    if type(result) is dict:
        status = result.get("status")
        is_only_error = len(result) == 1 and isinstance(result.get("error"), str) and result["error"] != ""
        return is_only_error or result.get("is_error") is True or (type(status) is str and status == "error")
    return type(result) is str and result[:6].lower() == "error:"


def _changed_nothing(watch: Watch) -> bool:
    """Says whether the tool attempted no change, and has no channel that can't be watched."""
    return not any(each.is_change for each in [*watch.actions, *_implied_by(watch, None, seems_unapplied=True)])


def _implied_by(watch: Watch, error: BaseException | None, seems_unapplied: bool) -> Iterator[Action]:
    """Yields what the tool's error and its code add to the record. Only a write that `seems_unapplied` needs more."""
    from backstay.engine.outgoing.reach import unseen_channel  # Only a failure needs it.

    errors, actions = _chain(error), watch.actions
    changes = [action for action in actions if action.is_change]
    # An audit event comes before the system call, so only the error shows that a path was never opened or run.
    if changes and changes[-1].answer == ActionStatus.MADE and _was_denied(changes[-1], errors):
        changes[-1].answer = ActionStatus.REFUSED
        seems_unapplied = True
    if not seems_unapplied:
        return
    if not any(action.answer in (ActionStatus.NO_CONNECTION, ActionStatus.UNANSWERED) for action in actions):
        if any(isinstance(each, ConnectionRefusedError | socket.gaierror) for each in errors):
            yield Action("connect", "a socket", ActionStatus.NO_CONNECTION, is_change=False)
        elif not actions and any(isinstance(each, ConnectionError | TimeoutError) for each in errors):
            # The error is about a connection, and none was seen.
            yield Action("use", "a connection", ActionStatus.UNSEEN)
            return
    frames = [frame for each in errors for frame, _ in traceback.walk_tb(each.__traceback__)]
    if channel := unseen_channel(watch, frames, errors):
        yield Action("use", channel, ActionStatus.UNSEEN)


def _was_denied(action: Action, errors: list[BaseException]) -> bool:
    denials = FileNotFoundError | FileExistsError | PermissionError | IsADirectoryError | NotADirectoryError
    paths = [str(each.filename) for each in errors if isinstance(each, denials)]
    names = [*paths, *map(os.path.basename, paths)] if action.verb == "run" else paths
    return action.status is None and action.target in names


def _chain(error: BaseException | None) -> list[BaseException]:
    """Lists an error, its causes and the members of its groups."""
    errors = [] if error is None else [error]
    for each in errors:
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (each.__cause__, each.__context__, *members):
            if other is not None and len(errors) < _MOST_ERRORS and not any(other is known for known in errors):
                errors.append(other)
    return errors


def _advice(
    tool: Tool, actions: list[Action], cause: Action | None, error: BaseException | None, flag: str | None
) -> str | None:
    """Returns the line of the manifest that would settle such an unknown outcome next time, if one would."""
    if cause is None:
        return None
    if cause.answer in (ActionStatus.UNANSWERED, ActionStatus.IN_FLIGHT):
        hosts = {action.target for action in actions if action.answer == ActionStatus.ACCEPTED and action.is_request}
        if error is None and not tool.destinations and hosts and cause.is_request and cause.target not in hosts:
            line = f"destinations: [{', '.join(sorted(hosts))}]"
            return f"if {cause.target} is no part of the effect, give the tool `{line}`"
    elif error is None:
        schema = f"{{properties: {{{flag}: {{const: false}}}}}}" if flag else "SCHEMA"
        return f"if such a result means that nothing changed, give the tool `failed_when: {schema}`"
    elif cause.answer != ActionStatus.ACCEPTED and not isinstance(error, TimeoutError):
        name = type(error).__name__
        return f"if {name} always means that nothing changed, give the tool `failed_on: [{name}]`"
    return None


def _is_named(error: BaseException, names: list[str]) -> bool:
    """Says whether the error's class, or a base of it, is listed as `Name` or as `package.Name`."""
    return isinstance(error, Exception) and any(
        name == kind.__name__ and (not module or module.partition(".")[0] == kind.__module__.partition(".")[0])
        for module, _, name in (listed.replace(":", ".").rpartition(".") for listed in names)
        for kind in type(error).__mro__
    )


def _matches(schema: dict[str, Any], receipt: Any) -> bool:
    """Says whether a receipt matches a tool's `failed_when`."""
    value = decode(receipt_json(receipt))
    # In JSON Schema, `properties` and `pattern` pass any value of another type, which would make None a failure.
    if "type" not in schema:
        for keywords, kind in ((("properties", "required"), dict), (("pattern",), str)):
            if any(keyword in schema for keyword in keywords) and not isinstance(value, kind):
                return False
    # Likewise, `properties` alone would pass an object that lacks them.
    if "required" not in schema and isinstance(value, dict) and not value.keys() >= schema.get("properties", {}).keys():
        return False
    return _validator(encode(schema)).is_valid(value)


@lru_cache(maxsize=256)
def _validator(schema: bytes) -> Validator:
    return compile_schema(decode(schema))
