"""Works out what a worker reports about itself: its code, its environment and the models that it can build."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from backstay.core.release import Environment, FileDigests, Release, Spec
from backstay.core.values import note
from backstay.core.workers import (
    Attestation,
    environment_differences,
    environment_mismatches,
    pinned_packages,
    unbuildable_models,
)
from backstay.engine.environment import Source, observe, revision
from backstay.engine.loading import CodeLoader
from backstay.engine.secrets import Secrets
from backstay.manifest.secrets import credentials_here
from backstay.runtime.live_files import CHECKOUT, LISTEN_FD, SUPERVISOR, Digests

_MOST_BUILDERS = 64
_NO_ENVIRONMENT = Environment()


class ModelBuilder(NamedTuple):
    """How one of an agent's models is built from a release's model id."""

    name: str | None
    """The release's named model that it serves. With None, or a name that a release lacks, it serves the main one."""
    build: Callable[[str], object]
    """Raises if it can't build the model of this id. It must send no request."""
    missing: Mapping[str, str] = {}
    """By provider, why no model of it can be built here. It judges a release that the worker has yet to hear of."""


class ModelBuilders:
    """A worker's builders, and what each has made of the ids that it was given."""

    def __init__(self) -> None:
        self._builders: dict[Hashable, tuple[ModelBuilder, set[str]]] = {}

    def wants(self, key: Hashable) -> bool:
        """Says whether there is room for a builder, and none has this key yet."""
        return key not in self._builders and len(self._builders) < _MOST_BUILDERS

    def add(self, key: Hashable, builder: ModelBuilder) -> None:
        """Registers a builder under this key."""
        self._builders[key] = (builder, set())

    def attestation(self, specs: Iterable[Spec]) -> dict[str, dict[str, str]]:
        """Tries the models of these releases, and returns `Attestation.models`."""
        specs = list(specs)
        found: dict[str, dict[str, str]] = {}
        for builder, built in self._builders.copy().values():
            named = f"models.{builder.name}" if builder.name else "model"
            found.setdefault(named, {}).update(builder.missing)
            for spec in specs:
                component = named if builder.name in spec.models else "model"
                if model_id := spec.models.get(builder.name or "", spec.model).id:
                    problems = found.setdefault(component, {})
                    problems[model_id] = problems.get(model_id) or _problem(builder, built, model_id, spec)
        return found


def _problem(builder: ModelBuilder, built: set[str], model_id: str, spec: Spec) -> str:
    if model_id not in built:
        try:
            builder.build(model_id)
        except Exception as error:
            return note(Secrets(spec).text(str(error) or type(error).__name__))
        built.add(model_id)
    return ""


class Attester:
    """Knows which releases' code, environment and models this process has."""

    def __init__(
        self, root: Path, stored: Callable[[str], bytes], sources: Mapping[str, Source], migrations: Sequence[str]
    ) -> None:
        self.root = root
        self.loader = CodeLoader(root, stored, is_checkout=os.environ.get(CHECKOUT) == str(root))
        self.sources = sources
        self.models = ModelBuilders()
        self._profiles: list[str] = []
        self._observed = (-1, _NO_ENVIRONMENT)
        self._migrations = sorted(migrations)
        self._refusals: dict[str, dict[str, str]] = {}
        self._on_disk = Digests()

    @property
    def environment(self) -> Environment:
        """The environment as of the last renewal of the lease, or the last `backstay.attest`."""
        seen, environment = self._observed
        return environment if seen == revision() else self.observe(())

    def fits(self, spec: Spec) -> bool:
        """Says whether this process's environment is one that the release may run in."""
        wanted = spec.environment
        return wanted == _NO_ENVIRONMENT or not environment_differences(self.environment, wanted)

    def mismatches(self, release: Release) -> dict[str, str]:
        """Loads the release. Returns why this process can't serve each component, if there are any such."""
        # Loaded first, since a module may attest what it opens as it is imported.
        found, secrets = self.loader.mismatches(release.spec), Secrets(release.spec)
        problems = {component: note(secrets.text(why)) for component, why in found.items()}
        self._refusals = {digest: why for digest, why in self._refusals.items() if digest != release.digest}
        if problems:
            self._refusals[release.digest] = problems
        models = self.models.attestation([release.spec])
        own = Attestation(environment=self.observe([release.spec]), migrations=self._migrations, models=models)
        return problems | unbuildable_models(own, release.spec) | environment_mismatches(own, release.spec)

    def data_files(self, spec: Spec) -> FileDigests:
        """Returns the files that the release's code opens by itself. One in an installed package has its full path."""
        locations = self.loader.locations
        locations.learn(spec)
        data = {path: digest for path, digest in spec.files.items() if not path.endswith(".py")}
        return {str(locations.file(path)) if locations.is_moved(path) else path: data[path] for path in data}

    def observe(self, specs: Iterable[Spec]) -> Environment:
        """Looks at the environment again, and for the browser profiles that these releases name."""
        wanted = [profile for spec in specs if (profile := spec.environment.browser_profile)]
        self._profiles = wanted or self._profiles
        self._observed = (revision(), observe(self.sources, self._profiles))
        return self._observed[1]

    def attestation(self, specs: Iterable[Spec]) -> Attestation:
        """Returns enough for the store to tell, with no import, which of these releases this process could serve."""
        specs = list(specs)
        loaded, locations = self.loader.attest(), self.loader.locations
        for spec in specs:
            locations.learn(spec)
        paths = {path for spec in specs for path in spec.stored_files()}
        packages = {name for spec in specs for _, name, _ in pinned_packages(spec)}
        facts = self.loader.runtime_facts(packages)
        return Attestation(
            files={
                path: loaded.get(path) or self._on_disk.of(str(locations.file(path))) or "" for path in sorted(paths)
            },
            python=facts.python,
            packages={name: facts.packages.get(name) or "" for name in sorted(packages)},
            environment=self.observe(specs),
            migrations=self._migrations,
            credentials=sorted({name for spec in specs for name in credentials_here(spec)}),
            refusals=self._refusals,
            supervisor=os.environ.get(SUPERVISOR, ""),
            behind_proxy=LISTEN_FD in os.environ,
            models=self.models.attestation(specs),
        )
