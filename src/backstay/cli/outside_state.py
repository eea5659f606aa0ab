"""The `--state` option of the commands that rehearse."""

from pathlib import Path

import click


def _by_check(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Path | None]:
    states: dict[str, Path | None] = {}
    for text in given:
        name, _, path = text.partition("=")
        if not (name and path):
            raise click.BadParameter(f"write it as CHECK=PATH, not {text!r}")
        states[name] = None if path == "none" else Path(path).expanduser().absolute()
    return states


state_option = click.option(
    "--state",
    "states",
    metavar="CHECK=PATH",
    multiple=True,
    callback=_by_check,
    help="Where this machine has the state that a check of the contract reads, or `none` if there isn't any yet.",
)
