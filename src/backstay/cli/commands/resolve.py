import click
import msgspec

from backstay.cli import output
from backstay.cli.shell import Shell, required_reason, with_shell
from backstay.control.settling import resolve
from backstay.core.calls import Outcome
from backstay.core.errors import InvalidInput
from backstay.engine.settlement import SETTLED


@click.command("resolve")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@click.option(
    "--as",
    "outcome",
    required=True,
    type=click.Choice([outcome.value for outcome in SETTLED], case_sensitive=False),
    help="After FAILED or NOT_SENT the call may be sent again.",
)
@click.option("--receipt", metavar="JSON", default="null", help="What a repeat of the call is to be given.")
@required_reason
@with_shell
def command(shell: Shell, ids: tuple[str, ...], outcome: str, receipt: str, reason: str) -> None:
    """Settle unknown effects on your own word."""
    try:
        value = msgspec.json.decode(receipt)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"--receipt is not JSON: {error}") from None
    shell.show(shell.call(resolve, ids, Outcome(outcome), reason, value), output.effects)
