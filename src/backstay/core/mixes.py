"""A release made of the components of others, and what keeps two components out of one release."""

from collections.abc import Iterator, Mapping
from typing import Any

from backstay.core.canonical import digest_bytes, digest_value
from backstay.core.record import Record
from backstay.core.release import Contract, EntryPoint, Prompt, Spec, Tool
from backstay.core.values import encode

GROUPS = ("models", "prompts", "tools")


class Conflict(Record, frozen=True):
    """No mix works that has one of the first components from the first release and one of the second's."""

    first: str
    first_components: list[str]
    second: str
    second_components: list[str]
    reason: str
    witness: Any = None
    """A call that the tool rejects, made from the schemas."""
    call: str | None = None
    """A recorded intent that the tool would reject."""


def mix(base: Spec, sources: Mapping[str, Spec]) -> Spec:
    """`base` with each named component as its source has it. One that its source lacks is left out."""
    parts = base.components()
    for name, source in sources.items():
        group, _, member = name.partition(".")
        parts[name] = getattr(source, group).get(member) if member else getattr(source, name)
    fields: dict[str, Any] = {group: {} for group in GROUPS}
    for name, part in parts.items():
        group, _, member = name.partition(".")
        if not member:
            fields[name] = part
        elif part is not None:
            fields[group][member] = part
    return Spec(agent=base.agent, **fields)


def is_named(component: str, names: list[str]) -> bool:
    """Whether the names include the component, or its group: `models`, `prompts` or `tools`."""
    return component in names or component.partition(".")[0] in names


def structural_conflicts(first: str, ours: Spec, second: str, theirs: Spec) -> Iterator[Conflict]:
    """Components that can't be in one folder, or in one environment."""
    our_claims, their_claims = _claims(ours), _claims(theirs)
    for thing in sorted(our_claims.keys() & their_claims.keys()):
        (our_version, we_claim), (their_version, they_claim) = our_claims[thing], their_claims[thing]
        if our_version != their_version and len({*we_claim, *they_claim}) > 1:
            reason = f"they need different versions of {thing}"
            yield Conflict(first, we_claim, second, they_claim, reason)
    for (owner, spec), (other, other_spec) in (((first, ours), (second, theirs)), ((second, theirs), (first, ours))):
        lacking = set(spec.contract.independent) - {*other_spec.components(), *GROUPS}
        for name in sorted(lacking):
            yield Conflict(owner, ["contract"], other, [name], f"{owner}'s contract names {name}, which {other} lacks")
        if not spec.model.id and (
            python := [f"tools.{name}" for name, tool in other_spec.tools.items() if tool.python]
        ):
            yield Conflict(owner, ["model"], other, python, f"a Python tool needs a model, and {owner} names none")


def _claims(spec: Spec) -> dict[str, tuple[str, list[str]]]:
    """By file or package: the version that the release has, and the components that hold it."""
    claims: dict[str, tuple[str, list[str]]] = {}
    for name, part in spec.components().items():
        for thing, version in _held_by(name, part).items():
            claims.setdefault(thing, (version, []))[1].append(name)
    return claims


def _held_by(name: str, part: Any) -> dict[str, str]:
    if isinstance(part, Prompt):
        return {part.path: digest_bytes(part.text.encode())}
    if isinstance(part, Tool):
        return part.code | _schema_files(part) | _packages(part.packages)
    if isinstance(part, EntryPoint):
        return part.code | _packages(part.packages)
    if isinstance(part, Contract):
        return part.code | _schema_files(part.state, part.queue)
    if name == "runtime":
        return _packages(part.packages)
    return dict(part) if name == "files" else {}


def _schema_files(*owners: Any) -> dict[str, str]:
    return {owner.schema_path: digest_value(owner.schema) for owner in owners if owner.schema_path}


def _packages(pins: list[str]) -> dict[str, str]:
    return {f"the package {pin.partition('==')[0]}": pin for pin in pins}


def changed_components(before: Spec, after: Spec) -> list[str]:
    """Those whose digests differ, or that only one of the two has."""
    old, new = before.components(), after.components()
    return [name for name in new | old if _differ(old.get(name), new.get(name))]


def _differ(one: object, other: object) -> bool:
    # Encoding is far quicker than a digest, and most components are spelt alike. `==` would take 1 for true.
    return encode(one) != encode(other) and digest_value(one) != digest_value(other)
