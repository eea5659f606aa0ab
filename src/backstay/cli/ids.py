"""The types of arguments that are ids. Each has one name in help and in errors, and completes from the store."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import click
from click.shell_completion import CompletionItem

from backstay.cli import output
from backstay.cli.invocation import Invocation
from backstay.control.paging import MAX_PAGE
from backstay.core.calls import Outcome
from backstay.core.errors import BackstayError
from backstay.core.runs import RunStatus

Offers = Iterable[tuple[str, str]]
"""Each id with a few words about it, the newest first."""

_MOST_OFFERED = 100
# A run's id may come from anyone, and a shell puts a completion on the command line unquoted.
_NEEDS_NO_QUOTES = re.compile(r"\w[\w@+=:./-]*")


class Id(click.types.StringParamType):
    """An id of one kind, which Tab completes from what `offers` returns."""

    def __init__(self, name: str, offers: Callable[[Invocation], Offers]) -> None:
        self.name = name
        self._offers = offers

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        """Offers the ids that start with what was typed, or none if the store can't be read."""
        cli = Invocation(ctx, ctx.params.get("agent"), as_json=False)
        with suppress(BackstayError, OSError), ctx:
            # Opening a store that isn't there would create it.
            if cli.store_file is None or Path(cli.store_file).exists():
                return [
                    CompletionItem(name, help=output.safe(output.brief(about, 60)))
                    for name, about in self._offers(cli)
                    if name.startswith(incomplete) and _NEEDS_NO_QUOTES.fullmatch(name)
                ][:_MOST_OFFERED]
        return []


# Each of these imports its own operation, so that a command pays only for what it runs.


def _releases(cli: Invocation) -> Offers:
    from backstay.control.releases import list_releases

    return [(release.id, f"{release.stage}: {release.reason}") for release in reversed(cli.call(list_releases))]


def _tools(cli: Invocation) -> Offers:
    from backstay.control.releases import list_releases
    from backstay.engine.releases import get_release

    latest = [cli.call(get_release, release.id) for release in cli.call(list_releases)[-3:]]
    return {name: tool.effect for release in latest for name, tool in release.spec.tools.items()}.items()


def _effects(cli: Invocation, outcome: Outcome | None = None) -> Offers:
    from backstay.control.effects import list_effects

    found = cli.call(list_effects, outcome=outcome, limit=MAX_PAGE)
    return [(effect.id, f"{effect.outcome} {effect.tool} {output.json_text(effect.args)}") for effect in found]


def _items(cli: Invocation) -> Offers:
    from backstay.control.compensation.plan import list_items

    found = cli.call(list_items, newest_first=True)
    return [(item.id, f"{item.effect.tool} {output.json_text(item.effect.args)}") for item in found]


def _runs(cli: Invocation, status: RunStatus | None = None) -> Offers:
    from backstay.control.runs import list_runs

    return [(run.id, f"{run.status} {run.release}") for run in cli.call(list_runs, status=status, limit=MAX_PAGE)]


def _snapshots(cli: Invocation) -> Offers:
    from backstay.control.state import list_snapshots

    return [(snapshot.id, snapshot.reason) for snapshot in reversed(cli.call(list_snapshots))]


def _bridges(cli: Invocation) -> Offers:
    from backstay.control.state_compat.bridges import list_bridges

    return [(bridge.id, bridge.function) for bridge in reversed(cli.call(list_bridges))]


def _tokens(cli: Invocation) -> Offers:
    from backstay.control.tokens import list_tokens

    return [(token.id, f"{token.state} {token.role} {token.name}") for token in reversed(cli.call(list_tokens))]


RELEASE = Id("RELEASE", _releases)
TOOL = Id("TOOL", _tools)
EFFECT = Id("EFFECT", _effects)
UNKNOWN_EFFECT = Id("EFFECT", partial(_effects, outcome=Outcome.UNKNOWN))
WAITING_EFFECT = Id("EFFECT", partial(_effects, outcome=Outcome.AWAITING_APPROVAL))
APPROVED_EFFECT = Id("EFFECT", partial(_effects, outcome=Outcome.AUTHORIZED))
OPEN_ITEM = Id("EFFECT", _items)
RUN = Id("RUN", _runs)
PARKED_RUN = Id("RUN", partial(_runs, status=RunStatus.PARKED))
SNAPSHOT = Id("SNAPSHOT", _snapshots)
BRIDGE = Id("BRIDGE", _bridges)
TOKEN = Id("TOKEN", _tokens)
