"""An Inspect log, as JSON or as an `.eval` archive."""

import json
import math
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import msgspec

from backstay.core.evidence import Case, worst
from backstay.core.record import Record
from backstay.core.values import MIB
from backstay.evidence.reports.common import (
    WHOLE_RUN,
    Metadata,
    ParsedReport,
    UnreadableReport,
    cases_missing,
    check_case_count,
    digest_in,
    label_of,
    shared_name,
)

MAX_MEMBER_BYTES = 200 * MIB
"""Also the most that Inspect puts in one zstd frame, and zipfile reads only the first."""
MAX_EXPANSION = 1000

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_FINISH = "Let the eval finish, or complete it with `inspect eval-retry`."


class _Error(Record, frozen=True):
    message: str = ""


class _Score(Record, frozen=True):
    value: Any
    reason: str | None = None


class _Sample(Record, frozen=True):
    id: int | str
    epoch: int = 1
    scores: dict[str, _Score] | None = None
    error: _Error | str | None = None
    metadata: Any = None


class _Dataset(Record, frozen=True):
    sample_ids: list[int | str] | None = None


class _Config(Record, frozen=True):
    epochs: int | None = None


class _Eval(Record, frozen=True):
    task: str
    task_args_passed: dict[str, Any] = {}
    dataset: _Dataset = _Dataset()
    config: _Config = _Config()
    metadata: Metadata | None = None


class _EarlyStopping(Record, frozen=True):
    early_stops: list[_Sample] = []


class _Results(Record, frozen=True):
    total_samples: int = 0
    early_stopping: _EarlyStopping | None = None


class _Log(Record, frozen=True):
    eval: _Eval
    status: str = "started"
    results: _Results | None = None
    error: _Error | None = None
    invalidated: bool = False
    metadata: Metadata | None = None
    samples: list[_Sample] | None = None


def read_archive(file: BinaryIO) -> ParsedReport:
    """Reads the header and the summaries of an `.eval` archive."""
    if sys.version_info >= (3, 14):
        import zipfile

        from compression.zstd import ZstdError
    else:
        from backports.zstd import ZstdError, zipfile

    def member(name: str) -> Any:
        info = archive.getinfo(name)
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD):
            raise UnreadableReport(f"{name} is not compressed as Inspect compresses it")
        if info.file_size > min(MAX_MEMBER_BYTES, max(MIB, info.compress_size * MAX_EXPANSION)):
            raise UnreadableReport(
                f"{name} unpacks to more than the limit of {MAX_MEMBER_BYTES // MIB} MiB, "
                f"or of {MAX_EXPANSION} times its size"
            )
        with archive.open(info) as stream:
            # In small steps: zipfile unpacks all that it is asked for before it checks the stated size.
            return json.loads(b"".join(iter(partial(stream.read, 4096), b"")))

    try:
        with zipfile.ZipFile(file) as archive:
            names = set(archive.namelist())
            if "header.json" not in names:
                if "_journal/start.json" in names:
                    raise UnreadableReport("the Inspect run has not finished", hint=_FINISH)
                raise UnreadableReport("a zip file, but not an Inspect log")
            header = msgspec.convert(member("header.json"), dict[str, Any])
            samples = member("summaries.json") if "summaries.json" in names else None
    except (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(error) from error
    return read(header | {"samples": samples})


def read(document: dict[str, Any]) -> ParsedReport:
    """Reads a log, with a case for each sample and epoch that was planned."""
    log = msgspec.convert(document, _Log)
    if log.status == "started":
        raise UnreadableReport("the Inspect run has not finished", hint=_FINISH)
    if log.status == "success" and not log.samples and log.results and log.results.total_samples:
        raise UnreadableReport("the log holds no samples", hint="Run Inspect without --no-log-samples.")
    metadata = log.metadata or log.eval.metadata or Metadata()
    # A requeued sample is listed again, and Inspect takes the last.
    samples = {(str(sample.id), sample.epoch): sample for sample in log.samples or []}
    cases = [_case(sample, metadata) for sample in samples.values()]
    cases += _not_run(log, set(samples))
    if log.results and log.results.total_samples > len(cases):
        raise cases_missing(log.results.total_samples, len(cases))
    if log.status != "success":
        cases.append(Case(WHOLE_RUN, "errored", log.error.message if log.error else log.status))
    if log.invalidated:
        cases.append(Case(WHOLE_RUN, "errored", "the log has invalidated samples"))
    digests = [
        *(carrier.release_digest for carrier in (log.metadata, log.eval.metadata) if carrier),
        *(digest_in(sample.metadata) for sample in samples.values()),
    ]
    arguments = label_of(f"{name}={value}" for name, value in log.eval.task_args_passed.items())
    suite = f"inspect:{log.eval.task}" + (f"({arguments})" if arguments else "")
    return ParsedReport("inspect", suite, cases, digests)


def _name(sample_id: int | str, epoch: int) -> str:
    return str(sample_id) if epoch == 1 else f"{sample_id} [epoch {epoch}]"


def _not_run(log: _Log, logged: set[tuple[str, int]]) -> Iterator[Case]:
    planned, epochs = log.eval.dataset.sample_ids or [], log.eval.config.epochs or 1
    check_case_count(len(planned) * epochs)
    stopping = (log.results and log.results.early_stopping) or _EarlyStopping()
    stopped = {(str(stop.id), stop.epoch) for stop in stopping.early_stops} - logged
    for sample_id in map(str, planned):
        name = shared_name(sample_id)
        for epoch in range(1, epochs + 1):
            if (sample_id, epoch) in stopped:
                yield Case(_name(name, epoch), "skipped", "stopped early")
            elif (sample_id, epoch) not in logged:
                yield Case(_name(name, epoch), "errored", "never ran")


def _case(sample: _Sample, metadata: Metadata) -> Case:
    name = _name(sample.id, sample.epoch)
    if sample.error is not None:
        return Case(name, "errored", sample.error if isinstance(sample.error, str) else sample.error.message)
    verdicts = [
        _judge(name, shown, value, reason, metadata.pass_score_of(scorer))
        for scorer, score in (sample.scores or {}).items()
        for shown, reason in [(shared_name(scorer), shared_name(score.reason or ""))]
        for value in _values(score.value)
    ]
    return worst(verdicts) if verdicts else Case(name, "skipped", "not scored")


def _values(value: Any) -> list[Any]:
    parts = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return parts or [None]


def _judge(name: str, scorer: str, value: Any, reason: str, least: float | None) -> Case:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        broke = reason in ("grader_failed", "scoring_failed")
        return Case(name, "errored" if broke else "skipped", f"{scorer}: {reason or 'not scored'}")
    number = _number(value)
    if number is None:
        return Case(name, "errored", f"{scorer} is {value!r}, which is neither a grade nor a number")
    if least is None and not 0 <= number <= 1:
        # On a scale of 1 to 5, a 1 is no pass.
        raise UnreadableReport(
            f"scorer {scorer[:80]!r} gave {number:g}, and the log doesn't say what score is a pass",
            hint='Give the task metadata={"pass_score": {SCORER: LEAST}}.',
        )
    if number >= (1 if least is None else least):
        return Case(name, "passed")
    return Case(name, "failed", f"{scorer} is {value}")


def _number(value: Any) -> float | None:
    """Reads a score as Inspect's metrics do."""
    if isinstance(value, str):
        value = _GRADES.get(value, _WORDS.get(value.lower(), value))
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
