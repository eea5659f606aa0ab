"""The manifest as it is written. `build` turns it into a `Spec`."""

from typing import Any

from backstay.core.record import Record
from backstay.core.release import (
    Environment,
    InFlight,
    Limits,
    Model,
    NamedModel,
    OutsideCheck,
    Runtime,
    Schema,
    ToolSettings,
)


class ToolEntry(ToolSettings, frozen=True):
    schema: str | Schema | None = None
    description: str | None = None


class PromptEntry(Record, frozen=True):
    """A prompt that is a template."""

    file: str
    variables: list[str] | None = None


class FormatEntry(Record, frozen=True):
    writes: int = 1
    reads: list[int] | None = None
    """By default, the version that it writes."""
    schema: str | Schema | None = None
    reader: str | None = None


class ContractEntry(Record, frozen=True):
    state: FormatEntry = FormatEntry()
    queue: FormatEntry = FormatEntry()
    checks: dict[str, OutsideCheck] = {}
    migrations: list[str] = []
    in_flight: InFlight = "replan"
    independent: list[str] = []


class Manifest(Record, frozen=True):
    agent: str
    tools: dict[str, ToolEntry]
    entry: str | None = None
    model: Model = Model()
    sampling: dict[str, Any] = {}
    models: dict[str, NamedModel] = {}
    prompts: dict[str, str | PromptEntry] = {}
    limits: Limits = Limits()
    runtime: Runtime = Runtime()
    environment: Environment = Environment()
    files: list[str] = []
    contract: ContractEntry = ContractEntry()
