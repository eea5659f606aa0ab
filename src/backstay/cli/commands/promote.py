from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.client.wire import Forbidden
from backstay.control.promotion import WAIVABLE_GATES, Promotion, prepare_and_promote
from backstay.core.errors import InvalidInput
from backstay.core.snapshot import CanaryScope
from backstay.core.wording import plural

_FATES = {
    "replan": "is retired; {runs} will be replanned under {release}",
    "cancel": "is retired; {runs} cancelled",
    "drain": "is draining {runs}; keep a worker on its files until `backstay status` shows it retired",
}


def canary_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that make a canary, and passes the command their `scope`: None for the active release."""

    @click.option("--to", type=click.Choice(["active", "canary"]), help="The stage. A scope implies canary.")
    @click.option("--percent", type=float, metavar="N", help="Canary: this share of runs, picked by run id.")
    @click.option("--ramp", metavar="5,25,100", help="Canary: percentages that `backstay watch` steps through.")
    @click.option("--tenant", multiple=True, metavar="NAME", help="Canary: this tenant's runs. Repeats.")
    @click.option("--worker", multiple=True, metavar="NAME", help="Canary: runs that this worker starts. Repeats.")
    @click.option("--workspace", multiple=True, metavar="NAME", help="Canary: runs started in this workspace. Repeats.")
    @wraps(command)
    def with_scope(
        cli: Invocation,
        to: str | None,
        percent: float | None,
        ramp: str | None,
        tenant: tuple[str, ...],
        worker: tuple[str, ...],
        workspace: tuple[str, ...],
        **others: Any,
    ) -> None:
        scope = _scope(percent, _percentages(ramp), list(tenant), list(worker), list(workspace))
        if scope is not None and to == "active":
            raise InvalidInput("an active release takes all the work, so it has no scope", hint="Use --to canary.")
        command(cli, scope=CanaryScope() if scope is None and to == "canary" else scope, **others)

    return with_scope


@click.command("promote")
@click.argument("release", type=ids.RELEASE)
@options.probes
@options.waive(WAIVABLE_GATES, "gate")
@options.outside_state
@options.dry_run
@options.optional_reason
@options.uncontained
@pass_invocation
@canary_options
def promote_command(
    cli: Invocation,
    release: str,
    scope: CanaryScope | None,
    probes_file: Path | None,
    waive: tuple[str, ...],
    dry_run: bool,
    states: dict[str, Path | None],
    reason: str,
) -> None:
    """Put a release into service, if it passes the gates. It runs those that it can, even in a dry run."""
    try:
        done = prepare_and_promote(
            cli.backend,
            release,
            scope=scope,
            waive=waive,
            reason=reason,
            probes_file=cli.probes_file(probes_file),
            states=states,
            dry_run=dry_run,
        )
    except Forbidden as refusal:
        # The first step that is refused may be one that needs only the role ci.
        refusal.hint = "Promoting needs a token with the role operator, for this agent."
        raise
    cli.show(done, _render_dry_run if dry_run else render_promotion, ok=done.allowed)


def _scope(
    percent: float | None, ramp: list[float], tenants: list[str], workers: list[str], workspaces: list[str]
) -> CanaryScope | None:
    """A ramp by itself starts at its first step. With any other option, it follows that."""
    if percent is not None or tenants or workers or workspaces:
        return CanaryScope(percent or 0, tenants, workers, workspaces, ramp)
    return CanaryScope(ramp[0], ramp=ramp[1:]) if ramp else None


def _percentages(ramp: str | None) -> list[float]:
    try:
        return [] if ramp is None else [float(step.strip().removesuffix("%")) for step in ramp.split(",")]
    except ValueError:
        raise InvalidInput(f"--ramp takes percentages such as 5,25,100, not {ramp!r}") from None


def _render_dry_run(plan: Promotion) -> None:
    output.checklist(plan.checks)
    fate = f"{plan.stage}{', by a rollout' if plan.outgoing else ''}" if plan.allowed else "refused"
    output.line(f"{plan.release} would be {fate}. No stage changed.", bold=True)


def render_promotion(done: Promotion) -> None:
    """Prints the checklist, and what the promotion changed."""
    output.checklist(done.checks)
    already = "" if done.changed else " already"
    if done.scope:
        output.line(f"{done.release} is{already} the canary, for {done.scope.describe()}.", bold=True)
        widens = "follow the ramp and " if done.scope.ramp else ""
        output.next_step(f"keep `backstay watch` running, to {widens}end the canary if it is worse.")
        return
    output.line(f"{done.release} is{already} active{', and rolling out' if done.outgoing else ''}.", bold=True)
    for old, count in done.outgoing.items():
        output.line(f"{old} goes on serving on {plural(count, 'worker')}, and is retired when the last has gone.")
    for old, count in done.superseded.items():
        fate = _FATES[done.in_flight].format(runs=plural(count, "unfinished run"), release=done.release)
        output.line(f"{old} {fate if count else 'had no unfinished work, and is retired'}.")
    output.on_the_wire(done.on_the_wire)
    if done.outgoing:
        output.next_step("restart the workers on the new code, one at a time. `backstay status` shows the progress")
