from collections.abc import Iterator

import click

from backstay.cli import output
from backstay.cli.listing import SHOWN, limit_option, say_if_cut
from backstay.cli.shell import Shell, with_shell
from backstay.control.effects import list_effects
from backstay.control.paging import MAX_PAGE
from backstay.core.calls import Effect, Outcome


@click.command("effects")
@click.option("--release", metavar="R", help="Only this release's.")
@click.option(
    "--outcome",
    type=click.Choice([outcome.value for outcome in Outcome], case_sensitive=False),
    metavar="OUTCOME",
    help="Such as UNKNOWN.",
)
@click.option("--run", metavar="ID", help="Only this run's.")
@click.option("--tool", metavar="NAME", help="Only this tool's.")
@limit_option()
@with_shell
def command(
    shell: Shell,
    release: str | None,
    outcome: str | None,
    run: str | None,
    tool: str | None,
    limit: int | None,
) -> None:
    """List the writes in the ledger, oldest first."""
    wanted = Outcome(outcome) if outcome else None

    def pages(most: int | None) -> Iterator[list[Effect]]:
        beyond, left = None, most
        while left != 0:
            size = min(left or MAX_PAGE, MAX_PAGE)
            page = shell.call(list_effects, release, wanted, run, tool, size, most is not None, beyond)
            yield page
            if len(page) < size:
                return
            beyond, left = page[-1].id, left and left - len(page)

    if shell.as_json and limit is None:
        output.json_list(pages(None))
        return
    latest = [effect for page in pages(limit or SHOWN) for effect in page][::-1]
    shell.show(latest, output.effects if latest else lambda _: output.line("No effects."))
    say_if_cut(len(latest), limit)
