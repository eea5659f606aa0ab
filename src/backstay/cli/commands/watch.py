import time
from collections.abc import Callable
from contextlib import suppress

import click
from msgspec.structs import replace

from backstay.cli import notifying, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.client import is_server
from backstay.control.watch import Backoff, WatchRound, watch_step
from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.core.wording import plural


@click.command("watch")
@click.option("--once", is_flag=True, help="Do one round and exit, as from cron.")
@click.option(
    "--every",
    type=click.FloatRange(0.1, 86400),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="Between rounds.",
)
@notifying.notify
@notifying.console_url
@pass_invocation
def watch_command(cli: Invocation, once: bool, every: float, notify: tuple[str, ...], console_url: str | None) -> None:
    """Reconcile unknown effects, end drains and rollouts, and judge the canary and the active release.

    It is safe to run twice. Without --once it runs until it is stopped, and --json prints a line for each round
    with news.
    """
    backend, backoff = cli.backend, Backoff()
    notifiers = notifying.notifiers(notify, console_url or (cli.url if is_server(cli.url) else None))

    def tell_people() -> list[str]:
        errors = []
        for notifier in notifiers:
            try:
                notifier.step(backend)
            except BackstayError as error:
                errors.append(error.message)
        return errors

    def one_round() -> WatchRound:
        # Before the round too, since its reconcilers may be slow, and a new recipient hears only of what follows.
        errors = tell_people()
        watched = watch_step(backend, backoff)
        return replace(watched, errors=list(dict.fromkeys([*errors, *watched.errors, *tell_people()])))

    if once:
        watched = one_round()
        cli.show(watched, _render_round, ok=not watched.errors)
        return
    with suppress(KeyboardInterrupt):
        _keep_watching(cli, every, one_round)


def _keep_watching(cli: Invocation, every: float, one_round: Callable[[], WatchRound]) -> None:
    last = None
    output.line(f"Watching {cli.agent}, every {every:g} s.", err=True)
    while True:
        try:
            watched = one_round()
        except StoreUnavailable as error:
            watched = WatchRound([], None, [], 0, [error.message])
        canary = watched.canary
        gist: tuple[object, ...] = (
            canary and (canary.release, canary.action, canary.verdict),
            watched.unknown,
            watched.errors,
        )
        gist += (watched.alert and (watched.alert.release, watched.alert.verdict, watched.alert.action),)
        has_acted = watched.retired or watched.settled or (canary and canary.action == "widened")
        if has_acted or gist != last:
            cli.show(watched, _render_round)
        last = gist
        time.sleep(every)


def _render_round(watched: WatchRound) -> None:
    now = output.when(time.time())
    lines = [f"{release} is retired: its drain or rollout has ended" for release in watched.retired]
    lines += [f"{answer.id} ({answer.tool}) is {answer.outcome}" for answer in watched.settled]
    if watched.unknown:
        lines.append(f"{plural(watched.unknown, 'effect')} still UNKNOWN; `backstay reconcile` says why")
    if canary := watched.canary:
        state = canary.verdict if canary.action == "watching" else canary.action
        lines.append(f"canary {canary.release} is {state}: {canary.detail}")
    if alert := watched.alert:
        done = {"alerted": "", "rolled back": ". It was rolled back", "halted": ". All writes are halted"}[alert.action]
        lines.append(f"{alert.release} {'is' if alert.verdict == 'worse' else 'has'} {alert.detail}{done}")
    if not lines and not watched.errors:
        lines.append("nothing to do")
    for text in lines:
        output.line(f"{now}  {text}")
    if canary:
        output.checklist(canary.checks)
    for error in watched.errors:
        output.line(f"{now}  {error}", "red")
