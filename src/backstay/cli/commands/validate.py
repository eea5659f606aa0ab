import click

from backstay.cli import ids, output
from backstay.cli.shell import Shell, with_shell
from backstay.control.validation import Validated, validate_release


@click.command("validate")
@click.argument("release", type=ids.RELEASE)
@click.option("--download", is_flag=True, help="Fetch the declared tokenizer if it is not on this machine.")
@with_shell
def command(shell: Shell, release: str, download: bool) -> None:
    """Check that a release loads, fits its model and keeps to the policy. The result is recorded."""
    validated = validate_release(shell.backend, release, download=download)
    shell.show(validated, _render, ok=validated.passed)


def _render(validated: Validated) -> None:
    output.checklist(validated.checks)
    output.line(f"{validated.release} is {'valid' if validated.passed else 'not valid'}.", bold=True)
