import click

from backstay.cli import ids, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.validation import Validated, validate_release


@click.command("validate")
@click.argument("release", type=ids.RELEASE)
@click.option("--download", is_flag=True, help="Fetch the declared tokenizer if it is not on this machine.")
@pass_invocation
def validate_command(cli: Invocation, release: str, download: bool) -> None:
    """Check that a release loads, fits its model and keeps to the policy. The result is recorded."""
    validated = validate_release(cli.backend, release, download=download)
    cli.show(validated, _render_validation, ok=validated.passed)


def _render_validation(validated: Validated) -> None:
    output.checklist(validated.checks)
    output.line(f"{validated.release} is {'valid' if validated.passed else 'not valid'}.", bold=True)
