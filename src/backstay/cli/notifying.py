"""The options by which `serve` and `watch` tell people what happened."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from backstay.integrations.notifying import Notifier

_NOTIFY = "BACKSTAY_NOTIFY"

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
    """Returns a notifier for each URL. They hold secrets, so a release's code must not inherit their variable."""
    os.environ.pop(_NOTIFY, None)
    if not urls:
        return []
    from backstay.integrations.notifying import Notifier, checked_console_url

    return [Notifier(url, checked_console_url(console)) for url in dict.fromkeys(urls)]
