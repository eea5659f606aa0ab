"""The JSON that `promptfoo eval --output FILE.json` writes."""

import json
from typing import Any

import msgspec

from backstay.core.evidence import Case
from backstay.core.record import Record
from backstay.evidence.reports.common import Metadata, ParsedReport, cases_missing, label_of, shared_name, shorten

_FAILED_ASSERTION, _ERROR = 1, 2


class _Assertion(Record, frozen=True):
    type: str = ""
    weight: float | None = None
    members: "list[_Assertion]" = msgspec.field(name="assert", default=[])

    def can_fail(self) -> bool:
        """With no weight an assertion only feeds a metric, and always passes."""
        return self.weight != 0 and (self.type != "assert-set" or any(a.can_fail() for a in self.members))


class _Grading(Record, frozen=True, rename="camel"):
    reason: str | None = None
    metadata: dict[str, Any] | None = None
    component_results: "list[_Grading] | None" = None

    def grader_broke(self) -> bool:
        parts = self.component_results or []
        return bool((self.metadata or {}).get("graderError")) or any(part.grader_broke() for part in parts)


class _Test(Record, frozen=True):
    description: str | None = None
    assertions: list[_Assertion] | None = msgspec.field(name="assert", default=None)
    metadata: Metadata | None = None


class _Provider(Record, frozen=True):
    id: str | None = None
    label: str | None = None


class _Result(Record, frozen=True, rename="camel"):
    success: bool
    test_case: _Test = _Test()
    test_idx: int = 0
    prompt_idx: int = 0
    provider: _Provider = _Provider()
    vars: dict[str, Any] | None = None
    error: str | None = None
    failure_reason: int | None = None
    grading_result: _Grading | None = None

    def test_name(self) -> str:
        if self.test_case.description:
            return self.test_case.description
        if self.vars:
            return shorten(json.dumps(self.vars, sort_keys=True, ensure_ascii=False))
        return f"test {self.test_idx + 1}"

    def provider_name(self) -> str:
        return shared_name(self.provider.label or self.provider.id or "")


class _Stats(Record, frozen=True):
    successes: int = 0
    failures: int = 0
    errors: int = 0


class _Summary(Record, frozen=True):
    results: list[_Result]
    stats: _Stats = _Stats()


class _Config(Record, frozen=True):
    description: str | None = None
    metadata: Metadata | None = None
    tags: Metadata | None = None


class _Output(Record, frozen=True):
    results: _Summary
    config: _Config = _Config()


def read(document: dict[str, Any]) -> ParsedReport:
    """Reads a report, with a case for each test, provider and prompt."""
    output = msgspec.convert(document, _Output)
    config, stats = output.config, output.results.stats
    results = sorted(output.results.results, key=lambda result: (result.test_idx, result.prompt_idx))
    if (declared := stats.successes + stats.failures + stats.errors) > len(results):
        raise cases_missing(declared, len(results))
    columns = _column_names(results)
    cases = [_case(result.test_name() + columns[result.prompt_idx], result) for result in results]
    carriers = [config.metadata, config.tags, *(result.test_case.metadata for result in results)]
    suite = config.description or label_of(result.test_name() for result in results)
    digests = [carrier.release_digest for carrier in carriers if carrier]
    return ParsedReport("promptfoo", f"promptfoo:{suite}", cases, digests)


def _column_names(results: list[_Result]) -> dict[int, str]:
    """Returns the suffixes that tell one test's results apart. A prompt goes by number, since its text changes."""
    providers = {result.prompt_idx: result.provider_name() for result in results}
    by_provider: dict[str, list[int]] = {}
    for column, provider in sorted(providers.items()):
        by_provider.setdefault(provider, []).append(column)
    names = {}
    for provider, columns in by_provider.items():
        for place, column in enumerate(columns, 1):
            parts = [provider] if len(by_provider) > 1 else []
            parts += [f"prompt {place}"] if len(columns) > 1 else []
            names[column] = f" [{', '.join(parts)}]" if parts else ""
    return names


def _case(name: str, result: _Result) -> Case:
    grading = result.grading_result
    detail = result.error or (grading and grading.reason) or ""
    if result.failure_reason == _ERROR or (grading and grading.grader_broke()):
        return Case(name, "errored", detail)
    if not result.success or result.error or result.failure_reason:
        judged = grading is not None or result.failure_reason == _FAILED_ASSERTION
        return Case(name, "failed" if judged else "errored", detail)
    if not any(assertion.can_fail() for assertion in result.test_case.assertions or []):
        return Case(name, "skipped", "asserts nothing")
    return Case(name, "passed")
