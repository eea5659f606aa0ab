"""The commands for the ledger and the store as a whole: `ledger`, `report`, `backup` and `restore`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
from msgspec import Raw

from backstay.cli import ids, options, output
from backstay.cli.invocation import Group, Invocation, pass_invocation
from backstay.client import local_actor
from backstay.control.exports import ledger_page
from backstay.control.retention import Erasure, Pruned, erase, prune
from backstay.control.verification import Verification, verify_ledger
from backstay.core.errors import InvalidInput
from backstay.core.wording import plural

if TYPE_CHECKING:
    from backstay.control.backup import Backup, RestoreReview
    from backstay.control.recovery import RecoveryReport

_WHY_KEPT = {
    "open": "open, or in an unfinished run",
    "key": "holding a business key",
    "budget": "counted by a budget",
    "rollback": "needed to undo a release",
}
_NOT_SHOWN = ("epoch", "digest", "store_time", "outcome")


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


@click.command("report")
@click.argument("release", type=ids.RELEASE)
@click.option("--no-verify", is_flag=True, help="Don't verify the whole ledger, which takes a while if it is large.")
@pass_invocation
def report_command(cli: Invocation, release: str, no_verify: bool) -> None:
    """Write a release's incident report in Markdown, from the ledger alone.

    It has three separate findings: release rolled back, state restored, effects undone.
    """
    from backstay.control.incident import as_markdown, report_incident

    incident = cli.call(report_incident, release)
    verification = None if no_verify else cli.call(verify_ledger)
    markdown = as_markdown(incident, verification)
    cli.show(
        msgspec.structs.asdict(incident) | {"ledger": verification, "markdown": markdown},
        lambda _: output.verbatim(markdown),
        ok=verification is None or verification.ok,
    )


@click.command("backup")
@click.argument("file", type=options.FILE)
@pass_invocation
def backup_command(cli: Invocation, file: Path) -> None:
    """Copy the whole store, with every agent in it, to a new file. Workers can keep running."""
    from backstay.control.backup import back_up

    made = back_up(cli.store, file, local_actor())
    cli.show(made, _render_backup, ok=not made.problems)


def _render_backup(made: Backup) -> None:
    what = f"{', '.join(made.agents)} as of {output.when(made.taken_at)}"
    output.line(f"Backed up {what} to {made.path} ({made.bytes / 1e6:,.1f} MB).", bold=True)
    output.line("It holds arguments, receipts and state, so keep it private. Restored, it comes up halted.")
    for problem in made.problems:
        output.line(f"✗ {problem}", "red")
    if made.problems:
        output.line("The store is damaged, and so is this backup: `restore` will need --accept-damage.", "red")


@click.command("restore")
@click.argument("file", required=False, type=options.EXISTING_FILE)
@click.option("--in-place", is_flag=True, help="The database was restored by other means: halt it, as a backup is.")
@click.option(
    "--export", "exports", type=options.EXISTING_FILE, multiple=True, help="A newer `ledger export`. Repeats."
)
@click.option("--trust-token", "trusted", type=ids.TOKEN, multiple=True, help="Let this token work again. Repeats.")
@click.option("--accept-damage", is_flag=True, help="Use a backup or an export that doesn't match its hashes.")
@pass_invocation
def restore_command(
    cli: Invocation,
    file: Path | None,
    in_place: bool,
    exports: tuple[Path, ...],
    trusted: tuple[str, ...],
    accept_damage: bool,
) -> None:
    """Restore a backup into an empty store, halted, and show what to check before resuming.

    With no FILE it shows that again. With --export it lists what the store has forgotten, and puts those effects back
    on the ledger, so that they are not repeated.
    """
    from backstay.control.backup import damage_in, restore, review_restore, seal, trust_tokens
    from backstay.control.recovery import recover_from_exports

    if file and in_place:
        raise InvalidInput("--in-place is for a store that is restored already", hint="Give either it or a FILE.")
    store, actor = cli.store, local_actor()
    if file:
        restore(store, file, actor, accept_damage=accept_damage)
    elif in_place:
        seal(store, actor)
    problems = damage_in(store) if in_place or (file and accept_damage) else []
    try:
        forgotten = recover_from_exports(store, list(exports), actor, accept_damage=accept_damage) if exports else None
        trust_tokens(store, trusted, actor)
    except InvalidInput as error:
        if file:
            error.hint = f"{error.hint or ''}\nThe backup is restored, so leave {file} out next time.".lstrip()
        raise
    found = review_restore(store)
    shown = {"agents": found.agents, "suspended_tokens": found.suspended_tokens, "forgotten": forgotten}
    cli.show(
        shown | {"problems": problems},
        lambda _: _render_review(found, forgotten, problems),
        ok=accept_damage or not problems,
    )


def _render_review(found: RestoreReview, forgotten: RecoveryReport | None, problems: list[str]) -> None:
    for problem in problems:
        output.line(f"✗ {problem}", "red")
    for agent in found.agents:
        since = output.when(agent.remembers_until)
        output.line(f"{agent.agent} is halted. Its store knows nothing after {since}.", bold=True)
        live = ", ".join(f"{release} ({stage})" for release, stage in agent.live.items()) or "no release"
        output.line(f"  It would serve {live} under policy {agent.policy}, even if those were revoked since.")
        output.line(f"  {plural(agent.unfinished_runs, 'run')} unfinished then, which may have gone further.")
        if agent.unknown:
            output.line(f"  {plural(agent.unknown, 'effect')} UNKNOWN: `backstay reconcile` asks the provider.")
    if forgotten:
        _render_forgotten(forgotten)
    if found.suspended_tokens:
        output.line("Suspended, as they may have been revoked since; `--trust-token TOKEN` brings one back:", bold=True)
        _listed(("id", "name", "role"), [(token.id, token.name, token.role) for token in found.suspended_tokens])
    if not found.agents:
        output.line("No agent is halted by a restore.")
        return
    if not forgotten:
        output.next_step("if you have a newer ledger export, `backstay restore --export FILE` lists what was forgotten")
    output.next_step("ask the providers what was done since, and take that work out of your queue")
    output.next_step("repeat the rollbacks, policy changes and erasures made since")
    output.next_step("`backstay resume --reconciled --reason TEXT`, for each agent")


def _render_forgotten(forgotten: RecoveryReport) -> None:
    if forgotten.known_until is None:
        output.line("The export holds no event, so it shows nothing.", "yellow")
        return
    counts = f"{plural(len(forgotten.effects), 'effect')} and {plural(len(forgotten.actions), 'action')}"
    output.line(f"Forgotten, up to the export's end at {output.when(forgotten.known_until)}: {counts}.", bold=True)
    if forgotten.has_gap:
        output.warning("Events are missing between the backup and the export, so effects may be missing here too.")
    effects = [
        (output.when(one.at), one.agent, one.run, one.tool, one.outcome, output.brief(one.key or one.args))
        for one in forgotten.effects
    ]
    _listed(("when", "agent", "run", "tool", "outcome", "business key or arguments"), effects)
    for why, count in Counter(effect.left_out for effect in forgotten.effects).items():
        if why:
            output.line(
                f"! {plural(count, 'effect')} left off the ledger, with any business key free: {why}.", "yellow"
            )
        else:
            output.line(f"{plural(count, 'effect')} back on the ledger, with any business key held.")
    actions = []
    for action in forgotten.actions:
        facts = [
            f"{name}={output.brief(fact)}" for name, fact in action.facts.items() if fact and name not in _NOT_SHOWN
        ]
        actions.append((output.when(action.at), action.agent, action.actor, action.kind, " ".join(facts)))
    _listed(("when", "agent", "by", "action", "facts"), actions)
    if forgotten.held_runs or forgotten.cancelled_runs:
        output.line(
            f"So that they don't repeat those effects: {plural(forgotten.held_runs, 'run')} held until `backstay runs "
            f"unblock`, and {plural(forgotten.cancelled_runs, 'forgotten run')} cancelled."
        )


def _listed(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        output.table(headers, rows[: output.MOST_LISTED], "  ")
    output.and_more(len(rows) - output.MOST_LISTED)
