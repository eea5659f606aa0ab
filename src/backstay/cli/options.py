"""The options that several commands take, so that each is spelt and explained alike everywhere."""

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from backstay.cli import ids
from backstay.cli.invocation import SHOWN
from backstay.core.events import Search, read_time
from backstay.core.policy import seconds_in

if TYPE_CHECKING:
    from backstay.integrations.notifying import Notifier

FILE = click.Path(dir_okay=False, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PORT = click.IntRange(0, 65535)
_NOTIFY = "BACKSTAY_NOTIFY"


Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class Words(click.Choice[str]):
    """Upper-case words, such as outcomes, which may be typed in any case."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__(words, case_sensitive=False)

    def normalize_choice(self, choice: Any, ctx: click.Context | None) -> str:
        """Returns the word in upper case, where click would use lower."""
        return str(choice).upper()


class Seconds(click.FloatRange):
    """A number of seconds within a range."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Also refuses `nan`, which click finds to be within every range."""
        if math.isnan(seconds := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number", param, ctx)
        return seconds


def parse_duration(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    """Reads a duration such as 30m or 7d, as a policy writes it, into seconds."""
    if text is not None and not seconds_in(text):
        raise click.BadParameter(f"write a whole number above 0 and a unit, such as 30m, 6h or 7d, not {text!r}")
    return seconds_in(text)


def _states_by_check(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, Path | None]:
    states: dict[str, Path | None] = {}
    for text in given:
        name, _, path = text.partition("=")
        if not (name and path):
            raise click.BadParameter(f"write it as CHECK=PATH, not {text!r}")
        states[name] = None if path == "none" else Path(path).expanduser().absolute()
    return states


def _turn_containment_off(ctx: click.Context, param: click.Parameter, given: bool) -> None:
    if given:
        from backstay.child_process.sandbox import UNCONTAINED

        before = os.environ.get(UNCONTAINED, "")
        ctx.call_on_close(lambda: os.environ.update({UNCONTAINED: before}))
        os.environ[UNCONTAINED] = "1"


def parse_labels(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    """Reads NAME=VALUE pairs."""
    if unpaired := [text for text in given if "=" not in text]:
        raise click.BadParameter(f"write it as NAME=VALUE, not {unpaired[0]!r}")
    return dict(text.split("=", 1) for text in given)


def waive(waivable: Sequence[str], what: str) -> Decorator:
    """Returns a `--waive` option that takes these names. `what` is the help's word for one of them."""
    about = f"Pass over a {what}, on the record: {', '.join(waivable)}. Repeats."
    return click.option("--waive", type=click.Choice(waivable), metavar="NAME", multiple=True, help=about)


required_reason = click.option("--reason", metavar="TEXT", required=True, help="Why, for the record.")
optional_reason = click.option("--reason", metavar="TEXT", default="", help="Why, for the record.")
dry_run = click.option("--dry-run", is_flag=True, help="Show what it would do, and don't do it.")
only_release = click.option("--release", type=ids.RELEASE, help="Only this release's.")
limit = click.option(
    "--limit", type=click.IntRange(1), metavar="N", help=f"Only the latest N. By default {SHOWN}, and all with --json."
)
probes = click.option("--probes", "probes_file", type=FILE, help="The probes, if not probes.yaml beside the manifest.")
uncontained = click.option(
    "--uncontained",
    is_flag=True,
    expose_value=False,
    callback=_turn_containment_off,
    help="Run the release's code without the operating system's containment. It may then change real things.",
)
outside_state = click.option(
    "--state",
    "states",
    metavar="CHECK=PATH",
    multiple=True,
    callback=_states_by_check,
    help="Where this machine has the state that a check of the contract reads, or `none` if there is none. Repeats.",
)
labels = click.option(
    "--label",
    "labels",
    metavar="NAME=VALUE",
    multiple=True,
    callback=parse_labels,
    help="Where it came from, such as image=IMAGE. The git commit is found for you. Repeats.",
)
headers = click.option(
    "--header", "headers", metavar="'NAME: VALUE'", multiple=True, help="For a URL. ${NAME} is expanded. Repeats."
)

eval_command = click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
eval_report = click.option("--report", type=FILE, help="The report that COMMAND writes.")
eval_suite = click.option("--suite", metavar="NAME", help="The suite's name, if not the report's own.")
kept_credentials = click.option(
    "--keep", metavar="CREDENTIAL", multiple=True, help="Pass on a credential that only writes declare. Repeats."
)


def with_search(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and passes them to the command as one `search`."""

    @click.option("--id", metavar="PART", help="Only those with this in their id, or in their run's.")
    @click.option("--tenant", metavar="NAME", help="Only this tenant's.")
    @click.option("--text", metavar="TEXT", help="Only those with this in a call's arguments.")
    @click.option("--since", metavar="TIME", help="From how long ago, such as 2h, or from a time in UTC.")
    @click.option("--until", metavar="TIME", help="Up to how long ago, or up to a time in UTC.")
    @wraps(command)
    def searching(*args: Any, **options: Any) -> None:
        given: dict[str, Any] = {name: options.pop(name) or None for name in Search.__struct_fields__}
        given |= {name: read_time(text, time.time()) for name in ("since", "until") if (text := given[name])}
        command(*args, search=Search(**given), **options)

    return searching


notify = click.option(
    "--notify",
    metavar="URL",
    multiple=True,
    envvar=_NOTIFY,
    help="Tell people there what needs them: an Apprise URL, such as slack://… or mailtos://…. Repeats.",
)
console_url = click.option(
    "--console-url",
    metavar="URL",
    envvar="BACKSTAY_CONSOLE_URL",
    help="The server's address as people reach it, for the links in messages.",
)


def notifiers(urls: Sequence[str], console: str | None) -> "list[Notifier]":
    """Returns a notifier for each URL, and unsets their variable so that a release's code can't read it."""
    os.environ.pop(_NOTIFY, None)
    if not urls:
        return []
    from backstay.integrations.notifying import Notifier, checked_console_url

    return [Notifier(url, checked_console_url(console)) for url in dict.fromkeys(urls)]
