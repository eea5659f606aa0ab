"""A release: the immutable record of everything that decides an agent's behaviour."""

import re
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any, Literal

import msgspec
from msgspec.structs import asdict, replace

from backstay.core.canonical import digest_value
from backstay.core.errors import Damaged, InvalidInput
from backstay.core.record import Record

MANIFEST_VERSION = 1
USUAL_KEY_LIFETIME = 86400.0
"""Assumed for a tool with no `key_lifetime`. Stripe, for one, may forget an idempotency key after a day."""

InFlight = Literal["replan", "drain", "cancel"]
Schema = dict[str, Any]
FileDigests = dict[str, str]
"""POSIX path, relative to the manifest, to the digest of the file's stored bytes."""

_HOW_TO_MEND = "Mend it from the files that it was made of: `backstay release create DIR --reason TEXT`."

_PLACEHOLDER = r"\{([^\W\d]\w*)\}"
_TOKEN = re.compile(r"\{\{|\}\}|" + _PLACEHOLDER + r"|[{}]")
_LONE_PLACEHOLDER = re.compile(r"(?<![{$\\/])" + _PLACEHOLDER + r"(?!\})")


class Content(Record, frozen=True):
    """Part of a digest. Defaults are left out of it, so a new optional field changes no old digest.

    For the same reason a default, once released, never changes.
    """


class Model(Content, frozen=True):
    """A model, as the manifest names and describes it."""

    id: str | None = None
    pinned: bool | None = None
    context_window: int | None = None
    tokenizer: str | None = None
    retires: str | None = None
    fallbacks: list[str] = []

    @property
    def name(self) -> str:
        """The id without its provider, as that provider's own SDK takes it."""
        from backstay.core.models import parse_id  # That module imports this one.

        return self.id.strip()[-len(parse_id(self.id).name) :] if self.id else ""


class NamedModel(Model, frozen=True):
    """A model together with its own sampling."""

    sampling: dict[str, Any] = {}


class Prompt(Content, frozen=True):
    """A prompt's text, and the file that it came from."""

    path: str
    text: str
    variables: list[str] | None = None
    """The names that a template needs values for. None for a plain text."""


class EntryPoint(Content, frozen=True):
    """The agent's own code."""

    python: str
    """`module:name`, or a module alone."""
    code: FileDigests = {}
    """Its module, and every module of the project that it imports."""
    packages: list[str] = []
    """`name==version` of each installed package that the release's code imports."""


class ToolSettings(Content, frozen=True, kw_only=True):
    """The settings of a tool that a release takes from the manifest unchanged."""

    python: str | None = None
    """`module:name`. Without it the caller sends the request, as the MCP gateway does."""
    effect: Literal["read", "write"] = "write"
    key: str | None = None
    idempotent: bool = False
    key_lifetime: float | None = None
    """Seconds for which the provider remembers an idempotency key."""
    reconcile: str | None = None
    compensate: str | None = None
    reconcile_compensation: str | None = None
    owner: str | None = None
    approval: bool = False
    destinations: list[str] = []
    credentials: dict[str, list[str]] = {}
    timeout: float | None = None
    on_error: Literal["unknown", "failed"] = "unknown"
    """What an MCP server's `isError` answer means."""
    failed_on: list[str] = []
    """Names of the exceptions that the tool raises only when it has changed nothing."""
    failed_when: Schema | None = None
    """Matches the results that the tool returns only when it has changed nothing."""
    gets_write: bool = False
    """The tool changes things by HTTP GET."""

    @property
    def error_is_failure(self) -> bool:
        """Whether the tool's own error answer shows that nothing was applied."""
        return self.effect == "read" or self.on_error == "failed"

    def functions(self) -> dict[str, str]:
        """Returns each `module:name` that the tool names, by its key in the manifest."""
        keys = ("python", "reconcile", "compensate", "reconcile_compensation")
        return {key: reference for key in keys if (reference := getattr(self, key)) is not None}

    def references(self) -> list[str]:
        """Returns each `module:name` that the tool names."""
        return list(self.functions().values())


class Tool(ToolSettings, frozen=True):
    """A tool of a release: its settings, with the schema and the code that were found for it."""

    schema: Schema
    schema_path: str | None = None
    schema_inline: bool = False
    """The manifest itself holds the schema. With neither this nor a path, it came from the signature."""
    description: str = ""
    code: FileDigests = {}
    """The modules of its functions, and the local modules they import."""
    packages: list[str] = []
    """`name==version` of each installed package that supplies one of its functions."""


class Limits(Content, frozen=True):
    """The default timeout of a call in seconds, how often a call is retried, and how many runs may be queued."""

    timeout: float = 30.0
    retries: int = 2
    queue: int = 1000


