"""The commands that show and settle effects: `effects`, `why`, `reconcile`, `resolve` and `free`."""

import click
import msgspec

from backstay.cli import ids, options, output, progress
from backstay.cli.invocation import Invocation, pass_invocation, show_pages
from backstay.cli.options import with_search
from backstay.control.effects import Why, ask_providers, free_key, list_effects, list_unknown, resolve, why
from backstay.core.calls import Effect, Outcome
from backstay.core.errors import InvalidInput
from backstay.core.events import Event, Search
from backstay.core.fence import how_to_settle
from backstay.core.wording import plural
from backstay.engine.effects import approval_reason
from backstay.engine.reconcile import Reconciled
from backstay.engine.settlement import SETTLED


@click.command("effects")
@options.only_release
@click.option(
    "--outcome",
    type=options.Words(list(Outcome)),
    metavar="OUTCOME",
    help=f"Only those that are: {', '.join(Outcome)}.",
)
@click.option("--run", type=ids.RUN, help="Only this run's.")
@click.option("--tool", type=ids.TOOL, help="Only this tool's.")
@options.limit
@pass_invocation
@with_search
def effects_command(
    cli: Invocation,
    release: str | None,
    outcome: Outcome | None,
    run: str | None,
    tool: str | None,
    limit: int | None,
    search: Search,
) -> None:
    """List the writes in the ledger."""

    def page(size: int, newest_first: bool, last: Effect | None) -> list[Effect]:
        return cli.call(
            list_effects, release, outcome, run, tool, size, newest_first, last.id if last else None, search
        )

    show_pages(cli, page, limit, output.effects, "No effects.")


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


@click.command("reconcile")
@click.argument("effects", metavar="[EFFECT]...", nargs=-1, type=ids.UNKNOWN_EFFECT)
@pass_invocation
def reconcile_command(cli: Invocation, effects: tuple[str, ...]) -> None:
    """Ask the provider about each unknown effect, through the reconciler of the release that made it."""
    unknowns, results = cli.call(list_unknown, effects), []
    for result in ask_providers(cli.backend, unknowns):
        results.append(result)
        progress.report("Reconciling", len(results), len(unknowns))
    cli.show(results, _render_reconciled)


def _render_reconciled(results: list[Reconciled]) -> None:
    if not results:
        output.line("No unknown effects.")
        return
    output.table(
        ("id", "tool", "outcome", "detail"),
        [(item.id, item.tool, item.outcome, item.detail) for item in results],
    )
    if left := [item for item in results if item.outcome == Outcome.UNKNOWN]:
        output.line(f"{plural(len(left), 'effect')} still unknown.", "yellow")
        output.next_step(
            "reconcile again later, or `backstay resolve EFFECT --as OUTCOME --reason TEXT` once you know."
        )


@click.command("resolve")
@click.argument("effects", metavar="EFFECT...", nargs=-1, required=True, type=ids.UNKNOWN_EFFECT)
@click.option(
    "--as",
    "outcome",
    required=True,
    type=options.Words(list(SETTLED)),
    metavar="OUTCOME",
    help="SUCCEEDED; or FAILED or NOT_SENT, after which the call may be sent again.",
)
@click.option("--receipt", metavar="JSON", default="null", help="What a repeat of the call is to be given.")
@options.required_reason
@pass_invocation
def resolve_command(cli: Invocation, effects: tuple[str, ...], outcome: Outcome, receipt: str, reason: str) -> None:
    """Settle unknown effects on your own word."""
    try:
        value = msgspec.json.decode(receipt)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"--receipt is not JSON: {error}") from None
    cli.show(cli.call(resolve, effects, outcome, reason, value), output.effects)


@click.command("free")
@click.argument("effect", type=ids.EFFECT)
@options.required_reason
@pass_invocation
def free_command(cli: Invocation, effect: str, reason: str) -> None:
    """Free an effect's business key, so that the next call with that key is sent."""
    freed = cli.call(free_key, effect, reason)
    cli.show(freed, lambda _: output.line(f"The key {freed.request_key} is free. {freed.id} still stands."))
