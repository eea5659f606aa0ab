"""Commands that hold other commands."""

import click


class Group(click.Group):
    """Its help lists commands in the order in which they are declared, each with the whole of its first sentence."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def sections(self, ctx: click.Context) -> dict[str, list[str]]:
        return {"Commands": self.list_commands(ctx)}

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for title, names in self.sections(ctx).items():
            found = {name.ljust(width): self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl([(name, one.get_short_help_str(200)) for name, one in found.items() if one])
