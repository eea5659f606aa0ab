import click
import msgspec

from backstay.cli import ids, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.incident import as_markdown, report_incident
from backstay.control.verification import verify_ledger


@click.command("report")
@click.argument("release", type=ids.RELEASE)
@click.option("--no-verify", is_flag=True, help="Don't verify the whole ledger, which takes a while if it is large.")
@pass_invocation
def report_command(cli: Invocation, release: str, no_verify: bool) -> None:
    """Write a release's incident report in Markdown, from the ledger alone.

    It has three separate findings: release rolled back, state restored, effects undone.
    """
    incident = cli.call(report_incident, release)
    verification = None if no_verify else cli.call(verify_ledger)
    markdown = as_markdown(incident, verification)
    cli.show(
        msgspec.structs.asdict(incident) | {"ledger": verification, "markdown": markdown},
        lambda _: output.verbatim(markdown),
        ok=verification is None or verification.ok,
    )
