"""What must hold of any release, whether it was built here or uploaded."""

import re
from collections.abc import Iterator
from datetime import date
from pathlib import PurePosixPath
from typing import Any

from backstay.core.canonical import digest_bytes
from backstay.core.errors import InvalidInput
from backstay.core.keys import CONTEXT, RUN_FIELDS, context_fields, key_fields
from backstay.core.release import Bundle, Contract, NamedModel, Prompt, Schema, Spec, Tool, template_variables
from backstay.core.schemas import compile_schema
from backstay.core.values import MIB
from backstay.manifest.reading import (
    MANIFEST_NAME,
    MAX_COUNT,
    MAX_DEPTH,
    MAX_FILE_BYTES,
    MAX_FILES,
    MAX_PATH_LENGTH,
    MAX_RELEASE_BYTES,
    MAX_SECONDS,
    MAX_TOOLS,
    MAX_VALUES,
    Keys,
    Mistake,
    check_name,
    suggest,
    under,
)

_UNSAFE_IN_PATH = re.compile(r"[\x00-\x1f\x7f\\:\ud800-\udfff]")
_RESERVED_FOLDERS = frozenset({".git", ".backstay", "__pycache__"})
_CREDENTIAL = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_EXCEPTION = re.compile(r"(\w+[.:])*\w+")
# JSON Schema ignores what it doesn't know, so without one of these `{ok: false}` would match every result.
_DESCRIBING_KEYWORDS = {"type", "const", "enum", "pattern", "properties", "required", "anyOf", "oneOf", "allOf", "not"}
_PIN = re.compile(r"[a-z0-9][a-z0-9-]*==[A-Za-z0-9][A-Za-z0-9.!+_-]*")
_OPEN_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "if", "additionalProperties")


def check_bundle(bundle: Bundle) -> None:
    """Raises `InvalidInput` unless the bundle is whole, within limits and safe to check out."""
    check_spec(bundle.spec)
    files = bundle.spec.stored_files()
    check_file_count(len(files))
    sizes = {prompt.path: len(prompt.text) for prompt in bundle.spec.prompts.values()}
    for path, digest in files.items():
        if digest not in bundle.blobs:
            raise InvalidInput(f"the release lacks the content of {path}")
        sizes[path] = len(bundle.blobs[digest])
    for path, size in sizes.items():
        if size > MAX_FILE_BYTES:
            raise InvalidInput(f"{path} is larger than {MAX_FILE_BYTES // MIB} MiB")
    check_total_size(sum(sizes.values()))
    if bundle.blobs.keys() - files.values():
        raise InvalidInput("the release carries content that none of its files has")
    for digest, content in bundle.blobs.items():
        if digest_bytes(content) != digest:
            path = next(path for path in files if files[path] == digest)
            raise InvalidInput(f"the content of {path} doesn't match its digest")


def check_file_count(count: int) -> None:
    """Raises `InvalidInput` if a release may not have so many files."""
    if count > MAX_FILES:
        raise InvalidInput(f"the release has more than {MAX_FILES:,} files")


def check_total_size(size: int) -> None:
    """Raises `InvalidInput` if a release's files may not have so many bytes."""
    if size > MAX_RELEASE_BYTES:
        raise InvalidInput(f"the release's files are over {MAX_RELEASE_BYTES // MIB} MiB")


def check_spec(spec: Spec) -> None:
    """Raises `InvalidInput` for the first name, number, schema or path in a spec that can't be right."""
    with under("agent"):
        check_name(spec.agent)
    if len(spec.tools) > MAX_TOOLS:
        raise Mistake(("tools",), f"there are more than {MAX_TOOLS:,} tools")
    for name, tool in spec.tools.items():
        _check_tool(name, tool)
    for name, prompt in spec.prompts.items():
        with under("prompts", name):
            check_name(name)
            _check_variables(prompt)
    _check_models(spec)
    if spec.entry:
        with under("entry"):
            check_entry(spec.entry.python)
        _check_pins(spec.entry.packages, "entry")
    check_seconds(spec.limits.timeout, "limits", "timeout")
    check_count(spec.limits.retries, "limits", "retries")
    check_count(spec.limits.queue, "limits", "queue")
    if spec.runtime.python is not None and not re.fullmatch(r"3(\.[0-9]{1,3}){0,2}", spec.runtime.python):
        raise Mistake(("runtime", "python"), "expected a version such as 3.11 or 3.11.7")
    _check_pins(spec.runtime.packages, "runtime", "packages")
    if not all(map(_CREDENTIAL.fullmatch, spec.runtime.credentials)):
        raise Mistake(("runtime", "credentials"), "each must be the name of an environment variable")
    if spec.runtime.openclaw is not None and spec.runtime.openclaw not in spec.files:
        raise Mistake(("runtime", "openclaw"), "the config must be one of the release's files")
    with under("runtime", "watch"):
        for pattern in spec.runtime.watch:
            check_path(pattern)
    _check_contract(spec.contract, list(spec.components()))
    _check_layout(spec)


