"""Drafts a manifest from a Python agent, which is imported in a child process and never run."""

import asyncio
import inspect
import os
import posixpath
import re
import sys
import tempfile
import typing
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

import backstay
from backstay.child_process import ChildError, ChildProcess
from backstay.core.errors import BackstayError, InvalidInput, missing_extra
from backstay.core.record import Record
from backstay.core.release import Schema
from backstay.core.wording import first_few
from backstay.engine.loading.pinning import file_of
from backstay.engine.secrets import Secrets
from backstay.integrations.init import UNKNOWN_MODEL, Draft, agent_name_for
from backstay.integrations.init.frameworks import AgentParts, FoundTool, field_names, inspect_agent, is_agent
from backstay.manifest.checks import check_entry
from backstay.manifest.documents import load_document
from backstay.manifest.folder import Folder, is_virtualenv
from backstay.manifest.functions import as_function, describe_error, parameters
from backstay.manifest.modules import import_roots
from backstay.manifest.reading import MANIFEST_NAME, suggest
from backstay.manifest.secrets import SecretGuard, environment_for_imports
from backstay.manifest.signatures import IMPORT_TIMEOUT, import_failure
from backstay.manifest.tool_objects import Decorated, code_of, decorated_members, function_of_tool, is_injected
from backstay.manifest.tool_types import signature_schema

_REFERENCE = re.compile(r"(?P<module>[\w./-]+?)(?:\.py)?(?::(?P<name>[\w.]+))?")
_EXTRA_OF = {"pydantic_ai": "pydantic-ai", "agents": "openai-agents"} | dict.fromkeys(
    ("langchain", "langchain_core", "langgraph"), "langchain"
)
_GUARD = 'Importing it must not run the agent: put that under `if __name__ == "__main__":`.'


def draft_from_agent(reference: str, root: Path, entry: str | None = None) -> Draft:
    """Drafts from `reference`, which is `MODULE:AGENT`, a module of functions, or `langgraph.json[:GRAPH]`.

    `entry` names the agent's own module, if that is another.
    """
    if entry:
        check_entry(entry)
    graph = graph_reference(reference, root)
    reference = graph or reference
    if not _REFERENCE.fullmatch(reference):
        raise InvalidInput(f"{reference!r} doesn't name an agent", hint="Write it as MODULE:AGENT, such as app:agent.")
    with (
        tempfile.TemporaryDirectory(prefix="backstay-", ignore_cleanup_errors=True) as scratch,
        ChildProcess(Path(scratch), environment_for_imports((), Path(scratch)), root) as child,
    ):
        try:
            draft = child.call(f"{__name__}:_draft", reference, entry, graph is not None, timeout=IMPORT_TIMEOUT)
            return msgspec.convert(draft, Draft)
        except ChildError as error:
            if error.cause == "raised":
                raise InvalidInput(f"{reference} can't be read: {error.message}") from None
            raise InvalidInput(f"importing {reference} {import_failure(error)}", hint=_GUARD) from None
        except BackstayError as error:
            raise InvalidInput(error.message, hint=error.hint) from None


def _draft(reference: str, entry: str | None, may_be_factory: bool) -> Draft:
    """Imports the agent and drafts from it. It runs in the child."""
    root = Path.cwd()
    sys.path[:0] = import_roots(root)
    parts = _REFERENCE.fullmatch(reference)
    assert parts is not None
    module_name = parts["module"].removeprefix("./").removeprefix("src/").replace("/", ".").removesuffix(".__init__")
    if not all(map(str.isidentifier, module_name.split("."))):
        raise InvalidInput(
            f"{parts['module']} is not a module that Python can import from this folder",
            hint="Run `backstay init` in the folder that holds the agent's package, or its src/.",
        )
    opened = _watch_opens()
    _connect_without_manifest(agent_name_for(root))
    module = _import(module_name)
    name = parts["name"] or next((name for name, value in reversed(vars(module).items()) if is_agent(value)), None)
    agent: Any = module
    for step in filter(None, (name or "").split(".")):
        if not hasattr(agent, step):
            raise InvalidInput(f"{module_name} has no {name}", hint=suggest(step, list(vars(module))))
        agent = getattr(agent, step)
    if may_be_factory and inspect.isfunction(agent):
        agent = _built_by(agent)
    found = inspect_agent(agent, module, decorated := _decorated_tools(root))
    if not found.tools:
        raise InvalidInput(
            f"{reference} has no tool that Backstay can fence",
            hint="Name an agent that is already built, a list of functions, or a module of them. "
            "In another framework, put @backstay.tool on each tool's function.",
        )
    if entry is None and is_agent(agent):
        entry = f"{module_name}:{name}"
    elif entry is None and decorated:
        entry = module_name
    return _draft_from_parts(
        found, root, module, (name or "agent").rpartition(".")[2], entry, _data_files(opened, root)
    )


