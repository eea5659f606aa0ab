import click

from backstay.cli import output
from backstay.cli.shell import Shell, required_reason, with_shell
from backstay.control.settling import free_key


@click.command("free")
@click.argument("intent_id", metavar="ID")
@required_reason
@with_shell
def command(shell: Shell, intent_id: str, reason: str) -> None:
    """Free an effect's business key, so that the next call with that key is sent."""
    freed = shell.call(free_key, intent_id, reason)
    shell.show(freed, lambda effect: output.line(f"The key {effect.request_key} is free. {effect.id} still stands."))
