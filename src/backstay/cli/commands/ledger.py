from collections.abc import Iterator

import click
from msgspec import Raw

from backstay.cli import ids, options, output
from backstay.cli.groups import Group
from backstay.cli.shell import Shell, with_shell
from backstay.control.erasing import Erasure, erase
from backstay.control.exports import ledger_page
from backstay.control.verification import Verification, verify_ledger
from backstay.core.wording import plural


@click.group("ledger", cls=Group)
def command() -> None:
    """Verify the ledger, export it, and erase payloads from it."""


@command.command()
@click.option("--head", metavar="DIGEST", help="A head that an earlier verify printed, and you kept elsewhere.")
@with_shell
def verify(shell: Shell, head: str | None) -> None:
    """Check that no event has been edited, and print the head."""
    found = shell.call(verify_ledger, head)
    shell.show(found, _render_verification, ok=found.ok)


def _render_verification(found: Verification) -> None:
    for problem in found.problems:
        output.line(f"✗ {problem}", "red")
    if found.ok:
        output.line(f"The ledger verifies: {plural(found.events, 'event')}.", "green")
        output.line(f"Head: {found.head}")


@command.command()
@click.option(
    "--after", type=click.IntRange(0), default=0, metavar="EVENT", help="Only events after the one with this id."
)
@with_shell
def export(shell: Shell, after: int) -> None:
    """Print every event as a line of JSON, or with --json as one list."""

    def pages(after: int) -> Iterator[str]:
        more = True
        while more:
            page = shell.call(ledger_page, after)
            after, more = page.after, page.more
            yield page.lines

    if shell.as_json:
        output.json_list([Raw(line) for line in lines.split("\n")[:-1]] for lines in pages(after))
    else:
        for lines in pages(after):
            output.json_lines(lines)


@command.command("erase")
@click.argument("effects", metavar="[EFFECT]...", nargs=-1, type=ids.EFFECT)
@click.option("--run", "runs", type=ids.RUN, multiple=True, help="All of a run: its state and payload too. Repeats.")
@click.option("--tenant", metavar="NAME", help="All of a tenant's runs.")
@click.option("--evals", type=ids.RELEASE, multiple=True, help="A release's eval cases, but not their counts. Repeats.")
@options.required_reason
@with_shell
def erase_(
    shell: Shell,
    effects: tuple[str, ...],
    runs: tuple[str, ...],
    tenant: str | None,
    evals: tuple[str, ...],
    reason: str,
) -> None:
    """Erase arguments, receipts and errors for good. The ledger still verifies."""
    shell.show(shell.call(erase, reason, effects, runs, tenant, evals), _render_erasure)


def _render_erasure(done: Erasure) -> None:
    payloads = f"{plural(done.payloads, 'payload')} of {plural(done.intents, 'intent')}"
    if done.intents or done.runs or not done.evals:
        output.line(f"Erased {payloads}, and the data of {plural(done.runs, 'run')}.")
    if done.evals:
        output.line(f"Erased the cases of {plural(done.evals, 'eval result')}.")
