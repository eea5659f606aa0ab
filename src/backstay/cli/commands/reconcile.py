import click

from backstay.cli import output
from backstay.cli.shell import Shell, with_shell
from backstay.control.settling import ask_providers, list_unknown
from backstay.core.calls import Outcome
from backstay.core.wording import plural
from backstay.engine.reconcile import Reconciled


@click.command("reconcile")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@with_shell
def command(shell: Shell, ids: tuple[str, ...]) -> None:
    """Ask the provider about each unknown effect, through the reconciler of the release that made it."""
    unknowns = shell.call(list_unknown, ids)
    shell.show(list(output.progress(ask_providers(shell.backend, unknowns), "Reconciling", len(unknowns))), _render)


def _render(results: list[Reconciled]) -> None:
    if not results:
        output.line("Nothing is unknown.")
        return
    output.table(
        ("id", "tool", "outcome", "detail"),
        [(item.id, item.tool, item.outcome, item.detail) for item in results],
    )
    if left := [item for item in results if item.outcome == Outcome.UNKNOWN]:
        output.line(f"{plural(len(left), 'effect')} still unknown.", "yellow")
        output.next_step("reconcile again later, or `backstay resolve ID --as OUTCOME --reason TEXT` once you know.")
