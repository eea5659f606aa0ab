import click

from backstay.cli import output
from backstay.cli.listing import SHOWN, limit_option, say_if_cut
from backstay.cli.shell import Shell, optional_reason, required_reason, with_shell
from backstay.control.paging import MAX_PAGE, every_page
from backstay.control.runs import RunSummary, Unparked, cancel_runs, list_runs, park_runs, unblock_run, unpark_runs
from backstay.core.errors import InvalidInput
from backstay.core.runs import RunStatus
from backstay.core.wording import plural


@click.group("runs")
def command() -> None:
    """List runs, and cancel, park or unblock them."""


@command.command("list")
@click.option("--release", metavar="R", help="Only this release's.")
@click.option(
    "--status",
    type=click.Choice([status.value for status in RunStatus], case_sensitive=False),
    metavar="STATUS",
    help="Such as QUEUED.",
)
@limit_option(MAX_PAGE)
@with_shell
def list_(shell: Shell, release: str | None, status: str | None, limit: int | None) -> None:
    """List runs, newest first."""
    wanted = RunStatus(status) if status else None

    def page_after(last: RunSummary | None) -> list[RunSummary]:
        return shell.call(list_runs, release, wanted, MAX_PAGE, True, last)

    if shell.as_json and limit is None:
        output.json_list(every_page(page_after))
        return
    latest = shell.call(list_runs, release, wanted, limit or SHOWN)
    shell.show(latest, _render)
    say_if_cut(len(latest), limit)


def _render(runs: list[RunSummary]) -> None:
    output.table(
        ("id", "release", "status", "tenant", "updated", "held"),
        [(run.id, run.release, run.status, run.tenant, output.when(run.updated_at), run.blocked) for run in runs],
    )


@command.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--release", metavar="R", help="Every unfinished run of this release.")
@optional_reason
@with_shell
def cancel(shell: Shell, ids: tuple[str, ...], release: str | None, reason: str) -> None:
    """Give up unfinished runs. What they have already done stands."""
    cancelled = shell.call(cancel_runs, ids, release, reason)
    shell.show({"cancelled": cancelled}, lambda _: output.line(f"Cancelled {plural(len(cancelled), 'run')}."))


@command.command()
@click.argument("run", metavar="ID")
@required_reason
@with_shell
def unblock(shell: Shell, run: str, reason: str) -> None:
    """Let a held run write again."""
    shell.show(shell.call(unblock_run, run, reason), lambda found: output.line(f"Run {found.id} may write again."))


@command.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--unreadable-by", metavar="R", help="Every run whose state or payload this release can't read.")
@required_reason
@with_shell
def park(shell: Shell, ids: tuple[str, ...], unreadable_by: str | None, reason: str) -> None:
    """Set runs aside, with their state and payload, until they are brought back."""
    shell.show(
        shell.call(park_runs, reason, ids, unreadable_by),
        lambda done: output.line(f"Parked {plural(done.count, 'run')}. `backstay runs unpark` brings a run back."),
    )


@command.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--all", "every", is_flag=True, help="Every parked run.")
@optional_reason
@with_shell
def unpark(shell: Shell, ids: tuple[str, ...], every: bool, reason: str) -> None:
    """Bring back parked runs that the active release can read. The rest stay parked."""
    if every == bool(ids):
        raise InvalidInput("say which runs to bring back", hint="Give their ids, or --all.")
    batches = [shell.call(unpark_runs, ids, reason)]
    while after := batches[-1].after:
        batches.append(shell.call(unpark_runs, ids, reason, after))
    refused = {run: why for batch in batches for run, why in batch.refused.items()}
    hint = next((batch.hint for batch in batches if batch.hint), None)
    done = Unparked([run for batch in batches for run in batch.runs], refused, hint, None)
    shell.show(done, _render_unparked, ok=not refused)


def _render_unparked(done: Unparked) -> None:
    output.line(f"Brought back {plural(len(done.runs), 'run')}.")
    if done.refused:
        first = list(done.refused.values())[:3]
        output.error("\n".join([f"{plural(len(done.refused), 'run')} still parked", *first]), done.hint)
