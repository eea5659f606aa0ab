"""The command line. It parses arguments, calls an operation and prints the result, and holds no rules."""

import atexit
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from itertools import pairwise, takewhile
from typing import Any

import click

from backstay.cli import output
from backstay.cli.invocation import Group
from backstay.core.errors import InvalidInput
from backstay.core.values import storable

_SECTIONS = {
    "Most used": "init ship status halt rollback resume compensate effects",
    "Try it and set up": "demo drill completion",
    "Ship step by step": "release policy validate eval probe promote accept retire",
    "Run": "health ready watch approve reject withdraw runs mcp exec drift serve token",
    "Recover": "rehearse bridge state reconcile resolve free items backup restore",
    "Investigate": "why report ledger matrix bisect schema",
}
# Each module of `commands`, with the commands that it defines as `NAME_command`.
_MODULES = {
    "setup": "init demo drill completion",
    "releases": "release",
    "evals": "eval matrix bisect schema",
    "shipping": "ship promote validate probe",
    "monitoring": "status health ready watch accept",
    "halting": "halt resume",
    "stopping": "rollback rehearse retire",
    "policy": "policy approve reject withdraw",
    "effects": "effects why reconcile resolve free",
    "compensation": "compensate items",
    "runs": "runs state bridge",
    "ledger": "ledger report backup restore",
    "servers": "serve token mcp",
    "supervising": "exec drift",
}


class _RootGroup(Group):
    """The `backstay` command. It imports a command's module only when that command is used."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Skips the garbage collection at exit, which would take a tenth of a short command's time.
        atexit.register(gc.freeze)
        return super().__call__(*args, **kwargs)

    def sections(self, ctx: click.Context) -> dict[str, list[str]]:
        return {title: names.split() for title, names in _SECTIONS.items()}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return " ".join(_SECTIONS.values()).split()

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, names in _MODULES.items():
            if cmd_name in names.split():
                command: click.Command = getattr(import_module(f"{__name__}.commands.{module}"), f"{cmd_name}_command")
                return command
        return None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if args[0] not in names and not ctx.resilient_parsing and (near := get_close_matches(args[0], names, 1)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {near[0]!r}?")
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["words"] = list(args)
        with _reporting_usage_errors(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _reporting_usage_errors(ctx):
            _check_is_text(ctx.meta["words"])
            return super().invoke(ctx)


@contextmanager
def _reporting_usage_errors(root: click.Context) -> Iterator[None]:
    """Prints click's usage errors in the form of Backstay's own, with a hint and with `--json`."""
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as mistake:
        message = mistake.format_message().replace("\n\t", " ")
        where = mistake.ctx or root
        hint = f"`{where.command_path} --help` shows what it takes."
        if isinstance(mistake, click.NoSuchOption) and "-- COMMAND" in where.get_usage():
            hint = f"If that is COMMAND's own option, put `--` before COMMAND. {hint}"
        error = InvalidInput(message[0].lower() + message[1:].removesuffix("."), hint=hint)
        if "--json" in takewhile(lambda word: word != "--", root.meta["words"]):
            output.failure(error)
        output.error(error.message, error.hint)
        sys.exit(error.exit_status)


def _check_is_text(words: list[str]) -> None:
    for before, word in pairwise(["", *words]):
        # A reason's bad bytes are replaced later, so that they can't make a halt fail.
        if storable(word) != word and "--reason" not in (before, word.partition("=")[0]):
            raise click.UsageError(f"{word[:80]!a} is not UTF-8 text")


@click.group(
    "backstay", cls=_RootGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="backstay")
@click.option("--agent", metavar="NAME", help="The agent, if not this folder's.")
def main(agent: str | None) -> None:
    """Release, fence and roll back AI agents.

    Start with `backstay demo`. When something is wrong, start with `backstay status`.
    """
    # A pipe on Windows, or an old locale, can't take a checklist's marks; and JSON is UTF-8.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
