import click

from backstay.cli import ids, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.effects import free_key


@click.command("free")
@click.argument("effect", type=ids.EFFECT)
@options.required_reason
@pass_invocation
def free_command(cli: Invocation, effect: str, reason: str) -> None:
    """Free an effect's business key, so that the next call with that key is sent."""
    freed = cli.call(free_key, effect, reason)
    cli.show(freed, lambda _: output.line(f"The key {freed.request_key} is free. {freed.id} still stands."))
