import click
import msgspec

from backstay.cli import ids, output
from backstay.cli.shell import Shell, with_shell
from backstay.control.incident import as_markdown, report_incident
from backstay.control.verification import verify_ledger


@click.command("report")
@click.argument("release", type=ids.RELEASE)
@click.option("--no-verify", is_flag=True, help="Don't verify the whole ledger, which takes a while if it is large.")
@with_shell
def command(shell: Shell, release: str, no_verify: bool) -> None:
    """Write a release's incident report in Markdown, from the ledger alone.

    It has three separate findings: release rolled back, state restored, effects undone.
    """
    incident = shell.call(report_incident, release)
    verification = None if no_verify else shell.call(verify_ledger)
    markdown = as_markdown(incident, verification)
    shell.show(
        msgspec.structs.asdict(incident) | {"ledger": verification, "markdown": markdown},
        lambda _: output.verbatim(markdown),
        ok=verification is None or verification.ok,
    )
