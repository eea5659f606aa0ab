"""Schemas from signatures. Tools are imported in a child process, which this module also is."""

import importlib
import inspect
import os
import subprocess
import sys
import traceback
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from tempfile import TemporaryDirectory
from types import CodeType

import msgspec

from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.core.release import Schema
from backstay.manifest.arguments import signature_schema
from backstay.manifest.functions import describe_error, find_function
from backstay.manifest.modules import import_roots, module_files
from backstay.manifest.secrets import environment_for_imports

IMPORT_TIMEOUT = 120.0
_SCHEMA_HINT = "Mend it, or give the tool `schema: FILE`."


class Request(Record, frozen=True):
    root: str
    sources: dict[str, bytes]
    """By path: the bytes that the release stores, so that the schema is of exactly that code."""
    references: dict[str, bool]
    """Each `module:name` to look up, and whether its schema is wanted."""


class Signature(Record, frozen=True):
    schema: Schema = {}
    description: str = ""
    problem: str | None = None
    hint: str | None = None


def read_signatures(request: Request, credentials: Iterable[str]) -> dict[str, Signature]:
    """In the order asked for, up to the first that has a problem."""
    if not request.references:
        return {}
    try:
        with TemporaryDirectory(prefix="backstay-", ignore_cleanup_errors=True) as scratch:
            child = subprocess.run(
                [sys.executable, "-B", "-P", "-m", __name__],
                input=msgspec.json.encode(request),
                env=environment_for_imports(credentials, Path(scratch)),
                capture_output=True,
                timeout=IMPORT_TIMEOUT,
                check=False,
            )
        output, ending = child.stdout, f"ended the process with status {child.returncode}"
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", f"took more than {IMPORT_TIMEOUT:g} s"
    lines = [line for line in output.splitlines() if line.startswith(b"{")]
    answers = [msgspec.json.decode(line, type=Signature) for line in lines]
    answers.append(Signature(problem=f"importing it {ending}", hint=_SCHEMA_HINT))
    return dict(zip(request.references, answers, strict=False))


def _describe(reference: str, wants_schema: bool, root: Path) -> Signature:
    name = reference.partition(":")[0]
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


def _serve() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=Request)
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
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
    for reference, wants_schema in request.references.items():
        signature = _describe(reference, wants_schema, root)
        channel.write(b"\n" + msgspec.json.encode(signature) + b"\n")
        channel.flush()
        if signature.problem:
            break
    # A thread that a module started must not keep the command waiting.
    os._exit(0)


if __name__ == "__main__":
    _serve()
