import click

from backstay.cli import output
from backstay.cli.shell import Shell, required_reason, with_shell
from backstay.control.known_good import PARTS
from backstay.control.rollback import Rollback, rollback
from backstay.core.release import InFlight
from backstay.core.wording import plural


@click.command("rollback")
@click.argument("release", required=False)
@click.option("--in-flight", type=click.Choice(["replan", "drain", "cancel"]), default="replan")
@click.option("--waive", type=click.Choice(PARTS), multiple=True, help="Pass over a part of known-good.")
@required_reason
@with_shell
def command(shell: Shell, release: str | None, in_flight: InFlight, waive: tuple[str, ...], reason: str) -> None:
    """Go back, as a whole, to a release that is known to work."""
    shell.show(shell.call(rollback, reason, release, in_flight, waive), _render)


def _render(done: Rollback) -> None:
    output.checklist(done.checks)
    output.line(f"{done.target} is active. {plural(done.standing, 'effect')} still stand.", bold=True)
    output.on_the_wire(done.on_the_wire)