def check_seconds(value: float | None, *keys: str) -> None:
    """Raises a `Mistake` under these keys if the value is no usable number of seconds."""
    if value is not None and not 0 < value <= MAX_SECONDS:
        raise Mistake(keys, "must be a number of seconds above 0, and at most ten years")


def check_count(value: int | None, *keys: str, least: int = 0) -> None:
    """Raises a `Mistake` under these keys if the value is out of range."""
    if value is not None and not least <= value <= MAX_COUNT:
        raise Mistake(keys, f"must be from {least} to {MAX_COUNT:,}")


def check_reference(reference: str) -> None:
    """Raises `InvalidInput` unless the text has the form `module:function`."""
    module, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise InvalidInput("expected module:function", hint="For launch in jobs/api.py, write jobs.api:launch.")
    if module.endswith(".py") or module == "__main__":
        raise InvalidInput("expected module:function", hint="Name the module by its file, without .py.")


def check_entry(entry: str) -> None:
    """Raises `InvalidInput` unless the text is `module:name`, or a module alone."""
    module, colon, name = entry.partition(":")
    is_named = all(part.isidentifier() for part in (*module.split("."), *(name.split(".") if colon else ())))
    if not is_named or module.endswith(".py") or module == "__main__":
        hint = "For graph in src/shop/agent.py, write shop.agent:graph. For a script main.py, write main."
        raise InvalidInput("expected module:name, or a module", hint=hint)


def check_path(path: str) -> None:
    """Raises `InvalidInput` unless a path can be stored: it must be relative, and mean the same on every platform."""
    parts = path.split("/")
    if len(path) > MAX_PATH_LENGTH or _UNSAFE_IN_PATH.search(path):
        raise InvalidInput(
            f"{path[:200]!r} can't be stored under that name",
            hint=f"Use at most {MAX_PATH_LENGTH} characters, with no ':', '\\' or control character.",
        )
    # Windows drops dots and spaces from the end of a name.
    names = [part.rstrip(". ").lower() for part in parts]
    if not all(names):
        raise InvalidInput(f"{path} is not a path inside the manifest's folder")
    if _RESERVED_FOLDERS.intersection(names) or names[0] == MANIFEST_NAME:
        raise InvalidInput(f"{path} can't be stored in a release")


def schema_files(spec: Spec) -> Iterator[tuple[Keys, str, Schema]]:
    """Yields the keys, path and content of each schema that came from a file."""
    for name, tool in spec.tools.items():
        if tool.schema_path is not None:
            yield ("tools", name, "schema"), tool.schema_path, tool.schema
    for name, form in (("state", spec.contract.state), ("queue", spec.contract.queue)):
        if form.schema_path is not None:
            yield ("contract", name, "schema"), form.schema_path, form.schema or {}


def _check_variables(prompt: Prompt) -> None:
    if prompt.variables is None:
        return
    used = template_variables(prompt.text)
    for name in sorted({*used} - {*prompt.variables}):
        hint = suggest(name, prompt.variables) or "Add it, or write {{ and }} for braces that the model should see."
        raise InvalidInput(f"{prompt.path} uses {{{name}}}, which is not among its variables", hint=hint)
    for name in sorted({*prompt.variables} - {*used}):
        hint = f"Write {{{name}}} where its value belongs, in single braces, or take it out of `variables`."
        raise InvalidInput(f"{prompt.path} never uses the variable {name}", hint=hint)


def _check_models(spec: Spec) -> None:
    if not (spec.model.id or "").strip() and any(tool.python for tool in spec.tools.values()):
        raise Mistake(
            ("model", "id"), "this key is required", hint="Add, for example: model: {id: provider/model-name}"
        )
    _check_model(spec.every_model()["model"], ("model",), ("sampling",))
    for name, model in spec.models.items():
        with under("models", name):
            check_name(name)
        if not (model.id or "").strip():
            raise Mistake(("models", name), "the key id is required")
        _check_model(model, ("models", name), ("models", name, "sampling"))


def _check_model(model: NamedModel, keys: tuple[str, ...], sampling_keys: Keys) -> None:
    with under(*sampling_keys):
        _check_size(model.sampling)
    check_count(model.context_window, *keys, "context_window", least=1)
    if model.retires is not None:
        try:
            date.fromisoformat(model.retires)
        except ValueError:
            raise Mistake((*keys, "retires"), "expected a date such as 2027-09-29") from None


