"""Workers, what they say of themselves, and which releases they can therefore serve."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from backstay.core.models import named_provider
from backstay.core.record import Record
from backstay.core.release import Environment, FileDigests, Release, Spec
from backstay.core.wording import first_few


class Attestation(Record, frozen=True):
    """What a worker says of its own code, packages and environment."""

    files: FileDigests = {}
    """The digest of each file as it has loaded it, or would load it. Empty for a file that it lacks."""
    python: str = ""
    packages: dict[str, str] = {}
    """Installed versions, by name as releases spell it. Empty for a package that it lacks."""
    environment: Environment = Environment()
    migrations: list[str] = []
    credentials: list[str] = []
    """Names that are set and not empty."""
    refusals: dict[str, dict[str, str]] = {}
    """By release digest: the components that it tried and failed to load, and why."""
    supervises: bool = False
    """It starts each release in that release's own environment, as `backstay exec` does."""
    supervisor: str = ""
    """If it runs under `backstay exec`: its `BACKSTAY_SUPERVISOR`, which differs for each process started."""
    behind_proxy: bool = False
    """It runs under `backstay exec --listen`, which can hold its requests back."""
    models: dict[str, dict[str, str]] = {}
    """By component, then by model id or provider: why it can't build that model. Empty for one that it has built."""


class WorkerRow(Record, frozen=True):
    """A process that holds a lease."""

    id: str
    name: str
    release: str | None
    """The release under which it last took work, or stands ready to."""
    attestation: Attestation
    expires_at: float


def cannot_serve(attestation: Attestation, digest: str, spec: Spec) -> dict[str, str]:
    """Returns, by component, why a worker can't serve a release. What it doesn't attest counts as fitting."""
    problems = dict(attestation.refusals.get(digest, {}))
    groups = {f"tools.{name}": tool.code for name, tool in spec.tools.items()}
    groups["entry"] = spec.entry.code if spec.entry else {}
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
    return problems | unbuildable_models(attestation, spec) | environment_mismatches(attestation, spec)


def unbuildable_models(attestation: Attestation, spec: Spec) -> dict[str, str]:
    """Returns, by component, why the worker can't build one of the release's models."""
    problems = {}
    for component, model in spec.every_model().items() if attestation.models else ():
        known = attestation.models.get(component, {})
        if model.id and (why := known.get(model.id, known.get(named_provider(model.id) or ""))):
            problems[component] = f"it can't build {model.id}: {why}"
    return problems


def release_taken(worker: WorkerRow, preferred: Sequence[Release]) -> str | None:
    """Returns the first of these releases that the worker can serve.

    One that it has yet to attest comes last, since the worker may turn out to lack a file of it.
    """
    attestation = worker.attestation
    if attestation == Attestation():
        # A caller in another language attests nothing, and says which release it runs.
        return next((release.id for release in preferred if release.id == worker.release), None)
    able = [release for release in preferred if not cannot_serve(attestation, release.digest, release.spec)]
    attested = (release.id for release in able if _is_attested(attestation, release.spec))
    return next(attested, able[-1].id if able else None)


def _is_attested(attestation: Attestation, spec: Spec) -> bool:
    packages = {name for _, name, _ in pinned_packages(spec)}
    has_all = spec.stored_files().keys() <= attestation.files.keys() and packages <= attestation.packages.keys()
    return has_all or attestation.supervises


def by_problem(problems: dict[str, str]) -> dict[str, str]:
    """Joins the components that have the same problem, so that it is said once."""
    components: dict[str, list[str]] = {}
    for component, problem in problems.items():
        components.setdefault(problem, []).append(component)
    return {first_few(names, 3): problem for problem, names in components.items()}


def pinned_packages(spec: Spec) -> Iterator[tuple[str, str, str]]:
    """Yields the component, name and version of each package that a release pins."""
    groups = {f"tools.{name}": tool.packages for name, tool in spec.tools.items()}
    groups["entry"] = spec.entry.packages if spec.entry else []
    for component, pins in (groups | {"runtime": spec.runtime.packages}).items():
        for pin in pins:
            name, _, version = pin.partition("==")
            yield component, name, version


def environment_mismatches(attestation: Attestation, spec: Spec) -> dict[str, str]:
    """Returns, by component, how the worker's environment and migrations fall short of a release's."""
    problems = {}
    if not attestation.supervises and (
        differences := environment_differences(attestation.environment, spec.environment)
    ):
        problems["environment"] = "; ".join(differences)
    if missing := [name for name in spec.contract.migrations if name not in attestation.migrations]:
        problems["contract"] = f"it lacks the migration {', '.join(missing)}; BACKSTAY_MIGRATIONS names those done"
    return problems


def environment_differences(held: Environment, wanted: Environment) -> list[str]:
    """Describes each part in which two environments differ. A part that either leaves out is no difference."""
    parts = ((name, getattr(held, name), getattr(wanted, name)) for name in Environment.__struct_fields__)
    return [
        f"its {name} is {has}, not {needs}"
        for name, has, needs in parts
        if has is not None and needs is not None and not is_same_place(has, needs)
    ]


def unattested(held: Environment, wanted: Environment) -> list[str]:
    """Returns the parts that the release names, and of which the worker says nothing."""
    return [part for part in Environment.__struct_fields__ if getattr(wanted, part) and getattr(held, part) is None]


def is_same_place(held: str, wanted: str) -> bool:
    """Says whether a path ends as the wanted one does: `ops` and `profiles/ops` both fit `/srv/profiles/ops`."""
    ending = PurePosixPath(wanted.removeprefix("~/")).parts
    path = PurePosixPath(held)
    # OpenClaw keeps the profile NAME in NAME/user-data.
    paths = (path, path.parent) if path.name == "user-data" else (path,)
    return not ending or any(path.parts[-len(ending) :] == ending for path in paths)
