import click

from backstay.cli import ids, options, output
from backstay.cli.listing import show_pages
from backstay.cli.searching import with_search
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.effects import list_effects
from backstay.core.calls import Effect, Outcome
from backstay.core.events import Search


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
