"""Reads an eval report, whichever tool wrote it."""

import gc
import json
from pathlib import Path
from typing import Any

import msgspec

from backstay.core.errors import InvalidInput
from backstay.core.evidence import EvalReport
from backstay.core.redaction import Redactor
from backstay.core.values import MIB
from backstay.evidence.reports import inspect_ai, junit, plain, promptfoo, pydantic_evals
from backstay.evidence.reports.common import MAX_FILE_BYTES, ParsedReport, UnreadableReport, build_report

__all__ = ["read_report"]

_FORMATS = (
    "Give JUnit XML, promptfoo's JSON output, an Inspect log, a pydantic-evals report, or JSON such as "
    '{"suite": "smoke", "cases": [{"name": "greets", "status": "passed"}]}.'
)
_RERUN = "If the file was cut off, run the eval again and let it finish."


def read_report(path: str | Path, secrets: Redactor | None = None) -> EvalReport:
    """Reads the report in a file, telling its format by its content. An `InvalidInput` names the file."""
    # Parsing makes millions of objects and no cycles, so collecting would only slow it.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return build_report(_read(Path(path)), secrets or Redactor((), {}))
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror or error}") from error
    except UnreadableReport as error:
        raise InvalidInput(f"{path}: {error.message}", hint=error.hint) from error
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{path}: not a report that Backstay reads: {error}", hint=_FORMATS) from error
    except ValueError as error:
        raise InvalidInput(f"{path}: cut off or malformed: {error}", hint=_RERUN) from error
    except RecursionError as error:
        raise InvalidInput(f"{path}: nested too deeply") from error
    except MemoryError as error:
        raise InvalidInput(f"{path}: too large for the memory that is free", hint="Split the suite.") from error
    finally:
        if collecting:
            gc.enable()


def _read(path: Path) -> ParsedReport:
    with path.open("rb") as file:
        # An archive may be of any size, because only its summaries are read.
        if file.peek(2)[:2] == b"PK":
            return inspect_ai.read_archive(file)
        if path.stat().st_size > MAX_FILE_BYTES or len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise UnreadableReport(
                f"larger than the limit of {MAX_FILE_BYTES // MIB} MiB",
                hint="Split the suite, or have the tool write JUnit XML or an Inspect .eval log.",
            )
    # Look past white space, a byte-order mark and the zeros of UTF-16; the parsers do the decoding.
    first = data.lstrip(b" \t\r\n\0\xef\xbb\xbf\xfe\xff")[:1]
    if first == b"<":
        return junit.read(data)
    if first == b"{":
        # Not msgspec, which refuses the NaN that Inspect writes for an unscored sample.
        return _read_json(json.loads(data))
    raise UnreadableReport("not an eval report" if first else "the file is empty", hint=_FORMATS)


def _read_json(document: dict[str, Any]) -> ParsedReport:
    if "eval" in document:
        return inspect_ai.read(document)
    if "cases" in document:
        is_pydantic = "name" in document and "suite" not in document
        return pydantic_evals.read(document) if is_pydantic else plain.read(document)
    if isinstance(document.get("results"), dict):
        return promptfoo.read(document)
    raise UnreadableReport("JSON, but not an eval report", hint=_FORMATS)
