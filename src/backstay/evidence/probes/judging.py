"""Compares what a probe did with what it expects."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from backstay.core.calls import Outcome
from backstay.core.keys import MISSING_FIELD
from backstay.core.release import Environment, Spec
from backstay.core.values import canonical, encode
from backstay.core.workers import environment_differences
from backstay.evidence.contained.fake_api import fits
from backstay.evidence.probes import AT_IMPORT, ProbeResult, Seen, SeenCall
from backstay.evidence.probes.file import Expectation, ExpectedCall

_SHOWN = 200
_REDIRECT = "; add it to the tool's destinations or, if a variable points there, set that under env in the probes file"
_USE_DATABASE = "; that was stopped. If it needs a database, give it a scratch one under databases in the probes file"
_MAYBE_DATABASE = re.compile(r"a connection|a DNS lookup|a change to .*\.(db|sqlite3?|duckdb),")


def problems_of(seen: Seen, expect: Expectation, release: str, spec: Spec) -> list[str]:
    """Lists how a run differs from the expectation. If it was stopped or raised, only that is listed."""
    causes = [f"it tried {what}{_how_to_allow(what)}" for what in seen.stopped]
    misfits = environment_differences(seen.environment, spec.environment)
    causes += [f"the worker doesn't fit {release}: {why}" for why in misfits]
    if causes:
        return causes
    if seen.error:
        return [seen.error + _advice(seen.error)]
    return list(_call_problems(seen.calls, expect.calls, release)) or [
        *_traffic_problems(seen, expect),
        *_environment_problems(seen, expect),
    ]


def fail_writes_that_only_get(results: list[ProbeResult]) -> list[ProbeResult]:
    """Fails the probes of each write that sent nothing but GETs, in every probe in which it succeeded.

    The watch takes a GET for a read, so an error after one would be `FAILED`, and the effect could be sent twice.
    """
    only_gets: dict[str, bool] = {}
    for seen in (result.seen for result in results):
        for call in (call for call in seen.calls if call.outcome == Outcome.SUCCEEDED):
            is_all = call.only_gets and not (seen.databases or seen.browser)
            only_gets[call.tool] = only_gets.get(call.tool, True) and is_all

    def judged(result: ProbeResult) -> ProbeResult:
        problems = [
            f"{tool} is a write, but it was only seen to send GETs. If they change something, give it "
            "`gets_write: true`; if it changes nothing, `effect: read`; or else script answers that make it write"
            for tool in dict.fromkeys(call.tool for call in result.seen.calls)
            if only_gets.get(tool)
        ]
        return replace(result, status="failed", problems=result.problems + problems) if problems else result

    return [judged(result) for result in results]


def _how_to_allow(stopped: str) -> str:
    if stopped.endswith("declared destination"):
        return _REDIRECT
    if stopped.endswith(f"declared destination{AT_IMPORT}"):
        return "; add it under hosts in the probes file or, if a variable points there, set that under env"
    return _USE_DATABASE if _MAYBE_DATABASE.match(stopped) else ""


def _call_problems(calls: list[SeenCall], expected: list[ExpectedCall] | None, release: str) -> Iterator[str]:
    if expected is None:
        expected = [ExpectedCall(call.tool) for call in calls]
        if not calls:
            yield "it called no tool"
    names, wanted_names = [call.tool for call in calls], [call.tool for call in expected]
    if names != wanted_names:
        yield _differs("the calls", names, wanted_names)
        return
    for call, wanted in zip(calls, expected, strict=True):
        because = f" ({call.reason}){_advice(call.reason)}" if call.reason else ""
        if call.release != release:
            yield f"{call.tool} ran under {call.release}, not {release}"
        if wanted.effect not in (None, call.effect):
            yield f"{call.tool} is a {call.effect}, expected a {wanted.effect}"
        if wanted.args is not None and canonical(encode(call.args)) != canonical(encode(wanted.args)):
            yield _differs(f"the arguments of {call.tool}", call.args, wanted.args)
        if wanted.decision not in (None, call.decision):
            yield f"the fence's decision on {call.tool} was {call.decision}, expected {wanted.decision}{because}"
        elif call.outcome != wanted.ending:
            yield f"{call.tool} ended {call.outcome}, expected {wanted.ending}{because}"


def _traffic_problems(seen: Seen, expect: Expectation) -> Iterator[str]:
    if expect.requests is not None:
        lines = [wanted.request for wanted in expect.requests]
        if not _contains(seen.requests, lines):
            yield _differs("the requests", seen.requests, lines)
        else:
            for line, body, wanted in zip(seen.requests, seen.bodies, expect.requests, strict=True):
                if wanted.body is not None and not _contains(body, wanted.body):
                    yield _differs(f"the body of {line}", body, wanted.body)
    if expect.browser is not None and not _contains(seen.browser, expect.browser):
        yield _differs("the browser's actions", seen.browser, expect.browser)


def _environment_problems(seen: Seen, expect: Expectation) -> Iterator[str]:
    yield from environment_differences(seen.environment, expect.environment)
    for part in Environment.__struct_fields__:
        if (wanted := getattr(expect.environment, part)) and getattr(seen.environment, part) is None:
            yield f"nothing attested its {part}, expected {wanted}"


def _contains(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return isinstance(value, dict) and all(key in value and _contains(value[key], wanted[key]) for key in wanted)
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(_contains, value, wanted))
    if isinstance(wanted, str):
        return wanted == "*" or (isinstance(value, str) and fits(wanted, value))
    return bool(value == wanted) and isinstance(value, bool) == isinstance(wanted, bool)


def _differs(what: str, value: Any, wanted: Any) -> str:
    has, needs = (msgspec.json.encode(item).decode() for item in (value, wanted))
    # From just before the first difference, so that a long value still shows it.
    same = next((index for index, pair in enumerate(zip(has, needs, strict=False)) if pair[0] != pair[1]), 0)
    start = max(same - _SHOWN // 2, 0)
    return f"{what}: got {_excerpt(has, start)}, expected {_excerpt(needs, start)}"


def _excerpt(text: str, start: int) -> str:
    end = start + _SHOWN
    return ("…" if start else "") + text[start:end] + ("…" if len(text) > end else "")


def missing_key(reason: str | None) -> str | None:
    """Returns the key of a `KeyError` that the reason quotes."""
    found = re.search(r"KeyError: '([\w-]+)'", reason or "")
    return found[1] if found else None


def missing_context(reason: str) -> str | None:
    """Returns the path of the field that a tool, or its key, failed to find in the call's context."""
    found = re.search(rf"{MISSING_FIELD}([\w.-]+)", reason)
    return found[1] if found else None


def _advice(reason: str) -> str:
    if field := missing_context(reason):
        return f"; give {field} under context, or name a module:function there that builds the context"
    key = missing_key(reason)
    if key is None:
        return ""
    if key.isupper():
        return f"; a probe inherits no variables, so give {key} under env"
    return f"; if {key} comes from the API, script it under answers"
