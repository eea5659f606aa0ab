"""Decides whether a reader's schema accepts everything that a writer's emits."""

from collections.abc import Mapping
from typing import Any, Literal

from backstay.compat.document import SchemaDocument, spell
from backstay.compat.hazards import Hazard, find_hazards
from backstay.compat.keywords import Interpretation, Subschemas
from backstay.compat.logic import StepBudget, Undecided
from backstay.compat.search import WitnessSearch
from backstay.compat.witnesses import NO_VALUE
from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.core.schemas import violation

_BASE_STEPS = 500_000
_STEPS_PER_BYTE = 2

SchemaVerdict = Literal["compatible", "incompatible", "undecided"]
_BEST_FIRST: list[SchemaVerdict] = ["compatible", "undecided", "incompatible"]
_Answer = tuple[SchemaVerdict, Any, str]
_COMPATIBLE: _Answer = ("compatible", None, "The reader accepts everything that the writer emits.")


class SchemaCheck(Record, frozen=True):
    """The result of comparing a writer's schema with a reader's."""

    verdict: SchemaVerdict
    witness: Any
    """A value that the writer emits and the reader rejects. Null can be one, so go by the verdict."""
    hazards: list[Hazard]
    reason: str


class ToolsCheck(Record, frozen=True):
    """The result of comparing the tools that a writer calls with those that a reader has."""

    verdict: SchemaVerdict
    """The worst verdict of the tools that both sides have."""
    tools: dict[str, SchemaCheck]
    hazards: list[Hazard]
    """The removed tools. A tool's own hazards are in its check."""


def check_schemas(writer: Any, reader: Any) -> SchemaCheck:
    """Decides whether `reader` accepts every value that `writer` emits.

    A writer that lists `properties` and says nothing of `additionalProperties` emits only those. `format`
    gives hazards, not verdicts. Raises InvalidInput if a schema is invalid or past a limit.
    """
    documents = SchemaDocument(writer, "writer"), SchemaDocument(reader, "reader")
    if spell(documents[0].root) == spell(documents[1].root):
        return SchemaCheck("compatible", None, [], "The schemas are the same.")
    steps = _BASE_STEPS + _STEPS_PER_BYTE * sum(len(document.text) for document in documents)
    schemas = Subschemas(*documents, StepBudget(steps))
    try:
        verdict, witness, reason = _decide(schemas, *documents)
    except Undecided as error:
        verdict, witness, reason = _undecided(str(error))
    except RecursionError:
        verdict, witness, reason = _undecided("references or patterns nest too deeply")
    schemas.budget = StepBudget(steps)
    hazards: dict[Hazard, None] = {}
    try:
        for hazard in find_hazards(*(schemas.get(doc.root, doc, Interpretation.PLAIN) for doc in documents)):
            hazards[hazard] = None
    except (Undecided, RecursionError):
        reason += " The search for hazards was cut short, so there may be more."
    return SchemaCheck(verdict, witness, list(hazards), reason)


def check_tools(writer: Mapping[str, Any], reader: Mapping[str, Any]) -> ToolsCheck:
    """Checks each tool's arguments as the writer makes them against the reader's tool of that name."""
    tools, removed = {}, []
    for name, schema in writer.items():
        if name not in reader:
            removed.append(Hazard("removed_tool", name, f"The writer calls {name}, which the reader lacks."))
            continue
        try:
            tools[name] = check_schemas(schema, reader[name])
        except InvalidInput as error:
            raise InvalidInput(f"Tool {name}: {error.message}", hint=error.hint) from None
    verdicts = [check.verdict for check in tools.values()]
    return ToolsCheck(max(verdicts, key=_BEST_FIRST.index, default=_BEST_FIRST[0]), tools, removed)


def _decide(schemas: Subschemas, writer: SchemaDocument, reader: SchemaDocument) -> _Answer:
    writer.require_known_draft()
    reader.require_known_draft()
    emitted = schemas.get(writer.root, writer, Interpretation.CLOSED)
    accepted = schemas.get(reader.root, reader, Interpretation.PLAIN)
    search = WitnessSearch(schemas.budget)
    witness = search.find((emitted, ~accepted))
    if witness is NO_VALUE:
        return _undecided(search.gaps[0]) if search.gaps else _COMPATIBLE
    if not search.guesses:
        # The validator has no bound on its time, so the same walk is first made within the budget.
        emitted.holds(witness)
        accepted.holds(witness)
    cause = violation(reader.validator, witness)
    if cause is None or not writer.validator.is_valid(witness):
        return _undecided(next(iter(search.guesses), "the validator did not confirm the witness found"))
    return "incompatible", witness, f"The reader rejects a value that the writer may emit ({cause})."


def _undecided(cause: str) -> _Answer:
    return "undecided", None, f"Undecided, because {cause}."
