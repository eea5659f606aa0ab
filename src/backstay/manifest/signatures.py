"""Reads schemas from signatures. Tools are imported in a child process."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from tempfile import TemporaryDirectory
from types import CodeType
from typing import Any

import msgspec

from backstay.child_process import ChildError, ChildProcess
from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.core.release import Schema
from backstay.manifest.functions import describe_error, find_function
from backstay.manifest.modules import import_roots, module_files
from backstay.manifest.secrets import environment_for_imports
from backstay.manifest.tool_types import signature_schema

IMPORT_TIMEOUT = 120.0
_SCHEMA_HINT = "Mend it, or give the tool `schema: FILE`."


class SignatureRequest(Record, frozen=True):
    """The functions to import, and the code to import them from."""

    root: str
    sources: dict[str, bytes]
    """By path: the bytes that the release stores, so that the schema is of exactly that code."""
    references: dict[str, bool]
    """Each `module:name` to look up, and whether its schema is wanted."""


class Signature(Record, frozen=True):
    """A function's schema and docstring, or the problem that kept them from being read."""

    schema: Schema = {}
    description: str = ""
    problem: str | None = None
    hint: str | None = None


def read_signatures(request: SignatureRequest, credentials: Iterable[str]) -> dict[str, Signature]:
    """Returns the signatures in the order asked for, up to the first that has a problem."""
    signatures: dict[str, Signature] = {}
    if not request.references:
        return signatures
    with (
        TemporaryDirectory(prefix="backstay-", ignore_cleanup_errors=True) as scratch,
        ChildProcess(Path(scratch), environment_for_imports(credentials, Path(scratch))) as child,
    ):
        for reference, wants_schema in request.references.items():
            try:
                if not signatures:
                    child.call(f"{__name__}:_use_sources", request)
                answer = child.call(
                    f"{__name__}:_describe", reference, wants_schema, request.root, timeout=IMPORT_TIMEOUT
                )
                signatures[reference] = msgspec.convert(answer, Signature)
            except ChildError as error:
                signatures[reference] = Signature(problem=f"importing it {import_failure(error)}", hint=_SCHEMA_HINT)
            if signatures[reference].problem:
                break
    return signatures


def import_failure(error: ChildError) -> str:
    """Finishes the sentence "importing it ..." for a child that gave no result."""
    if error.cause == "timeout":
        return f"took more than {IMPORT_TIMEOUT:g} s"
    return f"failed: {error.message}" if error.status is None else f"ended the process with status {error.status}"


def _describe(reference: str, wants_schema: bool, folder: str) -> Signature:
    name, root = reference.partition(":")[0], Path(folder)
    try:
        module = importlib.import_module(name)
    except BaseException as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).is_relative_to(root)]
        local = [frame for frame in frames if "site-packages" not in frame.filename]
        where = f" ({Path(local[-1].filename).relative_to(root)}, line {local[-1].lineno})" if local else ""
        return Signature(problem=f"importing {name} raised {describe_error(error)}{where}", hint=_SCHEMA_HINT)
    try:
        function = find_function(module, reference)
        if not wants_schema:
            return Signature()
        return Signature(signature_schema(function), inspect.cleandoc(function.__doc__ or "").strip())
    except InvalidInput as error:
        return Signature(problem=error.message, hint=error.hint or _SCHEMA_HINT)
    except Exception as error:
        return Signature(problem=f"its signature can't be read: {describe_error(error)}", hint=_SCHEMA_HINT)


def _use_sources(given: dict[str, Any]) -> None:
    """Makes the child import the user's modules from the request's sources."""
    request = msgspec.convert(given, SignatureRequest)
    # Before the user's folder can shadow anything that pydantic needs.
    signature_schema(lambda: None)
    root = Path(request.root)
    sources = {str(root / path): source for path, source in request.sources.items()}
    from_cache = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        if self.path in sources:
            return compile(sources[self.path], self.path, "exec", dont_inherit=True)
        return from_cache(self, fullname)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    os.chdir(root)
    sys.path[:0] = import_roots(root)
    # A local calendar.py is the tool's module, though the standard one is loaded by now.
    for name in {reference.partition(":")[0] for reference in request.references}:
        if any(path in request.sources for path in module_files(name)):
            sys.modules.pop(name, None)
