from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.client import local_actor
from backstay.control.backup import RestoreReview, damage_in, restore, review_restore, seal, trust_tokens
from backstay.control.recovery import RecoveryReport, recover_from_exports
from backstay.core.errors import InvalidInput
from backstay.core.wording import plural

_NOT_SHOWN = ("epoch", "digest", "store_time", "outcome")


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
