import click

from backstay.cli import ids, output, progress
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.effects import ask_providers, list_unknown
from backstay.core.calls import Outcome
from backstay.core.wording import plural
from backstay.engine.reconcile import Reconciled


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
