import click

from backstay.cli import ids, output, progress
from backstay.cli.shell import Shell, with_shell
from backstay.control.effects import ask_providers, list_unknown
from backstay.core.calls import Outcome
from backstay.core.wording import plural
from backstay.engine.reconcile import Reconciled


@click.command("reconcile")
@click.argument("effects", metavar="[EFFECT]...", nargs=-1, type=ids.UNKNOWN_EFFECT)
@with_shell
def command(shell: Shell, effects: tuple[str, ...]) -> None:
    """Ask the provider about each unknown effect, through the reconciler of the release that made it."""
    unknowns, results = shell.call(list_unknown, effects), []
    for result in ask_providers(shell.backend, unknowns):
        results.append(result)
        progress.report("Reconciling", len(results), len(unknowns))
    shell.show(results, _render)


def _render(results: list[Reconciled]) -> None:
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