class Runtime(Content, frozen=True):
    """The Python, the packages and the host program that a release runs on."""

    python: str | None = None
    packages: list[str] = []
    check: list[str] = []
    """The runtime's own check command, run on a checkout."""
    watch: list[str] = []
    """Patterns of files that the runtime picks up by itself, so that a new one is drift."""
    openclaw: str | None = None
    """The path of OpenClaw's config."""
    credentials: list[str] = []
    """Variables that the runtime itself needs. An OpenClaw config adds those that it names."""


class Environment(Content, frozen=True):
    """The place where a release expects to run, which workers attest."""

    workspace: str | None = None
    browser_profile: str | None = None
    network: str | None = None
    state_path: str | None = None


class Format(Content, frozen=True):
    """The versions of saved state, or of queued work, that a release writes and reads."""

    writes: int = 1
    reads: tuple[int, ...] = (1,)
    schema: Schema | None = None
    schema_path: str | None = None
    reader: str | None = None
    """`module:function` that takes one record and raises if the release can't use it."""


class OutsideCheck(Content, frozen=True):
    """A function or a command that says whether the release can read state that Backstay doesn't hold."""

    python: str | None = None
    command: list[str] = []
    path: str | None = None
    """The file or folder of that state. The check is given a copy."""
    known_bad: str | None = None
    """A stored file that the check must reject, or it proves nothing."""


class Contract(Content, frozen=True):
    """What a release can read of other releases' state and work, and what becomes of its runs when it is replaced."""

    state: Format = Format()
    queue: Format = Format()
    checks: dict[str, OutsideCheck] = {}
    code: FileDigests = {}
    """The files of the readers and checks."""
    migrations: list[str] = []
    in_flight: InFlight = "replan"
    independent: list[str] = []
    """Components whose behaviour doesn't depend on the others."""

    def references(self) -> list[str]:
        """Returns each `module:name` that the contract names."""
        names = (self.state.reader, self.queue.reader, *(check.python for check in self.checks.values()))
        return [name for name in names if name]


class Spec(Content, frozen=True):
    """The content of a release: all that its digest covers."""

    agent: str
    tools: dict[str, Tool]
    model: Model = Model()
    sampling: dict[str, Any] = {}
    prompts: dict[str, Prompt] = {}
    limits: Limits = Limits()
    runtime: Runtime = Runtime()
    environment: Environment = Environment()
    files: FileDigests = {}
    contract: Contract = Contract()
    models: dict[str, NamedModel] = {}
    entry: EntryPoint | None = None

    def digest(self) -> str:
        """Returns the release's identity. With an entry, it is the same for a flat and a `src` layout."""
        spec = _without_src(self) if self.entry else self
        return digest_value({"agent": self.agent, "components": spec.component_digests()})

    def components(self) -> dict[str, Any]:
        """Returns the parts that are compared and mixed one by one, by names such as `model` and `tools.refund`."""
        return {
            "model": self.model,
            "sampling": self.sampling,
            **{f"models.{name}": model for name, model in sorted(self.models.items())},
            **{f"prompts.{name}": prompt for name, prompt in sorted(self.prompts.items())},
            **{f"tools.{name}": tool for name, tool in sorted(self.tools.items())},
            **({"entry": self.entry} if self.entry else {}),
            "limits": self.limits,
            "runtime": self.runtime,
            "environment": self.environment,
            "files": self.files,
            "contract": self.contract,
        }

    def component_digests(self) -> dict[str, str]:
        """Returns the digest of each component."""
        return {name: digest_value(part) for name, part in self.components().items()}

    def stored_files(self) -> FileDigests:
        """Returns every file that is kept as bytes. Prompts and schemas are kept in the spec itself."""
        code = {path: digest for tool in self.tools.values() for path, digest in tool.code.items()}
        return code | (self.entry.code if self.entry else {}) | self.contract.code | self.files

    def every_model(self) -> dict[str, NamedModel]:
        """Returns the main model and each named one, with their sampling, by component."""
        main = NamedModel(**asdict(self.model), sampling=self.sampling)
        return {"model": main} | {f"models.{name}": model for name, model in sorted(self.models.items())}

    def credential_names(self) -> set[str]:
        """Returns the environment variables that the tools and the runtime need."""
        return {*self.runtime.credentials, *(name for tool in self.tools.values() for name in tool.credentials)}

    def timeout_of(self, tool: str) -> float:
        """Returns the seconds that one call of a tool may take."""
        return self.tools[tool].timeout or self.limits.timeout


