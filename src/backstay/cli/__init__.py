"""The command line: parse, call, render. It holds no rules."""

import pkgutil
from importlib import import_module

import click

from backstay.cli import commands


class _Commands(click.Group):
    """Each module of `commands` is one command, imported only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="backstay")
@click.option("--agent", help="The agent, if not that of the manifest in this folder.")
def main(agent: str | None) -> None:
    """Release, fence and roll back AI agents.

    Start with `backstay demo`. When something is wrong, start with `backstay status`.
    """
