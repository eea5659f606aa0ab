import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Shell, with_shell
from backstay.control.effects import free_key


@click.command("free")
@click.argument("effect", type=ids.EFFECT)
@options.required_reason
@with_shell
def command(shell: Shell, effect: str, reason: str) -> None:
    """Free an effect's business key, so that the next call with that key is sent."""
    freed = shell.call(free_key, effect, reason)
    shell.show(freed, lambda _: output.line(f"The key {freed.request_key} is free. {freed.id} still stands."))
