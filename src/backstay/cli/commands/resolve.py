import click
import msgspec

from backstay.cli import ids, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.effects import resolve
from backstay.core.calls import Outcome
from backstay.core.errors import InvalidInput
from backstay.engine.settlement import SETTLED


@click.command("resolve")
@click.argument("effects", metavar="EFFECT...", nargs=-1, required=True, type=ids.UNKNOWN_EFFECT)
@click.option(
    "--as",
    "outcome",
    required=True,
    type=options.Words(list(SETTLED)),
    metavar="OUTCOME",
    help="SUCCEEDED; or FAILED or NOT_SENT, after which the call may be sent again.",
)
@click.option("--receipt", metavar="JSON", default="null", help="What a repeat of the call is to be given.")
@options.required_reason
@pass_invocation
def resolve_command(cli: Invocation, effects: tuple[str, ...], outcome: Outcome, receipt: str, reason: str) -> None:
    """Settle unknown effects on your own word."""
    try:
        value = msgspec.json.decode(receipt)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"--receipt is not JSON: {error}") from None
    cli.show(cli.call(resolve, effects, outcome, reason, value), output.effects)
