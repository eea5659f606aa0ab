"""Finding an agent through `langgraph.json`."""

import posixpath
from pathlib import Path
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.manifest.documents import load_document
from backstay.manifest.mistakes import suggest

CONFIG_NAME = "langgraph.json"


class _Config(Record, frozen=True):
    graphs: dict[str, str | dict[str, Any]]


def graph_reference(reference: str, root: Path) -> str | None:
    """Returns the `FILE:NAME` of the graph that `langgraph.json[:GRAPH]` names, or None for any other reference."""
    path, _, name = reference.partition(":")
    if not path.endswith(".json"):
        return None
    graphs = load_document(root / path, _Config, partial=True).value.graphs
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
