"""Builds a bundle from a manifest and the files that it names."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.core.release import (
    Bundle,
    Contract,
    Environment,
    FileDigests,
    Format,
    InFlight,
    Limits,
    Model,
    NamedModel,
    OutsideCheck,
    Prompt,
    Runtime,
    Schema,
    Spec,
    Tool,
    ToolSettings,
)
from backstay.core.values import MIB
from backstay.manifest.checks import check_bundle, check_entry, check_reference, schema_files
from backstay.manifest.documents import load_document, locating, read_document
from backstay.manifest.folder import Folder
from backstay.manifest.imports import LocalModules, add_own_packages, build_entry
from backstay.manifest.modules import Suppliers, pin
from backstay.manifest.openclaw import read_config, refuse_workspace_tokens
from backstay.manifest.reading import MAX_SPEC_BYTES, Keys, Mistake, read_text, suggest, under
from backstay.manifest.secrets import PLACEHOLDER, SecretGuard, runtime_secrets
from backstay.manifest.signatures import SignatureRequest, read_signatures


class ToolEntry(ToolSettings, frozen=True):
    """A tool as the manifest writes it. `schema` is a path, or the schema itself."""

    schema: str | Schema | None = None
    description: str | None = None


class PromptEntry(Record, frozen=True):
    """A prompt that is a template."""

    file: str
    variables: list[str] | None = None


class FormatEntry(Record, frozen=True):
    """The format of saved state, or of queued work, as the manifest writes it."""

    writes: int = 1
    reads: list[int] | None = None
    """By default, the version that it writes."""
    schema: str | Schema | None = None
    reader: str | None = None


class ContractEntry(Record, frozen=True):
    """The contract as the manifest writes it."""

    state: FormatEntry = FormatEntry()
    queue: FormatEntry = FormatEntry()
    checks: dict[str, OutsideCheck] = {}
    migrations: list[str] = []
    in_flight: InFlight = "replan"
    independent: list[str] = []


class Manifest(Record, frozen=True):
    """`backstay.yaml` as it is written. `build_bundle` turns it into a `Spec`."""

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


def build_bundle(manifest: Path) -> Bundle:
    """Builds a release from a manifest. Raises `InvalidInput` with the file, line and key of the first mistake."""
    document = load_document(manifest, Manifest)
    guard = SecretGuard((name for tool in document.value.tools.values() for name in tool.credentials), manifest.parent)
    guard.add(runtime_secrets(document.value.runtime))
    guard.check(manifest.name, document.text.encode())
    with locating(manifest, document.lines):
        bundle = _Builder(Folder(manifest, guard), guard, document.value).build()
        check_bundle(bundle)
    refuse_workspace_tokens(bundle)
    return bundle


def _as_set(items: Iterable[str]) -> list[str]:
    return sorted(set(items))


def _contract_functions(entry: ContractEntry) -> dict[Keys, str | None]:
    readers: dict[Keys, str | None] = {("state", "reader"): entry.state.reader, ("queue", "reader"): entry.queue.reader}
    return readers | {("checks", name, "python"): check.python for name, check in entry.checks.items()}


class _Builder:
    def __init__(self, folder: Folder, guard: SecretGuard, manifest: Manifest) -> None:
        self._manifest = manifest
        self._folder = folder
        self._guard = guard
        self._modules = LocalModules(folder, follow_editable=manifest.entry is not None)
        self._suppliers = Suppliers()
        self._schemas: dict[str, Schema] = {}
        self._copied = 0

    def build(self) -> Bundle:
        manifest = self._manifest
        if manifest.entry is not None:
            with under("entry"):
                check_entry(manifest.entry)
        functions = [reference for tool in manifest.tools.values() for reference in tool.references()]
        functions += filter(None, _contract_functions(manifest.contract).values())
        add_own_packages(self._modules, self._suppliers, manifest.entry, functions)
        spec = Spec(
            agent=manifest.agent,
            tools={name: self._tool(name, entry) for name, entry in manifest.tools.items()},
            model=manifest.model,
            sampling=manifest.sampling,
            models=manifest.models,
            prompts={name: self._prompt(name, entry) for name, entry in manifest.prompts.items()},
            limits=manifest.limits,
            runtime=self._runtime(manifest.runtime),
            environment=manifest.environment,
            contract=self._contract(manifest.contract),
        )
        if manifest.entry is not None:
            with under("entry"):
                entry = build_entry(self._modules, self._suppliers, manifest.entry, spec.stored_files())
            spec = replace(spec, entry=entry)
        spec, configs = self._with_openclaw(spec)
        files = self._files(manifest.files, configs, spec)
        spec = replace(spec, files=files, tools=self._with_signatures(manifest.tools, spec))
        return Bundle(spec, self._folder.blobs)

    def _prompt(self, name: str, entry: str | PromptEntry) -> Prompt:
        written, variables = (entry, None) if isinstance(entry, str) else (entry.file, entry.variables)
        with under("prompts", name):
            if "\n" in written or len(written) > 255:
                raise InvalidInput("expected the path of a file", hint="Put the prompt's text in a file.")
            path = self._folder.relative(written)
            self._folder.read(path)
            self._count_copy(path)
            return Prompt(path, read_text(self._folder.file(path)), variables and _as_set(variables))

    def _count_copy(self, path: str) -> None:
        self._copied += self._folder.file(path).stat().st_size
        if self._copied > MAX_SPEC_BYTES:
            raise InvalidInput(f"prompts and schemas come to more than {MAX_SPEC_BYTES // MIB} MiB, counting each use")

    def _tool(self, name: str, entry: ToolEntry) -> Tool:
        if entry.python is None and entry.schema is None:
            raise Mistake(("tools", name), "give `python: module:function`, or `schema` for an MCP server's tool")
        code: FileDigests = {}
        packages: list[str] = []
        for key, reference in entry.functions().items():
            with under("tools", name, key):
                found, pins = self._code(reference)
            code |= found
            packages += pins
        schema, schema_path = self._schema(entry.schema, "tools", name, "schema")
        derived: dict[str, Any] = {
            "schema": schema or {},
            "schema_path": schema_path,
            "schema_inline": isinstance(entry.schema, dict),
            "description": entry.description or "",
            "code": code,
            "packages": _as_set(packages),
            "destinations": _as_set(host.lower() for host in entry.destinations),
            "credentials": {variable: _as_set(scopes) for variable, scopes in entry.credentials.items()},
        }
        return Tool(**asdict(entry) | derived)

    def _code(self, reference: str) -> tuple[FileDigests, list[str]]:
        """Returns the local files of a function, or else the installed packages that supply it."""
        check_reference(reference)
        module = reference.partition(":")[0]
        if self._modules.path_of(module):
            return self._modules.code_of(module), []
        is_local = self._modules.path_of(module.partition(".")[0])
        pins = None if is_local else self._suppliers.pins(module)
        if pins is None:
            package, _, name = module.rpartition(".")
            beside = self._folder.file(package.replace(".", "/")).glob("*.py")
            raise InvalidInput(
                f"there is no module {module} in the manifest's folder, or in an installed package",
                hint=suggest(name, sorted(path.stem for path in beside)),
            )
        return {}, pins

    def _schema(self, written: str | Schema | None, *keys: str) -> tuple[Schema | None, str | None]:
        if not isinstance(written, str):
            return written, None
        with under(*keys):
            path = self._folder.relative(written)
            if path not in self._schemas:
                self._folder.read(path)
                self._schemas[path] = read_document(self._folder.file(path), Schema)
            self._count_copy(path)
        return self._schemas[path], path

    def _with_signatures(self, entries: dict[str, ToolEntry], spec: Spec) -> dict[str, Tool]:
        """Derives the schemas that the manifest leaves out, and checks that those tools' other functions exist."""
        derived = {name: tool for name, tool in spec.tools.items() if entries[name].schema is None}
        places: dict[str, Keys] = {}
        for name, tool in derived.items():
            for key, reference in tool.functions().items():
                places.setdefault(reference, ("tools", name, key))
        sources = {path: self._folder.blobs[digest] for tool in derived.values() for path, digest in tool.code.items()}
        wanted = dict.fromkeys(places, False) | {str(tool.python): True for tool in derived.values()}
        signatures = read_signatures(SignatureRequest(str(self._folder.root), sources, wanted), spec.credential_names())
        for reference, signature in signatures.items():
            with under(*places[reference]):
                # A default, or an error, may carry what the module read from the environment.
                self._guard.check(f"the signature of {reference}", repr(signature).encode())
                if signature.problem:
                    raise InvalidInput(signature.problem, hint=signature.hint)
                if PLACEHOLDER in repr(signature):
                    raise InvalidInput("its signature holds a credential", hint="Read that inside the function.")
        tools = dict(spec.tools)
        for name, tool in derived.items():
            signature = signatures[str(tool.python)]
            description = signature.description if entries[name].description is None else tool.description
            tools[name] = replace(tool, schema=signature.schema, description=description)
        return tools

    def _runtime(self, runtime: Runtime) -> Runtime:
        pins: dict[str, str] = {}
        for index, requirement in enumerate(runtime.packages):
            with under("runtime", "packages", index):
                pinned = pin(requirement)
                if (other := pins.setdefault(pinned.partition("==")[0], pinned)) != pinned:
                    raise InvalidInput(f"{pinned} contradicts {other}")
        with under("runtime", "watch"):
            watch = _as_set(map(self._folder.relative, runtime.watch))
        return replace(runtime, packages=_as_set(pins.values()), watch=watch, credentials=_as_set(runtime.credentials))

    def _with_openclaw(self, spec: Spec) -> tuple[Spec, list[str]]:
        """Returns the spec with what its OpenClaw config adds, and the files that make up that config."""
        if spec.runtime.openclaw is None:
            return spec, []
        with under("runtime", "openclaw"):
            path = self._folder.relative(spec.runtime.openclaw)
            self._folder.read(path)
            config = read_config(self._folder.root / path)
            spec = config.applied_to(spec, path)
            files = [self._folder.relative(str(file)) for file in config.texts]
        self._guard.add(runtime_secrets(spec.runtime))
        return spec, files

    def _contract(self, entry: ContractEntry) -> Contract:
        code: FileDigests = {}
        for keys, reference in _contract_functions(entry).items():
            if reference is not None:
                with under("contract", *keys):
                    code |= self._code(reference)[0]
        checks = dict(entry.checks)
        for name, check in entry.checks.items():
            if check.known_bad is not None:
                with under("contract", "checks", name, "known_bad"):
                    code |= {path: self._folder.store(path) for path in self._folder.match(check.known_bad)}
                    checks[name] = replace(check, known_bad=self._folder.relative(check.known_bad))
        return Contract(
            state=self._format("state", entry.state),
            queue=self._format("queue", entry.queue),
            checks=checks,
            code=code,
            migrations=_as_set(entry.migrations),
            in_flight=entry.in_flight,
            independent=_as_set(entry.independent),
        )

    def _format(self, name: str, entry: FormatEntry) -> Format:
        schema, path = self._schema(entry.schema, "contract", name, "schema")
        reads = [entry.writes] if entry.reads is None else entry.reads
        return Format(entry.writes, tuple(sorted(set(reads))), schema, path, entry.reader)

    def _files(self, patterns: list[str], configs: list[str], spec: Spec) -> FileDigests:
        # A file belongs to one component, so that changing a prompt or a tool changes nothing else.
        taken = {*spec.stored_files(), *(prompt.path for prompt in spec.prompts.values())}
        taken |= {path for _, path, _ in schema_files(spec)}
        files: FileDigests = {}
        for index, pattern in enumerate(patterns):
            with under("files", index):
                matched = self._folder.match(pattern)
                files |= {path: self._folder.store(path) for path in matched if path not in taken}
        with under("runtime"):
            matched = [*configs, *self._folder.watched(spec.runtime.watch)]
            files |= {path: self._folder.store(path) for path in matched if path not in taken}
        return dict(sorted(files.items()))
