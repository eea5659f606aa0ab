import click

from backstay.cli import ids, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.effects import Why, why
from backstay.core.calls import Outcome
from backstay.core.events import Event
from backstay.core.fence import how_to_settle
from backstay.engine.effects import approval_reason


@click.command("why")
@click.argument("effect", type=ids.EFFECT)
@pass_invocation
def why_command(cli: Invocation, effect: str) -> None:
    """Show an effect's history, and the release, policy and approval that allowed it."""
    found = cli.call(why, effect)
    cli.show(found, _render_why, ok=found.intact)


def _render_why(found: Why) -> None:
    output.line(f"{found.id}  {found.tool}  {found.outcome}", bold=True)
    output.fields(
        {
            "arguments": "(erased)" if found.erased else output.json_text(found.args),
            "receipt": None if found.receipt is None else output.brief(found.receipt, 2000),
            "returned": (returned := found.observed("returned")) and output.brief(returned, 2000),
            "refused": found.code,
            "reason": found.reason,
            "run": found.run,
            "tenant": found.tenant,
            "request key": found.request_key,
            "release": f"{found.release} ({output.short_digest(found.release_digest)}){_by(found.promotion)}",
            "policy": f"{found.policy}{_by(found.policy_set)}",
            "approval": found.approval and found.approval + (f" by {found.approver}" if found.approver else ""),
            "offline": _offline(found.events),
            "compensates": found.compensates,
            "compensated by": found.compensated_by,
            "reversible": "yes" if found.reversible else "no",
            "owner": found.owner,
        }
    )
    if seen := found.observed("seen"):
        output.line()
        output.line("The tool was seen to:")
        for action in seen:
            output.line(f"  {action}")
    output.line()
    output.table(
        ("event", "when", "by", "what", "outcome", "detail"),
        [
            (
                event.id,
                output.when(event.at),
                event.actor,
                event.kind,
                event.facts.get("outcome"),
                _detail(event),
            )
            for event in found.events
        ],
    )
    if found.intact:
        output.line("Its chain of events verifies.")
    else:
        output.line("Its events have been edited; run `backstay ledger verify`.", "red")
    if found.conflict:
        output.next_step(
            f"a late answer contradicts its settlement. Check the provider, then "
            f"`backstay resolve {found.id} --as OUTCOME --reason TEXT`."
        )
    elif found.outcome == Outcome.UNKNOWN:
        output.next_step(how_to_settle(found.id))
    elif found.outcome == Outcome.AWAITING_APPROVAL:
        output.next_step(approval_reason(found.id))


def _offline(events: list[Event]) -> str | None:
    made_at = events[0].facts.get("made_at") if events else None
    return made_at and f"made at {output.when(made_at)} while the store was down, and recorded afterwards"


def _by(event: Event | None) -> str:
    if event is None:
        return ""
    waived = f", waiving {', '.join(event.facts['waived'])}" if event.facts.get("waived") else ""
    reason = f": {event.facts['reason']}" if event.facts.get("reason") else ""
    verb = {"policy_set": "set", "rolled_back": "rolled back to"}.get(event.kind, event.kind)
    return f", {verb} by {event.actor} at {output.when(event.at)}{waived}{reason}"


def _detail(event: Event) -> str | None:
    known = event.facts | (event.payload or {})
    found = next((known[name] for name in ("observed", "reason", "note", "receipt") if known.get(name)), None)
    return found and output.brief(found, 80)
