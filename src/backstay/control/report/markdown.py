"""An incident as Markdown. Whatever a person or a model wrote is in a code span, so it stays text."""

import time
from collections.abc import Iterator
from itertools import starmap
from typing import Any

import msgspec

from backstay.control.health.tables import TOOL_HEADERS, release_rows, tool_rows
from backstay.control.report.formatting import code, table
from backstay.control.report.incident import Incident
from backstay.control.verification import Verification
from backstay.core.canary import Scope
from backstay.core.events import Event
from backstay.core.undoing import Standing
from backstay.core.wording import plural

_NOT_SHOWN = ("epoch", "digest", "store_time", "since", "checks", "reason", "differences")
_FOLLOWED_BY_THE_RELEASE: tuple[str, ...] = (
    "release_created",
    "promoted",
    "canary_verdict",
    "rolled_back",
    "retired",
    "drift",
)
_FOLLOWED_BY_THE_RELEASE += ("health_verdict", "health_accepted")
_HAPPENINGS = {
    "release_created": "Created",
    "promoted": "Promoted",
    "rolled_back": "Rolled back to",
    "canary_verdict": "Judged the canary",
    "health_verdict": "Judged",
    "health_accepted": "Accepted the health of",
    "bridge_added": "Added a bridge",
    "retired": "Retired",
    "drift": "Drift in",
    "halted": "Halted all writes",
    "resumed": "Resumed writes",
    "policy_set": "Set the policy",
    "state_restored": "Restored state",
    "erasure": "Erased payloads",
    "compensation_started": "Began to undo effects",
}


def as_markdown(incident: Incident, verification: Verification | None) -> str:
    return "\n\n".join(_blocks(incident, verification)) + "\n"


def _blocks(incident: Incident, verification: Verification | None) -> Iterator[str]:
    yield f"# Incident report: {code(incident.agent)} {incident.release}"
    yield f"Written from the ledger at {_when(incident.written_at)}. {_integrity(verification)}"
    changed = ", ".join(map(code, incident.changed))
    since = f" It replaced {incident.replaced}, and changed {changed}." if incident.replaced else ""
    yield f"{incident.release} is {code(incident.digest)}.{since}"
    yield "## Findings"
    yield "Each stands alone: none of them implies another."
    yield "\n".join(
        (
            f"1. **Release rolled back: {incident.rolled_back}.** {_about_the_release(incident)}",
            f"2. **State restored: {incident.state_restored}.** {_about_state(incident)}",
            f"3. **Effects undone: {incident.effects_undone}.** {_about_effects(incident)}",
        )
    )
    yield from _health(incident)
    yield from _effects(incident)
    yield "## Timeline"
    if incident.events_left_out:
        yield f"{plural(incident.events_left_out, 'earlier event')} left out; `backstay ledger export` has them."
    rows = [(_when(e.at), code(e.actor), _happening(e), code(e.facts.get("reason"))) for e in incident.timeline]
    yield table(("When", "Who", "What", "Why"), rows)


def _integrity(verification: Verification | None) -> str:
    if verification is None:
        return "The ledger was not verified."
    if verification.ok:
        return f"Its {plural(verification.events, 'event')} verify, up to the head {code(verification.head)}."
    return f"**The ledger does not verify, so this report can't be trusted:** {code(verification.problems[0])}"


def _about_the_release(incident: Incident) -> str:
    promotion, departure = incident.promotion, incident.departure
    if promotion is None:
        return f"{incident.release} was never put into service."
    if departure is None:
        return f"{incident.release} has been in service since {_when(promotion.at)}."
    did = {
        "rolled_back": f"rolled back to {departure.facts['release']}",
        "promoted": f"replaced it by promoting {departure.facts['release']}",
        "retired": "retired it",
    }[departure.kind]
    waived = f" Waived: {code(departure.facts['waived'])}." if departure.facts.get("waived") else ""
    rollout = ""
    if incident.release in departure.facts.get("outgoing", ()):
        ends = (event for event in incident.timeline if event.id > departure.id and _stops(event, incident.release))
        until = f"until {_when(end.at)}" if (end := next(ends, None)) else "and still do"
        rollout = f" It was a rollout: the workers of {incident.release} went on serving {until}."
    return (
        f"{code(departure.actor)} {did} at {_when(departure.at)}, "
        f"after {_duration(departure.at - promotion.at)} in service.{rollout}{waived}"
    )


