"""Which models this process can build, as its framework adapters report it."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from backstay.core.release import Spec
from backstay.core.values import note
from backstay.engine.secrets import Secrets

_MOST_BUILDERS = 64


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
        """Whether there is room for a builder, and none has this key yet."""
        return key not in self._builders and len(self._builders) < _MOST_BUILDERS

    def add(self, key: Hashable, builder: ModelBuilder) -> None:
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
