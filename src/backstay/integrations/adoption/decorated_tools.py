"""Finds a project's functions that are under `@backstay.tool`."""

import inspect
import sys
import typing
from pathlib import Path
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.release import Schema
from backstay.engine.loading.pinning import file_of
from backstay.integrations.adoption.surveys import FoundTool
from backstay.manifest.arguments import signature_schema
from backstay.manifest.decorated import Decorated, decorated_members
from backstay.manifest.folder import is_virtualenv


def decorated_tools(root: Path) -> list[FoundTool]:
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