def _watch_opens() -> dict[str, bool]:
    """Returns a dict that fills with the files that this process opens, and whether it wrote to each."""
    opened: dict[str, bool] = {}

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            file = os.path.realpath(arguments[0])
            opened[file] = opened.get(file, False) or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))

    sys.addaudithook(hook)
    return opened


def _data_files(opened: dict[str, bool], root: Path) -> list[str]:
    """Returns the project's files that were only read, and that a release can store."""
    folder = Folder(root / MANIFEST_NAME, SecretGuard((), root))
    paths = []
    for file in [Path(file) for file, was_written in opened.copy().items() if not was_written]:
        if not file.is_relative_to(folder.root) or file.suffix in (".py", ".pyc"):
            continue
        path = file.relative_to(folder.root)
        is_packaging = any(part.endswith((".egg-info", ".dist-info")) for part in path.parts)
        if not is_packaging and not any(is_virtualenv(folder.root / parent) for parent in path.parents[:-1]):
            with suppress(InvalidInput):  # Such as a file of secrets.
                folder.read(path.as_posix())
                paths.append(path.as_posix())
    return sorted(paths)


def _connect_without_manifest(name: str) -> None:
    """Lets a module call `connect()` as it is imported, though no manifest names the agent yet."""
    connect = backstay.connect
    backstay.connect = lambda agent=None, **options: connect(agent or name, **options)


def _built_by(factory: Callable[..., Any]) -> Any:
    """Calls a function that `langgraph.json` names in place of a graph. It may take a config."""
    graph = factory(*[{"configurable": {}}][: len(inspect.signature(factory).parameters)])
    return asyncio.run(graph) if inspect.iscoroutine(graph) else graph


def _import(module_name: str) -> ModuleType:
    try:
        return import_module(module_name)
    except (Exception, SystemExit) as error:
        hint = f"Run this in the agent's folder, with the environment that it needs. {_GUARD}"
        if isinstance(error, BackstayError):
            raise
        if isinstance(error, ModuleNotFoundError) and (extra := _EXTRA_OF.get(error.name or "")):
            raise missing_extra(extra, f"{module_name} imports {error.name}, which") from None
        raise InvalidInput(
            f"importing {module_name} raised {Secrets().text(describe_error(error))}", hint=hint
        ) from None


def _draft_from_parts(
    found: AgentParts, root: Path, module: Any, variable: str, entry: str | None, data: list[str]
) -> Draft:
    files = {f"prompts/{name}.md": text for name, text in found.prompts.items()}
    notes, tools = list(found.notes), {}
    for tool in found.tools:
        tools[tool.name] = settings = _tool_entry(tool, module)
        if "schema" in settings:
            path = f"schemas/{tool.name}.json"
            files[path] = msgspec.json.format(msgspec.json.encode(settings["schema"])).decode()
            settings["schema"] = path
        if "python" not in settings:
            notes.append(f"{tool.name} is no function at the top of a module, so only its schema is pinned.")
    manifest: dict[str, Any] = {
        "agent": agent_name_for(root),
        "entry": entry,
        "model": {"id": found.model or UNKNOWN_MODEL, **({"fallbacks": found.fallbacks} if found.fallbacks else {})},
        "sampling": found.sampling,
        "models": found.models,
        "prompts": {name: f"prompts/{name}.md" for name in found.prompts}
        | {name: {"file": f"prompts/{name}.md", "variables": names} for name, names in found.variables.items()},
        "tools": tools,
        "files": data,
    }
    if data:
        notes.append(
            f"Its code reads {first_few(data, 3)} on import, so `files` has that. Remove any that it also writes."
        )
    if entry is None:
        notes.append(
            "The release holds only the tools. Add `entry: MODULE`, the agent's own, so that an edit there counts."
        )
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
        proposed_reads=[tool.name for tool in found.tools if tool.read_only],
        context_fields={tool.name: _context_fields(tool) for tool in found.tools},
        unfenced=found.unfenced,
        notes=notes,
        edits=edits,
        change=lines if found.is_fenced is None else [],
    )


