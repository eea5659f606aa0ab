"""Workers, and what they attest."""

from collections.abc import Iterator

from backstay.core.record import Record
from backstay.core.release import Environment, FileDigests, Spec


class Attestation(Record, frozen=True):
    files: FileDigests = {}
    """What it has loaded and, for the rest, what it would load. Empty for a file that it lacks."""
    python: str = ""
    packages: dict[str, str] = {}
    """Installed versions, by name as releases spell it. Empty for a package that it lacks."""
    environment: Environment = Environment()
    migrations: list[str] = []
    credentials: list[str] = []
    """Names that are set and not empty."""
    refusals: dict[str, dict[str, str]] = {}
    """By release digest: the components that it tried and failed to load, and why."""


class Worker(Record, frozen=True):
    id: str
    name: str
    release: str | None
    """The release under which it last took work, or stands ready to."""
    attestation: Attestation
    expires_at: float


def cannot_serve(attestation: Attestation, digest: str, spec: Spec) -> dict[str, str]:
    """By component, what the attestation shows to differ. What it does not mention counts as fitting."""
    problems = dict(attestation.refusals.get(digest, {}))
    groups = {f"tools.{name}": tool.code for name, tool in spec.tools.items()}
    for component, files in (groups | {"files": spec.files, "contract": spec.contract.code}).items():
        for path, wanted in files.items():
            if (held := attestation.files.get(path, wanted)) != wanted:
                problems.setdefault(component, f"{path} {'differs' if held else 'is missing'}")
    python = spec.runtime.python
    if python and attestation.python and not f"{attestation.python}.".startswith(f"{python}."):
        problems.setdefault("runtime", f"it runs Python {attestation.python}, not {python}")
    for component, name, version in pinned_packages(spec):
        if (held := attestation.packages.get(name, version)) != version:
            problems.setdefault(component, f"it has {name} {held or 'missing'}, not {version}")
    return problems | environment_mismatches(attestation, spec)


def pinned_packages(spec: Spec) -> Iterator[tuple[str, str, str]]:
    """Component, name and version."""
    groups = {f"tools.{name}": tool.packages for name, tool in spec.tools.items()}
    for component, pins in (groups | {"runtime": spec.runtime.packages}).items():
        for pin in pins:
            name, _, version = pin.partition("==")
            yield component, name, version


def environment_mismatches(attestation: Attestation, spec: Spec) -> dict[str, str]:
    problems = {}
    for name in Environment.__struct_fields__:
        wanted, held = getattr(spec.environment, name), getattr(attestation.environment, name)
        if wanted is not None and held is not None and held != wanted:
            problems["environment"] = f"its {name} is {held}, not {wanted}"
    if missing := [name for name in spec.contract.migrations if name not in attestation.migrations]:
        problems["contract"] = f"it lacks the migration {', '.join(missing)}"
    return problems
