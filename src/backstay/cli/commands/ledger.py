from collections.abc import Iterator
from pathlib import Path

import click
from msgspec import Raw

from backstay.cli import ids, options, output
from backstay.cli.groups import Group
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.exports import ledger_page
from backstay.control.retention import Erasure, Pruned, erase, prune
from backstay.control.verification import Verification, verify_ledger
from backstay.core.wording import plural

_WHY_KEPT = {
    "open": "open, or in an unfinished run",
    "key": "holding a business key",
    "budget": "counted by a budget",
    "rollback": "needed to undo a release",
}


@click.group("ledger", cls=Group)
def ledger_command() -> None:
    """Verify the ledger, export it, prune it, and erase payloads from it."""


@ledger_command.command("verify")
@click.option("--head", metavar="DIGEST", help="A head that an earlier verify printed, and you kept elsewhere.")
@pass_invocation
def ledger_verify(cli: Invocation, head: str | None) -> None:
    """Check that no event has been edited, and print the head."""
    found = cli.call(verify_ledger, head)
    cli.show(found, _render_verification, ok=found.ok)


def _render_verification(found: Verification) -> None:
    for problem in found.problems:
        output.line(f"✗ {problem}", "red")
    if found.ok:
        pruned = f", and the hashes of {found.pruned:,} that were pruned" if found.pruned else ""
        output.line(f"The ledger verifies: {plural(found.events, 'event')}{pruned}.", "green")
        output.line(f"Head: {found.head}")


@ledger_command.command("export")
@click.option(
    "--after", type=click.IntRange(0), default=0, metavar="EVENT", help="Only events after the one with this id."
)
@pass_invocation
def ledger_export(cli: Invocation, after: int) -> None:
    """Print every event as a line of JSON, or with --json as one list."""

    def pages(after: int) -> Iterator[str]:
        more = True
        while more:
            page = cli.call(ledger_page, after)
            after, more = page.after, page.more
            yield page.lines

    if cli.as_json:
        output.json_list([Raw(line) for line in lines.split("\n")[:-1]] for lines in pages(after))
    else:
        for lines in pages(after):
            output.json_lines(lines)


@ledger_command.command("prune")
@click.option(
    "--archive",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="First add all that goes to this file, as JSON lines.",
)
@click.option("--dry-run", is_flag=True, help="Only count what would go.")
@pass_invocation
def ledger_prune(cli: Invocation, archive: Path | None, dry_run: bool) -> None:
    """Remove what is older than the policy's retention. The ledger still verifies."""
    cli.show(prune(cli.backend, archive, dry_run=dry_run), lambda done: _render_pruning(done, dry_run))


def _render_pruning(done: Pruned, dry_run: bool) -> None:
    output.line(
        f"{'Would prune' if dry_run else 'Pruned'} {plural(done.runs, 'run')}, {plural(done.writes, 'write')} and "
        f"{plural(done.reads, 'read')}, and the payloads of {plural(done.payloads, 'other call')}."
    )
    for why, count in done.kept.items():
        output.line(f"Kept {plural(count, 'old call')}: {_WHY_KEPT[why]}.")


@ledger_command.command("erase")
@click.argument("effects", metavar="[EFFECT]...", nargs=-1, type=ids.EFFECT)
@click.option("--run", "runs", type=ids.RUN, multiple=True, help="All of a run: its state and payload too. Repeats.")
@click.option("--tenant", metavar="NAME", help="All of a tenant's runs.")
@click.option("--evals", type=ids.RELEASE, multiple=True, help="A release's eval cases, but not their counts. Repeats.")
@options.required_reason
@pass_invocation
def ledger_erase(
    cli: Invocation,
    effects: tuple[str, ...],
    runs: tuple[str, ...],
    tenant: str | None,
    evals: tuple[str, ...],
    reason: str,
) -> None:
    """Erase arguments, receipts and errors for good. The ledger still verifies."""
    cli.show(cli.call(erase, reason, effects, runs, tenant, evals), _render_erasure)


def _render_erasure(done: Erasure) -> None:
    payloads = f"{plural(done.payloads, 'payload')} of {plural(done.intents, 'intent')}"
    if done.intents or done.runs or not done.evals:
        output.line(f"Erased {payloads}, and the data of {plural(done.runs, 'run')}.")
    if done.evals:
        output.line(f"Erased the cases of {plural(done.evals, 'eval result')}.")