def _stops(event: Event, release: str) -> bool:
    """Returns whether this event, which follows the start of a rollout, ended the outgoing release's service."""
    if event.kind == "retired":
        return bool(event.facts["release"] == release)
    return event.kind in ("promoted", "rolled_back") and release not in event.facts.get("outgoing", ())


def _about_state(incident: Incident) -> str:
    if not incident.restores:
        return f"The ledger has no restore, so nothing took back what {incident.release} saved."
    return " ".join(f"By {code(event.actor)} at {_when(event.at)}{_facts(event)}." for event in incident.restores)


def _about_effects(incident: Incident) -> str:
    counts = incident.effects.counts
    if not counts:
        return f"{incident.release} changed nothing outside."
    return f"Of {plural(sum(counts.values()), 'effect')}: {_counts(counts)}."


def _counts(counts: dict[Standing, int]) -> str:
    return ", ".join(f"{count:,} {standing.words}" for standing, count in reversed(counts.items()))


def _health(incident: Incident) -> Iterator[str]:
    if not any(each.runs for each in incident.health):
        return
    yield "## Health"
    rows = [(code(name) if name.startswith("sum of") else name, *row) for name, *row in release_rows(incident.health)]
    yield table(("", *(each.release for each in incident.health)), rows)
    if tools := [(release, code(tool), *row) for release, tool, *row in tool_rows(incident.health)]:
        yield table([header.capitalize() for header in TOOL_HEADERS], tools)


def _effects(incident: Incident) -> Iterator[str]:
    plan = incident.effects
    if plan.tools:
        yield "## Effects"
        yield table(
            ("Tool", "Owner", "Compensator", "Effects"),
            [(code(t.tool), code(t.owner), code(t.compensator), _counts(t.counts)) for t in plan.tools],
        )
    if standing := sum(plan.counts.values()) - plan.count(Standing.UNDONE, Standing.CLOSED):
        left = [one for one in plan.newest if one.standing != Standing.CLOSED]
        yield "### Still to be dealt with"
        rows = [
            (
                code(one.effect.id),
                code(one.effect.run),
                code(one.effect.tool),
                "erased" if one.effect.erased else code(one.effect.args),
                one.standing.words,
                code((one.compensation or one.effect).reason or one.effect.receipt),
            )
            for one in left
        ]
        yield table(("Effect", "Run", "Tool", "Arguments", "Standing", "Receipt or reason"), rows)
        if standing > len(left):
            yield f"And {standing - len(left):,} more: `backstay effects --release {incident.release} --json`."
    if incident.closed:
        yield "### Closed with a note"
        yield table(
            ("Effect", "Tool", "Closed", "By", "Note"),
            [(code(i.id), code(i.effect.tool), _when(i.since), code(i.by), code(i.note)) for i in incident.closed],
        )
        if (more := plan.count(Standing.CLOSED) - len(incident.closed)) > 0:
            yield f"And {more:,} more: `backstay items list --closed --json`."


def _happening(event: Event) -> str:
    facts = event.facts
    if event.kind == "evidence":
        name = f" {code(facts['name'])}" if facts["name"] not in ("", facts["kind"]) else ""
        summary = facts["summary"] if isinstance(facts["summary"], dict) else {}
        shown = ("passed", "withdrawn")
        counts = {key: value for key, value in summary.items() if key in shown or (isinstance(value, int) and value)}
        return f"Recorded {code(facts['kind'])}{name}{_listed(counts)}"
    if event.kind in _FOLLOWED_BY_THE_RELEASE:
        return f"{_HAPPENINGS[event.kind]} {facts['release']}{_facts(event, 'release')}"
    return f"{_HAPPENINGS[event.kind]}{_facts(event)}"


def _facts(event: Event, *said: str) -> str:
    shown = {key: value for key, value in event.facts.items() if value and key not in (*_NOT_SHOWN, *said)}
    if "scope" in shown:
        shown["scope"] = msgspec.convert(shown["scope"], Scope).describe()
    return _listed(shown)


def _listed(facts: dict[str, Any]) -> str:
    def words(key: str, value: Any) -> str:
        if value is True:
            return key
        return f"{key} {', '.join(map(str, value)) if isinstance(value, list) else value}"

    return f": {code('; '.join(starmap(words, facts.items())))}" if facts else ""


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(seconds))


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
