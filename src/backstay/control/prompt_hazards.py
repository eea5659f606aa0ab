"""Finds what may go wrong when a prompt meets tools other than those of the release that it was written for."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from backstay.control.evals import check_evals
from backstay.core.checks import Check
from backstay.core.errors import InvalidInput
from backstay.core.mixes import Conflict
from backstay.core.release import Release, Schema, Spec
from backstay.core.schemas import compile_schema
from backstay.core.values import to_text
from backstay.core.wording import plural
from backstay.engine.catalog import Catalog
from backstay.store import intents, releases
from backstay.store.transaction import Transaction

if TYPE_CHECKING:
    from backstay.compat import SchemaCheck

_RELEASES_SEARCHED = 100
_MOST_WARNINGS = 10
_LONGEST_WITNESS = 200


def mix_hazards(tx: Transaction, catalog: Catalog, release: Release) -> list[Check]:
    """Warns if a release pairs an earlier prompt with a tool that it never met. The warnings hold no user's values."""
    rows = releases.every(tx)
    number = next((row.number for row in rows if row.id == release.id), len(rows) + 1)
    rows = [row for row in rows if row.number < number][::-1][:_RELEASES_SEARCHED]
    earlier = [catalog.release(tx, row.id) for row in rows]
    served = {row.id for row in rows if row.live_since is not None or row.activated_at_epoch}
    callers = [other for other in earlier if other.id in served]
    thresholds = catalog.snapshot(tx).policy.evals
    has_passed = not check_evals(tx, release, thresholds).blocks
    fix = f"Only its own eval can show that the mix works: `backstay eval run {release.id} -- COMMAND`."
    details: dict[tuple[str, str], list[str]] = {}
    for name, text in release.prompts.items():
        had_it = [other for other in earlier if other.prompts.get(name) == text]
        # A draft that merely had the same pair doesn't vouch for it.
        proven = [other for other in had_it if other.id in served or not check_evals(tx, other, thresholds).blocks]
        origins = sorted(proven or had_it[-1:], key=lambda other: other.id not in served)
        for tool_name, tool in release.spec.tools.items():
            met = [other for other in origins if tool_name in other.spec.tools]
            is_new_to_it = met and all(other.spec.tools[tool_name].schema != tool.schema for other in met)
            if is_new_to_it and (met[0].id, tool_name) not in details:
                found = _warnings(tx, name, met[0], release, tool_name, callers, has_passed)
                details[met[0].id, tool_name] = list(found)
    warnings = [detail for found in details.values() for detail in found][:_MOST_WARNINGS]
    return [Check("mix", "warning", detail, None if has_passed else fix) for detail in warnings]


def _warnings(
    tx: Transaction, prompt: str, origin: Release, release: Release, tool: str, callers: list[Release], has_passed: bool
) -> Iterator[str]:
    written, read = origin.spec.tools[tool].schema, release.spec.tools[tool].schema
    differing = _arguments(written) ^ _arguments(read)
    told = {name for name in _arguments(read) - _arguments(written) if _any_names(release.spec, name)}
    check = _check(written, read)
    if check is None or (differing and differing == told):
        return
    intro = f"prompts.{prompt} is {origin.id}'s, written for another {tool}."
    if check.verdict == "incompatible" and not has_passed:
        call = _rejected_call(tx, origin.id, tool, read)
        yield (
            f"{intro} {_rejection(check, read, release.id, tool)}"
            + (f"\nIt would reject {origin.id}'s recorded call {call}." if call else "")
        )
    for hazard in check.hazards:
        warning = f"{intro} {_in_our_words(hazard.message, origin.id, release.id)}"
        if hazard.kind == "default_added":
            yield warning + _always_carried(tx, callers, tool, hazard.path.removeprefix("$."))
        elif not has_passed:
            yield warning


