from pathlib import Path
from typing import Any

import click

from backstay.cli import options, output
from backstay.cli.groups import Group
from backstay.cli.shell import Invocation, pass_invocation
from backstay.compat import SchemaCheck, check_schemas
from backstay.core.release import Schema
from backstay.manifest.documents import read_document

_SCHEMA: Any = Schema | bool


@click.group("schema", cls=Group)
def schema_command() -> None:
    """Compare JSON Schemas. It needs no agent and no store."""


@schema_command.command("check")
@click.argument("writer", type=options.FILE)
@click.argument("reader", type=options.FILE)
@pass_invocation
def schema_check(cli: Invocation, writer: Path, reader: Path) -> None:
    """Decide whether READER accepts everything that WRITER emits. It exits with 1 unless that is proved.

    A writer that lists `properties` and is silent on others emits only those.
    """
    found = check_schemas(read_document(writer, _SCHEMA), read_document(reader, _SCHEMA))
    cli.show(found, _render_schema_check, ok=found.verdict == "compatible")


def _render_schema_check(found: SchemaCheck) -> None:
    colour = {"compatible": "green", "incompatible": "red", "undecided": "yellow"}[found.verdict]
    output.line(found.verdict, colour, bold=True)
    output.line(f"  {found.reason}")
    if found.verdict == "incompatible":
        output.line(f"  Witness: {output.json_text(found.witness)}")
    for hazard in found.hazards:
        output.warning(f"{hazard.message}", "  ")
