"""The part of validation that runs a release's code: in a child process, on a checkout."""

import inspect
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from backstay.child_process import ChildError
from backstay.core.checks import Check
from backstay.core.release import Bundle
from backstay.core.workers import by_problem
from backstay.engine.processes.release_process import Checkout, ReleaseProcess
from backstay.evidence.check_command import run_for_tail
from backstay.manifest.functions import describe_error
from backstay.manifest.secrets import environment_for_imports

LOAD_SECONDS = 120.0
CHECK_SECONDS = 300.0
_OUTPUT_KEPT = 600


def code_findings(bundle: Bundle) -> list[Check]:
    """Lists what goes wrong as the release's code is loaded and its check command is run."""
    with (
        tempfile.TemporaryDirectory(prefix="backstay-", ignore_cleanup_errors=True) as scratch,
        ReleaseProcess(bundle, environment_for_imports(bundle.spec.credential_names(), Path(scratch))) as process,
    ):
        findings = _ask(process, "code", "load", LOAD_SECONDS)
        if bundle.spec.runtime.check:
            findings += _ask(process, "runtime", "run_check_command", CHECK_SECONDS)
    return findings


def _ask(process: ReleaseProcess, part: str, function: str, timeout: float) -> list[Check]:
    try:
        return msgspec.convert(process.call(f"{__name__}:{function}", timeout=timeout), list[Check])
    except ChildError as error:
        return [Check(part, "failed", error.message)]


def load(context: Checkout) -> list[Check]:
    """Loads the release just as a worker would. It runs in the child."""
    problems = context.loader.mismatches(context.spec)
    findings = [
        Check("runtime" if components == "runtime" else "code", "failed", f"{components}: {problem}")
        for components, problem in by_problem(problems).items()
    ]
    for name, tool in context.spec.tools.items():
        if tool.python and (tool.schema_path or tool.schema_inline) and f"tools.{name}" not in problems:
            findings += _signature_findings(context, name)
    return [*findings, *_syntax_findings(context)]


def _signature_findings(context: Checkout, name: str) -> Iterator[Check]:
    """Warns of a schema that doesn't fit its function. It can't fail, since a framework may add arguments."""
    properties = context.spec.tools[name].schema.get("properties")
    try:
        signature = inspect.signature(context.loader.tool(context.spec, name).function)
        if properties is not None:
            signature.bind(**properties)
    except (TypeError, ValueError) as error:
        yield Check("code", "warning", f"tools.{name}: its schema doesn't fit its function: {error}")


def _syntax_findings(context: Checkout) -> Iterator[Check]:
    """Warns of Python in `files` that won't compile. It may be a template, and importing it might start the agent."""
    for path in context.spec.files:
        if path.endswith(".py"):
            try:
                compile((context.root / path).read_bytes(), path, "exec", dont_inherit=True)
            except (SyntaxError, ValueError) as error:
                yield Check("code", "warning", f"files: {describe_error(error)}")


def run_check_command(context: Checkout) -> list[Check]:
    """Runs `runtime.check`. It runs in the child, whose end also ends whatever the command started."""
    command = context.spec.runtime.check
    try:
        status, tail = run_for_tail(context, command, _OUTPUT_KEPT)
    except (OSError, ValueError) as error:
        return [Check("runtime", "failed", f"runtime.check can't be started: {describe_error(error)}")]
    if status == 0:
        return []
    return [Check("runtime", "failed", f"runtime.check ({command[0]}) exited with {status}: {tail}")]
