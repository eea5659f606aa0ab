"""Validates a release on the caller's side. It asks no model and no provider, so it repeats exactly."""

import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jsonschema_rs
from msgspec.structs import replace

from backstay.core.checks import Check, CheckStatus, Validation
from backstay.core.errors import InvalidInput
from backstay.core.release import Bundle, Runtime, Schema, Spec, Tool, apparent_variables
from backstay.core.schemas import refuse_to_fetch, violation
from backstay.core.values import note
from backstay.core.wording import plural
from backstay.engine.secrets import Secrets
from backstay.evidence.validation.code import code_findings
from backstay.evidence.validation.context_window import context_fit
from backstay.manifest.checkout import checkout
from backstay.manifest.secrets import credentials_here

_MOST_LISTED = 10
_NEW_RELEASE = "Mend it, then `backstay release create --reason TEXT`."
_RUNTIME_FIX = "Run this where the release's Python and packages are installed, or mend `runtime` in the manifest."
_HOLD_MANY = ("properties", "patternProperties", "$defs", "definitions", "allOf", "anyOf", "oneOf", "prefixItems")
_HOLD_ONE = ("items", "additionalProperties", "then", "else")
_URI = "urn:backstay:tool"


def validate(bundle: Bundle, *, download: bool = False) -> Validation:
    """Checks the release's schemas, code, context window and runtime. `download` may fetch its tokenizer."""
    spec, secrets = bundle.spec, Secrets(bundle.spec)
    findings = [*schema_findings(spec), *code_findings(bundle)]
    functions = {name for tool in spec.tools.values() for name in tool.references()} | {*spec.contract.references()}

    def part(name: str, when_clean: str, fix: str) -> Check:
        found = sorted((check for check in findings if check.name == name), key=lambda check: not check.blocks)
        if not found:
            return Check(name, "passed", when_clean)
        lines = [note(secrets.text(check.detail)) for check in found[:_MOST_LISTED]]
        if len(found) > _MOST_LISTED:
            lines.append(f"and {len(found) - _MOST_LISTED:,} more")
        return Check(name, found[0].status, "\n".join(lines), fix)

    loaded = not any(check.blocks for check in findings if check.name == "code")
    checks = [
        part("schemas", f"{plural(len(spec.tools), 'tool')}; schemas, defaults and keys are sound", _NEW_RELEASE),
        part("code", f"{plural(len(functions), 'function')} imported", _NEW_RELEASE),
        _check_contexts(bundle, download),
        part("runtime", _loads_on(spec.runtime) if loaded else f"Python {platform.python_version()}", _RUNTIME_FIX),
    ]
    return Validation(spec.digest(), checks, credentials_here(spec))


def _loads_on(runtime: Runtime) -> str:
    packages = f", with {plural(len(runtime.packages), 'pinned package')}" if runtime.packages else ""
    checked = "; its check command passed" if runtime.check else ""
    return f"loads on Python {platform.python_version()}{packages}{checked}"


def _check_templates(spec: Spec) -> list[Check]:
    """Warns of a plain prompt that looks like a template."""
    lines = [
        note(f"prompts.{name} has {', '.join(f'{{{each}}}' for each in names)}, which Backstay sends as written")
        for name, prompt in spec.prompts.items()
        if prompt.variables is None and (names := apparent_variables(prompt.text))
    ]
    fix = "If it is a template, declare it: `NAME: {file: FILE, variables: [NAMES]}`."
    return [Check("context", "warning", "\n".join(lines[:_MOST_LISTED]), fix)] if lines else []


def _check_contexts(bundle: Bundle, download: bool) -> Check:
    """Judges what each model is sent. The status and the fix are those of the worst finding."""
    checks = [_check_context(bundle, None, download), *_check_templates(bundle.spec)]
    for name in bundle.spec.models:
        check = _check_context(bundle, name, download)
        checks.append(replace(check, detail=f"models.{name}: {check.detail}"))
    worst = max(checks, key=lambda check: ("passed", "warning", "failed").index(check.status))
    return replace(worst, detail="\n".join(check.detail for check in checks))


def _check_context(bundle: Bundle, name: str | None, download: bool) -> Check:
    spec = bundle.spec
    model = spec.models[name] if name else spec.model
    with tempfile.TemporaryDirectory(prefix="backstay-") as scratch:
        if (model.tokenizer or "").startswith("huggingface:"):
            checkout(bundle, Path(scratch))  # It may name one of the release's files.
        try:
            fit = context_fit(spec, name, download=download, root=Path(scratch))
        except InvalidInput as error:
            return Check("context", "failed", error.message.replace(f"{scratch}{os.sep}", ""), error.hint)
    if fit.fits is False:
        fix = "Shorten the prompts or lower max_tokens; or set model.tokenizer or model.context_window."
        return Check("context", "failed", fit.describe(), f"{fit.hint}\n{fix}" if fit.hint else fix)
    if model.id is None and fit.window is None:
        return Check("context", "passed", "the host picks the model")
    return Check("context", "warning" if fit.hint or fit.fits is None else "passed", fit.describe(), fit.hint)


_Keys = tuple[str, ...]


def schema_findings(spec: Spec) -> Iterator[Check]:
    """Yields what is wrong with schemas that were sound enough to store, such as a default that breaks its rule."""
    for name, tool in spec.tools.items():
        for path, default, problem in _bad_defaults(tool.schema):
            place = ".".join(step for step in path if step != "properties")
            status: CheckStatus = "warning" if default is None and not _is_written_out(tool) else "failed"
            yield Check("schemas", status, f"tools.{name}: the default of {place} breaks its own rule: {problem}")
    for name, form in (("state", spec.contract.state), ("queue", spec.contract.queue)):
        if form.writes not in form.reads:
            yield Check("schemas", "warning", f"contract.{name} writes version {form.writes}, and does not read it")


def _is_written_out(tool: Tool) -> bool:
    """Says whether the user wrote the schema. In any other, a default of null only marks an optional argument."""
    return bool(tool.python and (tool.schema_path or tool.schema_inline))


def _bad_defaults(schema: Schema) -> Iterator[tuple[_Keys, Any, str]]:
    defaults = list(_defaults(schema, ()))
    if not defaults:
        return
    # Through a registry, so that each $ref still resolves against the whole schema.
    registry = jsonschema_rs.Registry([(_URI, schema)])
    for path, default in defaults:
        pointer = "".join("/" + quote(step.replace("~", "~0").replace("/", "~1"), safe="") for step in path)
        rule = {"$ref": f"{_URI}#{pointer}"}
        validator = jsonschema_rs.validator_for(
            rule, registry=registry, validate_formats=False, retriever=refuse_to_fetch
        )
        if problem := violation(validator, default):
            yield path, default, problem


def _defaults(schema: Any, path: _Keys) -> Iterator[tuple[_Keys, Any]]:
    if not isinstance(schema, dict):
        return
    if path and "default" in schema:
        yield path, schema["default"]
    for keyword in _HOLD_ONE:
        yield from _defaults(schema.get(keyword), (*path, keyword))
    for keyword in _HOLD_MANY:
        held = schema.get(keyword)
        members = held.items() if isinstance(held, dict) else enumerate(held) if isinstance(held, list) else ()
        for key, member in members:
            yield from _defaults(member, (*path, keyword, str(key)))
