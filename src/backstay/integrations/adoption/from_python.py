"""Drafting a manifest from an agent that is already written."""

import inspect
import os
import re
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from backstay.child_process import ChildError, ChildProcess
from backstay.core.errors import BackstayError, InvalidInput, missing_extra
from backstay.engine.secrets import Secrets
from backstay.integrations.adoption.draft import UNKNOWN_MODEL, Draft, agent_name_for
from backstay.integrations.adoption.surveys import Found, FoundTool, survey
from backstay.manifest.arguments import signature_schema
from backstay.manifest.frameworks import behind, code_of
from backstay.manifest.functions import as_function, describe_error
from backstay.manifest.locate import MANIFEST_NAME
from backstay.manifest.mistakes import suggest
from backstay.manifest.modules import import_roots
from backstay.manifest.secrets import environment_for_imports
from backstay.manifest.signatures import IMPORT_TIMEOUT, import_failure

_REFERENCE = re.compile(r"(?P<module>[\w./-]+?)(?:\.py)?(?::(?P<name>[\w.]+))?")
_EXTRA_OF = {"pydantic_ai": "pydantic-ai", "agents": "openai-agents"} | dict.fromkeys(
    ("langchain", "langchain_core", "langgraph"), "langchain"
)
_READ_VERBS = ("get", "list", "search", "find", "read", "fetch", "lookup", "look", "query", "describe", "show")
_GUARD = 'Importing it must not run the agent: put that under `if __name__ == "__main__":`.'


def draft_from_agent(reference: str, root: Path) -> Draft:
    """`reference` is `MODULE:AGENT`, or a module of functions. It is imported in a child process, and never run."""
    if not _REFERENCE.fullmatch(reference):
        raise InvalidInput(f"{reference!r} doesn't name an agent", hint="Write it as MODULE:AGENT, such as app:agent.")
    with (
        tempfile.TemporaryDirectory(prefix="backstay-", ignore_cleanup_errors=True) as scratch,
        ChildProcess(Path(scratch), environment_for_imports((), Path(scratch)), root) as child,
    ):
        try:
            return msgspec.convert(child.call(f"{__name__}:_draft_in_child", reference, timeout=IMPORT_TIMEOUT), Draft)
        except ChildError as error:
            if error.cause == "raised":
                raise InvalidInput(f"{reference} can't be read: {error.message}") from None
            raise InvalidInput(f"importing {reference} {import_failure(error)}", hint=_GUARD) from None
        except BackstayError as error:
            raise InvalidInput(error.message, hint=error.hint) from None


def _draft_in_child(reference: str) -> Draft:
    root = Path.cwd()
    sys.path[:0] = import_roots(root)
    return _draft(reference, root)


def _draft(reference: str, root: Path) -> Draft:
    parts = _REFERENCE.fullmatch(reference)
    assert parts is not None
    module_name = parts["module"].removeprefix("./").removeprefix("src/").replace("/", ".")
    try:
        module = import_module(module_name)
    except (Exception, SystemExit) as error:
        hint = f"Run this in the agent's folder, with the environment that it needs. {_GUARD}"
        if isinstance(error, BackstayError):
            raise
        if isinstance(error, ModuleNotFoundError) and (extra := _EXTRA_OF.get(error.name or "")):
            raise missing_extra(extra, f"{module_name} imports {error.name}, which") from None
        raise InvalidInput(
            f"importing {module_name} raised {Secrets().text(describe_error(error))}", hint=hint
        ) from None
    agent: Any = module
    for step in filter(None, (parts["name"] or "").split(".")):
        if not hasattr(agent, step):
            raise InvalidInput(f"{module_name} has no {parts['name']}", hint=suggest(step, list(vars(module))))
        agent = getattr(agent, step)
    found = survey(agent, module)
    if not found.tools:
        raise InvalidInput(
            f"{reference} has no tool that Backstay can fence",
            hint="Name an agent, a list of functions, a module of them, or a graph that runs its tools in a ToolNode.",
        )
    return _written(found, root, module, (parts["name"] or "agent").rpartition(".")[2])


def _written(found: Found, root: Path, module: Any, variable: str) -> Draft:
    files = {f"prompts/{name}.md": text for name, text in found.prompts.items()}
    notes, tools = list(found.notes), {}
    for tool in found.tools:
        tools[tool.name] = entry = _entry(tool, module)
        if "schema" in entry:
            path = f"schemas/{tool.name}.json"
            files[path], entry["schema"] = msgspec.json.format(msgspec.json.encode(entry["schema"])).decode(), path
        if "python" not in entry:
            notes.append(f"{tool.name} is no function at the top of a module, so only its schema is pinned.")
    manifest: dict[str, Any] = {
        "agent": agent_name_for(root),
        "model": {"id": found.model or UNKNOWN_MODEL, **({"fallbacks": found.fallbacks} if found.fallbacks else {})},
        "sampling": found.sampling,
        "prompts": {name: f"prompts/{name}.md" for name in found.prompts},
        "tools": tools,
    }
    options = f"unfenced={sorted(found.unfenced)}" if found.unfenced else ""
    words = {"agent": variable, "options": options, "more": options and f", {options}", "tool": found.tools[0].name}
    lines, edits = [line.format_map(words) for line in found.change], {}
    source = Path(os.path.relpath(module.__file__ or module.__name__, root)).as_posix()
    if found.is_fenced is None:
        notes.append(f"A release holds {source}, so an edit there takes a new release before a worker will start.")
    elif not found.is_fenced:
        edits[source] = lines
    if found.model is None:
        edits[MANIFEST_NAME] = ["model: {id: PROVIDER/MODEL}  # the one that the agent calls, which was not found"]
    return Draft(
        manifest={key: value for key, value in manifest.items() if value},
        files=files,
        proposed_reads=[tool.name for tool in found.tools if tool.read_only or _reads_by_name(tool.name)],
        unfenced=found.unfenced,
        notes=notes,
        edits=edits,
        change=lines if found.is_fenced is None else [],
    )


def _reads_by_name(name: str) -> bool:
    words = name.lower().split("_")
    return words[0] in _READ_VERBS and not {"and", "or"}.intersection(words)


def _entry(tool: FoundTool, module: Any) -> dict[str, Any]:
    """The schema is written out only where the signature would give another than the model knows."""
    reference = _reference(tool, module)
    spelt_out = {"schema": tool.schema, "description": tool.description}
    if reference is None:
        if tool.schema is None:
            raise InvalidInput(f"{tool.name} is not at the top of a module", hint="Define it there, with def.")
        return spelt_out
    if tool.schema is None or _parameters_by_signature(tool, reference) == set(tool.schema.get("properties", ())):
        return {"python": reference}
    return {"python": reference} | spelt_out


def _parameters_by_signature(tool: FoundTool, reference: str) -> set[str] | None:
    try:
        return set(signature_schema(as_function(tool.function, reference)).get("properties", ()))
    except Exception:
        return None


def _reference(tool: FoundTool, module: Any) -> str | None:
    if tool.function is None:
        return None
    wanted = code_of(tool.function)
    owner = getattr(tool.function, "__self__", None)
    for home in filter(None, (inspect.getmodule(inspect.unwrap(tool.function)), module)):
        for name, value in vars(home).items():
            function = behind(value)
            if function and code_of(function) is wanted and getattr(function, "__self__", None) is owner:
                return f"{home.__name__}:{name}"
    return None
