"""The commands that undo effects: `compensate` and `items`."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

import click
from msgspec.structs import asdict

from backstay.cli import ids, options, output, progress, signals
from backstay.cli.invocation import Group, Invocation, pass_invocation, show_pages
from backstay.control.compensation.plan import CompensationPlan, Item, close_items, list_items, plan_compensation
from backstay.control.compensation.procedure import (
    CompensationProgress,
    compensate,
    missing_credentials,
)
from backstay.control.compensation.sender import EFFECTS_PER_LANE
from backstay.control.paging import every_page
from backstay.core.calls import Outcome
from backstay.core.errors import InvalidInput
from backstay.core.undoing import DEALT_WITH, SENDABLE, ItemStatus, Selection, UndoStatus
from backstay.core.wording import plural

_MOST_PROBLEMS = 10


class _Result(CompensationPlan, frozen=True, kw_only=True):
    """Where things stand afterwards, and what this command did."""

    applied: bool
    compensated: int = 0
    reconciled: int = 0
    handed_over: int = 0
    problems: list[CompensationProgress] = []
    stopped: str | None = None

    @property
    def is_finished(self) -> bool:
        return self.counts.keys() <= DEALT_WITH


@click.command("compensate")
@click.argument("effects", metavar="[EFFECT]...", nargs=-1, type=ids.EFFECT)
@click.option("--release", type=ids.RELEASE, help="Every effect of this release.")
@click.option(
    "--using", type=ids.RELEASE, help="Run this release's compensators, not those that came with each effect."
)
@click.option("--yes", is_flag=True, help="Carry the plan out.")
@click.option(
    "--parallel",
    type=int,
    default=1,
    show_default=True,
    metavar="N",
    help="The most to undo at once. One run's, tenant's or key's effects still go in order.",
)
@options.optional_reason
@pass_invocation
def compensate_command(
    cli: Invocation,
    effects: tuple[str, ...],
    release: str | None,
    using: str | None,
    yes: bool,
    parallel: int,
    reason: str,
) -> None:
    """Undo effects, newest first. Without --yes it only shows the plan.

    It is safe to stop and to run again: nothing is sent twice. What can't be undone goes to its owner.
    """
    selection = Selection(release, effects, using)
    if yes:
        result = _carry_out(cli, selection, reason, parallel)
        cli.show(result, _render_result, ok=result.is_finished)
    else:
        cli.show(_Result(**asdict(cli.call(plan_compensation, selection)), applied=False), _render_plan)


def _carry_out(cli: Invocation, selection: Selection, reason: str, parallel: int) -> _Result:
    done: Counter[str] = Counter()
    problems: list[CompensationProgress] = []
    stopped = None
    for step in _until_interrupted(cli, selection, reason, parallel):
        progress.report("Reconciling" if step.kind == "reconciled" else "Undoing", step.done, step.total)
        went_wrong = step.outcome == Outcome.UNKNOWN or (
            step.kind == "compensated" and step.outcome != Outcome.SUCCEEDED
        )
        if step.kind == "stopped":
            stopped = step.detail
        elif not went_wrong:
            done[step.kind] += 1
        elif len(problems) < _MOST_PROBLEMS:
            problems.append(step)
    return _Result(
        **asdict(cli.call(plan_compensation, selection)),
        applied=True,
        compensated=done["compensated"],
        reconciled=done["reconciled"],
        handed_over=done["handed_over"],
        problems=problems,
        stopped=stopped,
    )


def _until_interrupted(
    cli: Invocation, selection: Selection, reason: str, parallel: int
) -> Iterator[CompensationProgress]:
    """Lets the requests on the wire finish at the first Ctrl-C, since stopping at once would leave them unknown."""
    with signals.stop_request() as stop:
        yield from compensate(cli.backend, selection, reason, parallel=parallel, stop=stop)


def _render_plan(plan: _Result) -> None:
    if not plan.counts:
        output.line("No effect stands, so there is nothing to undo.")
        return
    output.line(f"The plan for {plural(sum(plan.counts.values()), 'effect')}. Nothing has been sent.", bold=True)
    _render_tools(plan)
    if newest := [left.effect for left in plan.newest if left.standing not in DEALT_WITH]:
        output.line()
        output.line("Newest first, starting with:")
        output.effects(newest[:5], "  ")
    output.line()
    if unknown := plan.count(UndoStatus.UNKNOWN):
        output.line(f"{plural(unknown, 'unknown effect')} will be reconciled first, and undone if applied.")
    if irreversible := plan.count(UndoStatus.IRREVERSIBLE):
        output.line(
            f"{plural(irreversible, 'effect')} can't be undone (no compensator, or erased), "
            "and will go to the owner as open items."
        )
    if missing := missing_credentials(plan):
        output.warning(f"The compensators need {', '.join(missing)}, which is not set here.")
    if plan.count(*SENDABLE) >= 2 * EFFECTS_PER_LANE:
        output.line("They go one at a time. If separate runs and tenants may be undone in any order, add --parallel 8.")
    _render_what_is_left(plan)
    if plan.count(*SENDABLE, UndoStatus.UNKNOWN, UndoStatus.IRREVERSIBLE):
        output.next_step(f"`{_command_line(plan.selection)}` carries it out.")
    elif plan.is_finished:
        output.line("Nothing is left to send.")


def _render_result(result: _Result) -> None:
    done = [
        f"{verb} {plural(count, noun)}"
        for verb, count, noun in (
            ("reconciled", result.reconciled, "unknown effect"),
            ("undid", result.compensated, "effect"),
            ("opened", result.handed_over, "item"),
        )
        if count
    ]
    nothing = "Nothing is left to send." if result.is_finished else "Nothing was undone."
    output.line(f"{', '.join(done).capitalize()}." if done else nothing, bold=True)
    if result.tools:
        _render_tools(result)
    if result.stopped:
        output.line(f"Stopped early: {result.stopped}.", "red")
    if failures := [step for step in result.problems if step.outcome != Outcome.UNKNOWN]:
        output.line("Not undone, and safe to try again:", "red")
        output.table(
            ("effect", "tool", "outcome", "reason"),
            [(step.effect, step.tool, step.outcome, output.brief(step.detail, 80)) for step in failures],
            "  ",
        )
        output.line("  If one is dealt with another way: `backstay items close EFFECT --reason TEXT`.", "cyan")
    _render_what_is_left(result)
    if not result.is_finished:
        output.next_step(f"`{_command_line(result.selection)}` goes on from here.")
    elif result.selection.release:
        output.next_step(f"`backstay report {result.selection.release}` writes the incident report.")


def _render_tools(plan: CompensationPlan) -> None:
    output.table(
        ("release", "tool", "compensator", "owner", "effects"),
        [
            (
                tool.release,
                tool.tool,
                tool.compensator and f"{tool.compensator} of {tool.code_of}",
                tool.owner,
                ", ".join(f"{count:,} {standing.words}" for standing, count in tool.counts.items()),
            )
            for tool in plan.tools
        ],
        "  ",
    )


def _render_what_is_left(plan: _Result) -> None:
    findings = {step.effect: step.detail for step in plan.problems if step.kind == "reconciled"}
    for effect in plan.in_doubt:
        what = f"Compensation {effect.id} of {effect.compensates}" if effect.compensates else f"Effect {effect.id}"
        if effect.outcome == Outcome.SENDING:
            output.warning(f"{what} is on the wire. If its sender has died, it will become UNKNOWN.")
        elif effect.compensates or plan.applied:
            cause = findings.get(effect.id) or effect.reason or "no answer came"
            output.warning(f"{what} is UNKNOWN: {output.brief(cause, 120)}.")
            resolve = f"backstay resolve {effect.id} --as SUCCEEDED --reason TEXT"
            output.line(f"  Look at the provider. If it was applied: `{resolve}`; if not, --as NOT_SENT.", "cyan")
    doubts = plan.count(UndoStatus.UNKNOWN, UndoStatus.ON_THE_WIRE, UndoStatus.UNDOING, UndoStatus.UNDO_UNKNOWN)
    output.and_more(doubts - len(plan.in_doubt), "`backstay effects --outcome UNKNOWN` lists them")
    if open_items := plan.count(UndoStatus.OPEN_ITEM):
        output.warning(f"{plural(open_items, 'item')} open for the owner: `backstay items list`.")
    for release in plan.live if plan.selection.release else ():
        output.warning(f"{release} is still live, and may make more. `backstay rollback` or `halt` stops it.")


def _command_line(selection: Selection) -> str:
    what = ["--release", selection.release] if selection.release else [*selection.ids]
    using = ["--using", selection.using] if selection.using else []
    return shlex.join(["backstay", "compensate", *(what if len(what) <= 3 else ["EFFECT..."]), *using, "--yes"])


@click.group("items", cls=Group)
def items_command() -> None:
    """List and close the effects that only their owner can put right."""


@items_command.command("list")
@options.only_release
@click.option("--owner", metavar="NAME", help="Only this owner's.")
@click.option("--closed", is_flag=True, help="The closed ones, with what was done about each.")
@options.limit
@pass_invocation
def items_list(cli: Invocation, release: str | None, owner: str | None, closed: bool, limit: int | None) -> None:
    """List the open items. `backstay compensate --yes` opens them."""
    status: ItemStatus = "closed" if closed else "open"

    def page(size: int, newest_first: bool, last: Item | None) -> list[Item]:
        return cli.call(list_items, release, owner, status, size, newest_first, last.id if last else None)

    show_pages(cli, page, limit, lambda items: _render_items(items, closed), f"No {status} items.")


def _render_items(items: Sequence[Item], closed: bool) -> None:
    rows = []
    for item in items:
        effect = item.effect
        detail = item.note if closed else effect.receipt
        shown = None if detail is None else output.brief(detail)
        rows.append(
            (item.id, output.when(item.since), effect.release, effect.tool, item.owner, output.arguments(effect), shown)
        )
    output.table(("id", "when", "release", "tool", "owner", "arguments", "reason" if closed else "receipt"), rows)
    if not closed:
        output.next_step("once one is put right, `backstay items close EFFECT --reason TEXT`.")


@items_command.command("close")
@click.argument("effects", metavar="[EFFECT]...", nargs=-1, type=ids.OPEN_ITEM)
@click.option("--release", type=ids.RELEASE, help="Every open item of this release.")
@click.option("--owner", metavar="NAME", help="With --release: only this owner's.")
@click.option("--reason", metavar="TEXT", required=True, help="What was done about it, for the record.")
@pass_invocation
def items_close(cli: Invocation, effects: tuple[str, ...], release: str | None, owner: str | None, reason: str) -> None:
    """Say what was done about items. Any effect that stands can be closed, and is not compensated after that."""
    if bool(effects) == bool(release) or (effects and owner):
        raise InvalidInput("say what to close", hint="Give either the effects' ids or --release R [--owner NAME].")

    def page_after(last: Item | None) -> list[Item]:
        return cli.call(list_items, release, owner, beyond=last.id if last else None)

    batches = [effects] if effects else (tuple(item.id for item in page) for page in every_page(page_after))
    closed = sum(len(cli.call(close_items, batch, reason)) for batch in batches)
    cli.show({"closed": closed}, lambda _: output.line(f"Closed {plural(closed, 'item')}."))
