"""Finds the environment variables that hold a tool's secrets, by reading its code.

A probe sees only the path that its arguments take, and nothing that a module reads as it is imported. This follows
every name that a tool uses to its definition, through the release's own modules.
"""

import ast
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import resolve_name

from backstay.core.release import Bundle
from backstay.core.secrets import RedactionScope, is_plain_key, is_secret_name, scope_of
from backstay.manifest.modules import module_names

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# `os.getenv`, and the readers of python-decouple, environs, django-environ and Starlette.
_READERS = ("getenv", "env", "config")


def find_credentials(bundle: Bundle) -> dict[str, list[str]]:
    """Lists, by tool, the secret-named variables that its functions read, whether or not they are set."""
    code = _Code(bundle)
    return {name: code.secrets_read_by(tool.references()) for name, tool in bundle.spec.tools.items()}


def is_credential(variable: str, default: str | None = None) -> bool:
    """Says whether a variable holds a secret that the tool needs. One that is unset and has a default doesn't."""
    value = os.environ.get(variable)
    if not (variable.isidentifier() and is_secret_name(variable)):
        return False
    if not value:
        return not default
    # `REDIS_KEY=jobs` is a setting.
    return not is_plain_key(variable) or scope_of("token", value) == RedactionScope.EVERYWHERE


class _Module:
    """What each top-level name of a module is made of."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        self.statements: dict[str, list[ast.AST]] = defaultdict(list)
        self.imports: dict[str, str] = {}
        self.star_imports: list[str] = []
        self.constants: dict[str, str] = {}
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        self._add(tree.body)
        package = name if path.endswith("/__init__.py") else name.rpartition(".")[0]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    self.imports[alias.asname or top] = alias.name if alias.asname else top
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    self.imports |= {alias.asname or alias.name: f"{base}.{alias.name}" for alias in node.names}
                    self.star_imports += [base for alias in node.names if alias.name == "*"]

    def _add(self, statements: Iterable[ast.AST]) -> None:
        for node in statements:
            match node:
                case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
                    pass
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    self.statements[node.name].append(node)
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(text))):
                    self.constants[name] = text
                case ast.Assign(targets=targets):
                    self._define(targets, node)
                case ast.AnnAssign(target=target) | ast.Expr(value=ast.Call(func=ast.Attribute() as target)):
                    # `session.headers.update(…)` is part of what `session` is.
                    self._define([target], node)
                case ast.If() | ast.Try() | ast.With() | ast.ExceptHandler():
                    self._add(ast.iter_child_nodes(node))

    def _define(self, targets: list[ast.expr], statement: ast.AST) -> None:
        for target in targets:
            names = [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]
            for name in names if isinstance(target, ast.Tuple) else names[:1]:
                if name != "os":
                    self.statements[name].append(statement)


class _Code:
    """A release's own modules."""

    def __init__(self, bundle: Bundle) -> None:
        self._modules: dict[str, _Module] = {}
        for path, digest in bundle.spec.stored_files().items():
            if path.endswith(".py"):
                with suppress(SyntaxError, ValueError, RecursionError):
                    name = module_names(path)[-1]
                    self._modules[name] = _Module(name, path, bundle.blobs[digest])

    def secrets_read_by(self, references: Iterable[str]) -> list[str]:
        """Lists the credentials that these `module:name` functions read."""
        found: set[str] = set()
        attributes: set[str] = set()
        settings: dict[str, str] = {}
        for module, statement in self._reachable(reference.replace(":", ".") for reference in references):
            for node in ast.walk(statement):
                found.update(name for name, default in _reads(node, module) if is_credential(name, default))
                if isinstance(node, ast.Attribute):
                    attributes.add(node.attr)
                elif isinstance(node, ast.ClassDef):
                    settings |= _secret_settings(node)
        # One settings class often serves every tool, so only the fields that this one uses count.
        return sorted(found | {variable for variable, field in settings.items() if field in attributes})

    def _reachable(self, names: Iterable[str]) -> Iterator[tuple[_Module, ast.AST]]:
        waiting = list(names)
        seen: set[str | ast.AST] = set()
        while waiting:
            dotted = waiting.pop()
            owner = max((name for name in self._modules if dotted.startswith(f"{name}.")), key=len, default=None)
            if owner is None or dotted in seen or dotted.count(".") > 20:
                continue
            seen.add(dotted)
            module, inner = self._modules[owner], dotted[len(owner) + 1 :]
            name, dot, rest = inner.partition(".")
            if name in module.imports:
                waiting.append(module.imports[name] + dot + rest)
            waiting += [f"{base}.{inner}" for base in module.star_imports]
            for statement in module.statements.get(name, ()):
                if statement not in seen:
                    seen.add(statement)
                    yield module, statement
                    waiting += [f"{owner}.{used}" for used in _names_used(statement)]


def _names_used(statement: ast.AST) -> set[str]:
    """Returns the dotted names in a statement, less its decorators: `@agent.tool` would lead to the whole agent."""
    decorators = statement.decorator_list if isinstance(statement, _DEFINITIONS) else []
    parts = [part for part in ast.iter_child_nodes(statement) if part not in decorators]
    return {name for part in parts for node in ast.walk(part) if (name := _dotted(node))}


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := _dotted(node.value)) else ""
    return node.id if isinstance(node, ast.Name) else ""


def _text(node: ast.AST, constants: dict[str, str]) -> str | None:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return constants.get(node.id) if isinstance(node, ast.Name) else None


def _reads(node: ast.AST, module: _Module) -> Iterator[tuple[str, str | None]]:
    """Yields the variable that this expression reads, if any, with its default."""
    match node:
        case ast.Subscript(value=source, slice=first, ctx=ast.Load()):
            others: list[ast.expr] = []
        case ast.Call(func=source, args=[first, *others]):
            pass
        case _:
            return
    if name := _text(first, module.constants):
        words = _dotted(source).lower().replace("_", ".").split(".")
        # A helper such as `require_env("API_KEY")` counts too.
        if "environ" in words or (name.isupper() and not set(words).isdisjoint(_READERS)):
            yield name, _text(others[0], module.constants) if others else None


def _secret_settings(node: ast.ClassDef) -> dict[str, str]:
    """Returns the secret fields of a pydantic-settings class, by variable."""
    if not any(_dotted(base).endswith("Settings") for base in node.bases):
        return {}
    prefix, found = _option(node, "env_prefix") or "", {}
    for field in node.body:
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name):
            variable = (_option(field, "validation_alias", "alias", "env") or prefix + field.target.id).upper()
            default = _text(field.value, {}) if field.value else None
            if ("SecretStr" in ast.unparse(field.annotation) and not default) or is_credential(variable, default):
                found[variable] = field.target.id
    return found


def _option(tree: ast.AST, *names: str) -> str | None:
    """Returns the text given for an option, as a keyword, an assignment or a dict's entry."""
    for node in ast.walk(tree):
        pairs: list[tuple[str | None, ast.expr]] = []
        match node:
            case ast.keyword(arg=name, value=value) | ast.Assign(targets=[ast.Name(id=name)], value=value):
                pairs = [(name, value)]
            case ast.Dict():
                pairs = [(_text(key, {}), item) for key, item in zip(node.keys, node.values, strict=True) if key]
        for name, value in pairs:
            if name in names:
                return next(filter(None, (_text(each, {}) for each in ast.walk(value))), None)
    return None
