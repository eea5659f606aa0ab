"""The command line: parse, call, render. It holds no rules."""

import io
import sys
from difflib import get_close_matches
from importlib import import_module
from itertools import pairwise, takewhile
from typing import Any

import click

from backstay.cli import commands, output
from backstay.core.errors import InvalidInput
from backstay.core.values import storable

SECTIONS = {
    "Start": "demo init drill",
    "Ship": "release policy validate eval probe promote retire",
    "Run": "status watch approve reject runs mcp exec drift serve token",
    "Recover": "halt resume rollback rehearse bridge state reconcile resolve free compensate items backup restore",
    "Investigate": "effects why report ledger matrix bisect schema",
}


class _Commands(click.Group):
    """Each module of `commands` is one command, imported only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return " ".join(SECTIONS.values()).split()

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if args[0] not in names and not ctx.resilient_parsing and (near := get_close_matches(args[0], names, 1)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {near[0]!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            found = [(name, self.get_command(ctx, name)) for name in names.split()]
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{name:<10}", command.get_short_help_str(200)) for name, command in found if command]
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            _check_is_text(ctx.meta["words"])
            return super().invoke(ctx)
        except click.UsageError as error:
            if "--json" in takewhile("--".__ne__, ctx.meta["words"]):
                output.failure(InvalidInput(error.format_message(), hint="Add --help to see what it takes."))
            raise

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["words"] = list(args)
        return super().parse_args(ctx, args)


def _check_is_text(words: list[str]) -> None:
    for before, word in pairwise(["", *words]):
        # A reason is mended instead, so that nothing can refuse a halt.
        if storable(word) != word and "--reason" not in (before, word.partition("=")[0]):
            raise click.UsageError(f"{word[:80]!a} is not UTF-8 text")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="backstay")
@click.option("--agent", metavar="NAME", help="The agent, if not this folder's.")
def main(agent: str | None) -> None:
    """Release, fence and roll back AI agents.

    Start with `backstay demo`. When something is wrong, start with `backstay status`.
    """
    # A pipe on Windows, or an old locale, can't take a checklist's marks; and JSON is UTF-8.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
