"""The commands that take a release out of use: `rollback`, with `rehearse` to try its target, and `retire`."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from backstay.cli import ids, options, output
from backstay.cli.invocation import Invocation, pass_invocation
from backstay.control.evals import KNOWN_GOOD_PARTS
from backstay.control.stages import RetiredRelease, retire
from backstay.core.release import InFlight
from backstay.core.wording import plural

if TYPE_CHECKING:
    from backstay.control.rollback.plan import RollbackPlan
    from backstay.control.state_compat.rehearsal import Rehearsal

_MOST_LISTED = 8
_TITLE_WIDTH = 13


@click.command("rollback")
@click.argument("release", required=False, type=ids.RELEASE)
@click.option(
    "--in-flight",
    type=click.Choice(["replan", "drain", "cancel"]),
    default="replan",
    show_default=True,
    help="What becomes of the unfinished runs of the releases that it revokes.",
)
@click.option("--rolling", is_flag=True, help="Workers without the target's code go on serving until replaced.")
@click.option("--park", is_flag=True, help="Set aside the runs that the target can't read.")
@options.waive(KNOWN_GOOD_PARTS, "part of known-good")
@options.outside_state
@options.dry_run
@options.optional_reason
@options.uncontained
@pass_invocation
def rollback_command(
    cli: Invocation,
    release: str | None,
    dry_run: bool,
    in_flight: InFlight,
    rolling: bool,
    park: bool,
    waive: tuple[str, ...],
    states: dict[str, Path | None],
    reason: str,
) -> None:
    """Go back, as a whole, to a release that is known to work. It needs a --reason, unless it is a dry run.

    With no RELEASE it ends the canary or the rollout, or else takes the latest earlier release that is known-good.
    """
    from backstay.control.rollback.plan import RollbackRequest
    from backstay.control.rollback.procedure import roll_back

    # The command was typed at least as long ago as start-up took, and another rollback may have landed since.
    asked_ago = time.process_time() if rollback_command.name in sys.argv[1:4] else 0
    request = RollbackRequest(release, in_flight, waive, park, rolling=rolling)
    plan = roll_back(cli.backend, request, reason, dry_run=dry_run, states=states, asked_ago=asked_ago)
    cli.show(plan, _render_rollback, ok=plan.allowed)


def _render_rollback(plan: RollbackPlan) -> None:
    from backstay.control.rollouts import HANDOVER_SECONDS, what_to_deploy

    if plan.done_already:
        output.line(f"{plan.target} is already active: {plan.done_already}. Nothing changed.", bold=True)
        output.line("To go further back, name the release: `backstay rollback R --reason TEXT`.")
        return
    stays = ", which stays active: this ends a canary, a drain or a rollout" if plan.target == plan.active else ""
    output.line(f"Rollback from {', '.join(plan.revoked)} to {plan.target}{stays}", bold=True)
    _section("Deploy", [f"{name} {value}" for name, value in plan.labels.items()])
    _section("Changes", [", ".join(plan.changes) or "none", *(f"widens: {text}" for text in plan.widens)])
    _section("Passed over", plan.passed_over)
    output.checklist(plan.checks)
    moves = [f"{move.count:,} {move.status} under {move.release}: {move.becomes}" for move in plan.runs]
    if plan.stale_plans:
        moves.append(f"{plural(plan.stale_plans, 'planned call')}: stale, and not sent")
    moves += [f"those under {release} go on, on the workers that have its code" for release in plan.outgoing]
    moves += [
        f"requests that {release} has under `exec --listen` get up to {HANDOVER_SECONDS:g} s to finish"
        for release in plan.handed_over
    ]
    _section("Runs", moves or ["none in flight"])
    effects = [
        f"{effect.count:,} {effect.tool} by {effect.release}: {'reversible' if effect.reversible else 'irreversible'}, "
        + (f"owned by {effect.owner}" if effect.owner else "with no owner")
        for effect in plan.effects
    ]
    if plan.unknown:
        effects.append(f"{plan.unknown:,} UNKNOWN: `backstay reconcile` settles them")
    _section("Effects", effects or ["none"])
    output.on_the_wire(plan.on_the_wire)
    standing = plural(plan.standing, "effect")
    if plan.applied:
        verb = "stands" if plan.standing == 1 else "stand"
        output.line(f"{plan.target} is active. {standing} still {verb}.", bold=True)
        deploy = f"deploy {what_to_deploy(plan.target, plan.labels)}"
        if plan.outgoing:
            old = " and ".join(plan.outgoing)
            output.next_step(f"{deploy}. Until then {old} still sends; a rollback without --rolling stops it at once")
        elif plan.refusing:
            output.next_step(f"{deploy}. Until then {plural(plan.refusing, 'worker')} will refuse every turn")
        if plan.halted:
            output.next_step("writes are still halted: `backstay resume` restarts them")
        if plan.parked:
            output.next_step(f"{plural(plan.parked, 'run')} parked: `backstay runs list --status PARKED`")
        for release in dict.fromkeys(effect.release for effect in plan.effects):
            output.next_step(f"`backstay compensate --release {release}` shows how to undo what {release} did")
    elif plan.allowed:
        output.line(f"This rollback is allowed. {standing} would still stand. Nothing changed.", bold=True)
        output.next_step("run it again with --reason TEXT in place of --dry-run")
    else:
        output.line("This rollback would be refused. Nothing changed.", "red", bold=True)


def _section(title: str, lines: list[str]) -> None:
    for number, text in enumerate(lines[:_MOST_LISTED]):
        output.line(f"{'' if number else title:<{_TITLE_WIDTH}}{text}")
    output.and_more(len(lines) - _MOST_LISTED, indent=" " * _TITLE_WIDTH)


@click.command("rehearse")
@click.argument("release", type=ids.RELEASE)
@options.outside_state
@options.uncontained
@pass_invocation
def rehearse_command(cli: Invocation, release: str, states: dict[str, Path | None]) -> None:
    """Try a release's code on copies of real state, queued work and calls. Nothing is sent."""
    from backstay.control.state_compat.rehearsal import rehearse

    done = rehearse(cli.backend, release, states=states)
    cli.show(done, _render_rehearsal, ok=done.passed)


def _render_rehearsal(done: Rehearsal) -> None:
    output.checklist(done.checks)
    output.line(f"{done.release} {'passed' if done.passed else 'failed'} its rehearsal.", bold=True)


@click.command("retire")
@click.argument("release", type=ids.RELEASE)
@options.optional_reason
@pass_invocation
def retire_command(cli: Invocation, release: str, reason: str) -> None:
    """Take a release that is not active out of use. Its unfinished runs are replanned."""
    cli.show(cli.call(retire, release, reason), _render_retirement)


def _render_retirement(done: RetiredRelease) -> None:
    output.line(f"{done.release} is retired; {plural(done.replanned, 'run')} to be replanned.")
    output.on_the_wire(done.on_the_wire)
