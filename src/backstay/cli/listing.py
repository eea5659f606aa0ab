"""How much of a long list a command shows."""

from collections.abc import Callable

import click

from backstay.cli import output

SHOWN = 50


def limit_option(most: int | None = None) -> Callable[[Callable[..., None]], Callable[..., None]]:
    about = f"Only the latest N. By default {SHOWN}, and all with --json."
    return click.option("--limit", type=click.IntRange(1, most), metavar="N", help=about)


def say_if_cut(shown: int, limit: int | None) -> None:
    if limit is None and shown == SHOWN:
        output.line(f"These are the latest {SHOWN}; --limit N or --json gives more.")