def _check_tool(name: str, tool: Tool) -> None:
    with under("tools", name):
        check_name(name)
    for key, reference in tool.functions().items():
        with under("tools", name, key):
            check_reference(reference)
    if tool.reconcile_compensation and not tool.compensate:
        raise Mistake(("tools", name, "reconcile_compensation"), "the tool has no `compensate` for it to ask about")
    with under("tools", name, "schema"):
        _check_schema(tool.schema)
    if not all(map(_EXCEPTION.fullmatch, tool.failed_on)):
        raise Mistake(("tools", name, "failed_on"), "each must name an exception, such as `stripe.CardError`")
    if tool.failed_when is not None:
        with under("tools", name, "failed_when"):
            _check_schema(tool.failed_when)
        if not tool.failed_when.keys() & _DESCRIBING_KEYWORDS:
            example = "`{pattern: ^Error}` or `{properties: {ok: {const: false}}}`"
            raise Mistake(("tools", name, "failed_when"), f"it must be a JSON Schema of a result, such as {example}")
    if tool.key is not None:
        with under("tools", name, "key"):
            _check_key(tool.key, tool.schema)
    check_seconds(tool.timeout, "tools", name, "timeout")
    check_seconds(tool.key_lifetime, "tools", name, "key_lifetime")
    _check_pins(tool.packages, "tools", name)
    if not all(map(_CREDENTIAL.fullmatch, tool.credentials)):
        raise Mistake(("tools", name, "credentials"), "each key must be the name of an environment variable")


def _check_key(template: str, schema: Schema) -> None:
    if not template.strip():
        raise InvalidInput("the key template is empty")
    for field in key_fields(template):
        if field in (*RUN_FIELDS, *(f"{CONTEXT}.{path}" for path in context_fields(template, schema))):
            continue
        level: Any = schema
        for step in field.split("."):
            if isinstance(level, dict) and str(level.get("$ref")).startswith("#/$defs/"):
                level = schema.get("$defs", {}).get(level["$ref"].removeprefix("#/$defs/"))
            if not isinstance(level, dict) or "properties" not in level:
                break
            if step not in level["properties"] and not any(map(level.get, _OPEN_KEYWORDS)):
                raise InvalidInput(
                    f"{{{field}}} is not an argument of the tool",
                    hint=suggest(step if level is not schema else field, [*level["properties"], *RUN_FIELDS]),
                )
            level = level["properties"].get(step)


def _check_contract(contract: Contract, components: list[str]) -> None:
    for name, form in (("state", contract.state), ("queue", contract.queue)):
        check_count(form.writes, "contract", name, "writes")
        for version in form.reads:
            check_count(version, "contract", name, "reads")
        if form.schema is not None:
            with under("contract", name, "schema"):
                _check_schema(form.schema)
    for name, check in contract.checks.items():
        with under("contract", "checks", name):
            check_name(name)
            if bool(check.python) == bool(check.command):
                raise InvalidInput("give either python or command")
            if check.known_bad is not None:
                check_path(check.known_bad)
    with under("contract"):
        for reference in contract.references():
            check_reference(reference)
    known = {*components, "models", "prompts", "tools"}
    for name in contract.independent:
        if name not in known:
            raise Mistake(("contract", "independent"), f"{name} is not a component", hint=suggest(name, components))


def _check_pins(pins: list[str], *keys: str) -> None:
    if not all(map(_PIN.fullmatch, pins)):
        raise Mistake(keys, "each package must be name==version")


def _check_schema(schema: Schema) -> None:
    _check_size(schema)
    compile_schema(schema)


def _check_size(value: Any) -> None:
    level, count = [value], 0
    for _ in range(MAX_DEPTH + 1):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in inner for item in items]
        count += len(level)
        if count > MAX_VALUES:
            raise InvalidInput(f"it holds more than {MAX_VALUES:,} values")
        if not level:
            return
    raise InvalidInput(f"it is nested deeper than {MAX_DEPTH} levels")


def _check_layout(spec: Spec) -> None:
    """Checks that every path is safe, and that no two parts of the release give one path different content."""
    claims: list[tuple[Keys, str, Any]] = list(schema_files(spec))
    for name, prompt in spec.prompts.items():
        claims.append((("prompts", name), prompt.path, digest_bytes(prompt.text.encode())))
    groups: list[tuple[Keys, dict[str, str]]] = [
        (("files",), spec.files),
        (("contract",), spec.contract.code),
        (("entry",), spec.entry.code if spec.entry else {}),
    ]
    groups += [(("tools", name), tool.code) for name, tool in spec.tools.items()]
    claims += [(keys, path, digest) for keys, files in groups for path, digest in files.items()]
    contents: dict[str, Any] = {}
    for keys, path, content in claims:
        if path not in contents:
            with under(*keys):
                check_path(path)
        if contents.setdefault(path, content) != content:
            raise Mistake(keys, f"another part of the release has other content for {path}")
    for folder in {path.rpartition("/")[0] for path in contents}:
        for parent in map(str, (folder, *PurePosixPath(folder).parents)):
            if parent in contents:
                raise InvalidInput(f"{parent} is both a file and a folder")