def _context_fields(tool: FoundTool) -> list[str]:
    """Returns the fields of `T`, for a tool that is given something like a `RunContext[T]`."""
    try:
        annotations = [each.annotation for each in parameters(tool.function)] if tool.function else []
    except (TypeError, ValueError):
        return []
    return [
        name
        for each in annotations
        if is_injected(each)
        for kind in typing.get_args(each)[:1]
        for name in field_names(kind)
    ]


def _tool_entry(tool: FoundTool, module: Any) -> dict[str, Any]:
    """Returns a tool's entry. Its schema is written out only if its signature would give the model another."""
    reference = tool.reference or _reference(tool, module)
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
            function = function_of_tool(value)
            if function and code_of(function) is wanted and getattr(function, "__self__", None) is owner:
                return f"{home.__name__}:{name}"
    return None


def _decorated_tools(root: Path) -> list[FoundTool]:
    """Returns the decorated functions of the project's modules that this process has imported."""
    found: dict[str, FoundTool] = {}
    for name, module in list(sys.modules.items()):
        file = Path(file_of(module) or "/")
        if not file.is_relative_to(root) or any(
            is_virtualenv(root / each) for each in file.relative_to(root).parents[:-1]
        ):
            continue
        for path, holder, record in decorated_members(module):
            tool = FoundTool(record.name, record.function, *_declared_by(holder, record), reference=f"{name}:{path}")
            if (first := found.setdefault(record.name, tool)).function is not tool.function:
                raise InvalidInput(
                    f"{first.reference} and {tool.reference} would both be the tool {record.name}",
                    hint="Give one of them another name, with @backstay.tool(name=...).",
                )
    return list(found.values())


def _declared_by(holder: Any, record: Decorated) -> tuple[Schema | None, str]:
    """A tool of the Claude Agent SDK takes one dict, so its schema and description are on the object around it."""
    declared = getattr(holder, "input_schema", None) if record.takes_one_dict else None
    if declared is None:
        return None, ""
    if isinstance(declared, dict) and isinstance(declared.get("type"), str) and "properties" in declared:
        return declared, holder.description
    types = declared if isinstance(declared, dict) else typing.get_type_hints(declared)
    optional = getattr(declared, "__optional_keys__", ())

    def takes_them() -> None: ...

    kind = inspect.Parameter.KEYWORD_ONLY
    fields = [inspect.Parameter(name, kind, annotation=each) for name, each in types.items()]
    takes_them.__signature__ = inspect.Signature(fields)  # type: ignore[attr-defined]
    return signature_schema(takes_them) | {
        "required": [name for name in types if name not in optional]
    }, holder.description


class _LangGraphConfig(Record, frozen=True):
    graphs: dict[str, str | dict[str, Any]]


def graph_reference(reference: str, root: Path) -> str | None:
    """Returns the `FILE:NAME` of the graph that `langgraph.json[:GRAPH]` names, or None for any other reference."""
    path, _, name = reference.partition(":")
    if not path.endswith(".json"):
        return None
    graphs = load_document(root / path, _LangGraphConfig, partial=True).value.graphs
    if not name and len(graphs) == 1:
        [name] = graphs
    if name not in graphs:
        choices = f"Choose one with --from {path}:NAME. It has: {', '.join(graphs) or 'none'}."
        problem = f"has no graph {name}" if name else f"has {len(graphs)} graphs, and a manifest describes one agent"
        raise InvalidInput(f"{path} {problem}", hint=(name and suggest(name, graphs)) or choices)
    graph = graphs[name]
    file, colon, variable = (graph if isinstance(graph, str) else str(graph.get("path"))).partition(":")
    if file.endswith(".py"):
        file = posixpath.normpath(posixpath.join(posixpath.dirname(path), file))
    return file + colon + variable
