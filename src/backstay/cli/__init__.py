"""The command line: parse, call, render. It holds no rules."""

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

SECTIONS = {
    "Most used": "init ship status halt rollback resume compensate effects",
    "Try it and set up": "demo drill completion",
    "Ship step by step": "release policy validate eval probe promote accept retire",
    "Run": "health ready watch approve reject withdraw runs mcp exec drift serve token",
    "Recover": "rehearse bridge state reconcile resolve free items backup restore",
    "Investigate": "why report ledger matrix bisect schema",
}
_MODULE_OF = {
    "accept": "backstay.cli.commands.monitoring",
    "approve": "backstay.cli.commands.policy",
    "backup": "backstay.cli.commands.ledger",
    "bisect": "backstay.cli.commands.evals",
    "bridge": "backstay.cli.commands.runs",
    "compensate": "backstay.cli.commands.compensation",
    "completion": "backstay.cli.commands.setup",
    "demo": "backstay.cli.commands.setup",
    "drift": "backstay.cli.commands.releases",
    "drill": "backstay.cli.commands.setup",
    "effects": "backstay.cli.commands.effects",
    "eval": "backstay.cli.commands.evals",
    "exec": "backstay.cli.commands.servers",
    "free": "backstay.cli.commands.effects",
    "halt": "backstay.cli.commands.stopping",
    "health": "backstay.cli.commands.monitoring",
    "init": "backstay.cli.commands.setup",
    "items": "backstay.cli.commands.compensation",
    "ledger": "backstay.cli.commands.ledger",
    "matrix": "backstay.cli.commands.evals",
    "mcp": "backstay.cli.commands.servers",
    "policy": "backstay.cli.commands.policy",
    "probe": "backstay.cli.commands.shipping",
    "promote": "backstay.cli.commands.shipping",
    "ready": "backstay.cli.commands.monitoring",
    "reconcile": "backstay.cli.commands.effects",
    "rehearse": "backstay.cli.commands.stopping",
    "reject": "backstay.cli.commands.policy",
    "release": "backstay.cli.commands.releases",
    "report": "backstay.cli.commands.ledger",
    "resolve": "backstay.cli.commands.effects",
    "restore": "backstay.cli.commands.ledger",
    "resume": "backstay.cli.commands.stopping",
    "retire": "backstay.cli.commands.stopping",
    "rollback": "backstay.cli.commands.stopping",
    "runs": "backstay.cli.commands.runs",
    "schema": "backstay.cli.commands.evals",
    "serve": "backstay.cli.commands.servers",
    "ship": "backstay.cli.commands.shipping",
    "state": "backstay.cli.commands.runs",
    "status": "backstay.cli.commands.monitoring",
    "token": "backstay.cli.commands.servers",
    "validate": "backstay.cli.commands.shipping",
    "watch": "backstay.cli.commands.monitoring",
    "why": "backstay.cli.commands.effects",
    "withdraw": "backstay.cli.commands.policy",
}


class _Backstay(Group):
    """Each module of `commands` is one command, imported only when it is used."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Collecting all that was imported, only to exit, would take a tenth of a short command's time.
        atexit.register(gc.freeze)
        return super().__call__(*args, **kwargs)

    def sections(self, ctx: click.Context) -> dict[str, list[str]]:
        return {title: names.split() for title, names in SECTIONS.items()}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return " ".join(SECTIONS.values()).split()

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = getattr(import_module(_MODULE_OF[cmd_name]), f"{cmd_name}_command")
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if args[0] not in names and not ctx.resilient_parsing and (near := get_close_matches(args[0], names, 1)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {near[0]!r}?")
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["words"] = list(args)
        with _usage_errors_as_ours(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _usage_errors_as_ours(ctx):
            _check_is_text(ctx.meta["words"])
            return super().invoke(ctx)


@contextmanager
def _usage_errors_as_ours(root: click.Context) -> Iterator[None]:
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
        # A reason is mended instead, so that nothing can refuse a halt.
        if storable(word) != word and "--reason" not in (before, word.partition("=")[0]):
            raise click.UsageError(f"{word[:80]!a} is not UTF-8 text")


@click.group(
    "backstay", cls=_Backstay, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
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
