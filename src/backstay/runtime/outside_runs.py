"""Decides whether a decorated tool may run outside any run, which only a read may."""

import inspect
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from backstay.core.errors import Refused
from backstay.core.record import Record
from backstay.core.release import Tool
from backstay.manifest.reading import find_manifest
from backstay.manifest.tool_objects import Decorated
from backstay.runtime.sharing import open_workers


class _DraftTool(Record, frozen=True):
    python: str | None = None
    effect: str = "write"


class _Draft(Record, frozen=True):
    tools: dict[str, _DraftTool] = {}


def refuse_unless_read(record: Decorated) -> None:
    """Asks the releases that this process serves or, before it has connected, the manifest."""
    served = [worker.served(release).release.spec.tools for worker in open_workers() for release in worker.serves]
    effects = _effects(record, served)
    if not effects and (manifest := _manifest_of(record)):
        effects = _effects(record, [_drafted_tools(manifest)])
    if effects != {"read"}:
        why = "it is a write" if effects else "nothing says that it is a read"
        raise Refused(
            f"{record.name} was called outside a run, and {why}",
            hint="Call it inside `with agent.run(...)`. A daemon thread or a queue's worker needs "
            f"contextvars.copy_context(). A unit test can call {record.function.__qualname__}.__wrapped__.",
        )


def _effects(record: Decorated, releases: Iterable[Mapping[str, Tool | _DraftTool]]) -> set[str]:
    ending = f":{record.function.__qualname__}"
    return {
        tool.effect
        for tools in releases
        for name, tool in tools.items()
        if name == record.name or (tool.python or "").endswith(ending)
    }


def _manifest_of(record: Decorated) -> Path | None:
    file = getattr(inspect.getmodule(record.function), "__file__", None)
    return (find_manifest(Path(file).parent) if file else None) or find_manifest(Path.cwd())


@cache
def _drafted_tools(manifest: Path) -> dict[str, _DraftTool]:
    from backstay.manifest.documents import load_document  # Most workers parse no YAML.

    return load_document(manifest, _Draft, partial=True).value.tools