def _without_src(spec: Spec) -> Spec:
    """Returns the spec with the paths that its files have in a wheel."""
    stored = spec.stored_files()

    def path(written: Any) -> Any:
        flat = written and written.removeprefix("src/")
        return written if flat in stored else flat

    def files(digests: FileDigests) -> FileDigests:
        return {path(written): digest for written, digest in digests.items()}

    return replace(
        spec,
        entry=spec.entry and replace(spec.entry, code=files(spec.entry.code)),
        tools={n: replace(t, code=files(t.code), schema_path=path(t.schema_path)) for n, t in spec.tools.items()},
        prompts={name: replace(prompt, path=path(prompt.path)) for name, prompt in spec.prompts.items()},
        files=files(spec.files),
        contract=replace(spec.contract, code=files(spec.contract.code)),
    )


class Bundle(Record, frozen=True):
    """A spec with the bytes of its stored files, by digest: enough to check it out."""

    spec: Spec
    blobs: dict[str, bytes]


class Release(Record, frozen=True):
    """A stored release. An agent reads its model, prompts, sampling and tools from this."""

    id: str
    digest: str
    spec: Spec
    parent: str | None
    creator: str
    reason: str
    created_at: float
    manifest_version: int = MANIFEST_VERSION

    @property
    def model(self) -> Model:
        """The main model."""
        return self.spec.model

    @property
    def prompts(self) -> dict[str, str]:
        """Each prompt as it is written. `prompt` fills a template."""
        return {name: prompt.text for name, prompt in self.spec.prompts.items()}

    def prompt(self, name: str, /, **values: object) -> str:
        """Returns a prompt, with its variables filled. Values that it doesn't use are ignored."""
        prompt = self.spec.prompts.get(name)
        if prompt is None:
            raise InvalidInput(f"{self.id} has no prompt {name}; it has {', '.join(self.spec.prompts) or 'none'}")
        if prompt.variables is None:
            return prompt.text
        if missing := [variable for variable in prompt.variables if variable not in values]:
            raise InvalidInput(f"prompts.{name} of {self.id} needs a value for {', '.join(missing)}")
        return _fill(prompt.text, values)

    def model_for(self, name: str | None = None) -> NamedModel:
        """Returns the named model with its sampling, or the main one if the release has none of that name."""
        model = self.spec.models.get(name or "") or self.spec.every_model()["model"]
        return msgspec.json.decode(msgspec.json.encode(model), type=NamedModel)  # A copy that the caller may change.

    @property
    def sampling(self) -> dict[str, Any]:
        """The main model's sampling settings, as a copy that the caller may change."""
        return msgspec.json.decode(msgspec.json.encode(self.spec.sampling), type=dict[str, Any])

    @property
    def tools(self) -> dict[str, Tool]:
        """The tools, by name."""
        return dict(self.spec.tools)


def spec_damage(release: Release) -> Damaged | None:
    """Returns the error to raise if a release's prompts, tools and settings are not those that its digest names."""
    if release.spec.digest() == release.digest:
        return None
    return Damaged(f"{release.id} no longer matches its digest", hint=_HOW_TO_MEND)


def file_damage(release: Release, intact: Container[str]) -> Damaged | None:
    """Returns the error to raise if one of a release's files is not among the `intact` digests."""
    for path, digest in release.spec.stored_files().items():
        if digest not in intact:
            return Damaged(f"the file {path} of {release.id} no longer matches its digest", hint=_HOW_TO_MEND)
    return None


@lru_cache(maxsize=64)
def _parse_template(template: str) -> list[tuple[str, str | None]]:
    """Splits a prompt template into pieces of text, each with the variable that follows it.

    A template is written as for `str.format`, with only plain names between the braces.
    """
    parts: list[tuple[str, str | None]] = []
    start = 0
    for token in _TOKEN.finditer(template):
        if len(token[0]) == 1:
            line = template.count("\n", 0, token.start()) + 1
            raise InvalidInput(
                f"line {line} of the template has a {token[0]} that is not part of a {{name}}",
                hint="Write {{ and }} for braces that the model should see.",
            )
        parts.append((template[start : token.start()] + ("" if token[1] else token[0][0]), token[1]))
        start = token.end()
    return [*parts, (template[start:], None)]


def template_variables(template: str) -> list[str]:
    """Returns the names that a template uses, sorted. Raises `InvalidInput` for a stray brace."""
    return sorted({name for _, name in _parse_template(template) if name})


def apparent_variables(text: str) -> list[str]:
    """Returns the names in a plain text that look like a template's variables."""
    return sorted(set(_LONE_PLACEHOLDER.findall(text)))


def _fill(template: str, values: Mapping[str, object]) -> str:
    """Puts each value in as text. Braces inside a value are not read."""
    return "".join(text if name is None else text + str(values[name]) for text, name in _parse_template(template))