def _always_carried(tx: Transaction, callers: list[Release], tool: str, argument: str) -> str:
    for other in callers:
        if tool in other.spec.tools and argument in _arguments(schema := other.spec.tools[tool].schema):
            recorded = intents.latest_arguments(tx, other.id, tool)
            if recorded and all(argument in args for args in recorded.values()):
                latest = plural(len(recorded), "call")
                return f"\n{other.id}'s calls always carried a value of their own (the latest {latest})."
            if argument in schema.get("required", ()):
                return f"\n{other.id}'s calls always carried a value of their own: its tool required one."
    return ""


def prompt_hazards(tx: Transaction, ours: Release, theirs: Release) -> Iterator[Conflict]:
    """Yields the hazards of one release's prompts with another's tools.

    None is proof: a model also reads the tools' schemas, and may cope.
    """
    prompts = sorted(
        name for name in ours.prompts | theirs.prompts if ours.prompts.get(name) != theirs.prompts.get(name)
    )

    def hazard(names: list[str], tool: str, reason: str, witness: Any = None, call: str | None = None) -> Conflict:
        components = [f"prompts.{name}" for name in names]
        return Conflict(ours.id, components, theirs.id, [f"tools.{tool}"], reason, witness, call)

    for tool, our_tool in ours.spec.tools.items() if prompts else ():
        if tool not in theirs.spec.tools:
            if naming := [name for name in prompts if _mentions(ours.prompts.get(name, ""), tool)]:
                yield hazard(naming, tool, f"{ours.id}'s prompt names {tool}, which {theirs.id} lacks")
            continue
        written, read = our_tool.schema, theirs.spec.tools[tool].schema
        if written == read or (check := _check(written, read)) is None:
            continue
        if check.verdict == "incompatible":
            reason = _rejection(check, read, theirs.id, tool)
            yield hazard(prompts, tool, reason, check.witness, _rejected_call(tx, ours.id, tool, read))
        for found in check.hazards:
            yield hazard(prompts, tool, _in_our_words(found.message, ours.id, theirs.id))


def _check(written: Schema, read: Schema) -> "SchemaCheck | None":
    from backstay.compat import check_schemas

    try:
        return check_schemas(written, read)
    except InvalidInput:
        return None  # Past the checker's limits, so nothing is known.


def _rejection(check: "SchemaCheck", read: Schema, reader: str, tool: str) -> str:
    witness = to_text(check.witness)
    shown = witness if len(witness) <= _LONGEST_WITNESS else witness[:_LONGEST_WITNESS] + "…"
    cause = check.reason.partition(" (")[2].removesuffix(").")
    given = list(check.witness) if isinstance(check.witness, dict) else []
    only = f" with only {', '.join(given)}" if given and set(read.get("required", ())) - set(given) else ""
    return f"{reader}'s {tool} rejects a call{only}, such as {shown}: {cause}."


def _rejected_call(tx: Transaction, release: str, tool: str, read: Schema) -> str | None:
    validator = compile_schema(read)
    recorded = intents.latest_arguments(tx, release, tool)
    return next((name for name, args in recorded.items() if not validator.is_valid(args)), None)


def _in_our_words(message: str, writer: str, reader: str) -> str:
    message = re.sub(r"\b[Tt]he writer\b", writer, message)
    return re.sub(r"\b[Tt]he reader\b", f"{reader}'s tool", message).replace("$.", "")


def _arguments(schema: Schema) -> set[str]:
    return set(schema.get("properties", ()))


def _any_names(spec: Spec, word: str) -> bool:
    return any(_mentions(prompt.text, word) for prompt in spec.prompts.values())


def _mentions(text: str, word: str) -> bool:
    """Returns whether a prompt names a tool or an argument.

    A name that is also a plain word, such as `query`, counts only where it is written as code.
    """
    if word not in text:
        return False
    name = re.escape(word)
    is_plain = word.isalpha() and word.islower()
    return bool(re.search(rf"[`'\"]{name}[`'\"]|\b{name}[(=]" if is_plain else rf"(?<!\w){name}(?!\w)", text))
