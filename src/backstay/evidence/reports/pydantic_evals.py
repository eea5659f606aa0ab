"""A pydantic-evals report, as `EvaluationReportAdapter.dump_json` writes it."""

from typing import Any

import msgspec

from backstay.core.evidence import Case
from backstay.core.record import Record
from backstay.evidence.reports.common import WHOLE_RUN, Metadata, ParsedReport, digest_in


class _Assertion(Record, frozen=True):
    value: bool
    reason: str | None = None


class _Score(Record, frozen=True):
    value: float | None
    """A NaN is written as null."""


class _Failure(Record, frozen=True):
    name: str
    error_message: str = ""


class _Case(Record, frozen=True):
    name: str
    assertions: dict[str, _Assertion]
    scores: dict[str, _Score] = {}
    evaluator_failures: list[_Failure] = []
    metadata: Any = None


class _Report(Record, frozen=True):
    name: str
    cases: list[_Case]
    failures: list[_Failure] = []
    report_evaluator_failures: list[_Failure] = []
    experiment_metadata: Metadata | None = None
    dataset_name: str | None = None


def read(document: dict[str, Any]) -> ParsedReport:
    """Reads a report. A score counts only if the metadata gives its `pass_score`."""
    report = msgspec.convert(document, _Report)
    metadata = report.experiment_metadata or Metadata()
    cases = [_case(case, metadata) for case in report.cases]
    cases += [Case(failure.name, "errored", failure.error_message) for failure in report.failures]
    cases += [_crashed(WHOLE_RUN, failure) for failure in report.report_evaluator_failures]
    digests = [metadata.release_digest, *(digest_in(case.metadata) for case in report.cases)]
    return ParsedReport("pydantic-evals", f"pydantic-evals:{report.dataset_name or report.name}", cases, digests)


def _crashed(name: str, evaluator: _Failure) -> Case:
    return Case(name, "errored", f"{evaluator.name}: {evaluator.error_message}")


def _case(case: _Case, metadata: Metadata) -> Case:
    if case.evaluator_failures:
        return _crashed(case.name, case.evaluator_failures[0])
    asserted = bool(case.assertions)
    failures = [
        f"{name}: {assertion.reason}" if assertion.reason else name
        for name, assertion in case.assertions.items()
        if not assertion.value
    ]
    for name, score in case.scores.items():
        if (least := metadata.pass_score_of(name)) is not None:
            asserted = True
            if not (score.value is not None and score.value >= least):
                failures.append(f"{name} is {score.value}")
    if failures:
        return Case(case.name, "failed", "; ".join(failures))
    return Case(case.name, "passed") if asserted else Case(case.name, "skipped", "asserts nothing")
