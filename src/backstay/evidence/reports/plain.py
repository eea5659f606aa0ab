"""Backstay's own JSON form, for a harness that writes none of the others."""

from typing import Annotated, Any

import msgspec

from backstay.core.evidence import Case, CaseStatus
from backstay.core.record import Record
from backstay.evidence.reports.common import ParsedReport

_Name = Annotated[str, msgspec.Meta(pattern=r"\S")]


# Unknown fields are refused: a misspelt digest, or an "error" beside "passed", must not go unseen.
class _Case(Record, frozen=True, forbid_unknown_fields=True):
    name: _Name
    status: CaseStatus
    detail: str | None = None


class _Report(Record, frozen=True, forbid_unknown_fields=True):
    suite: _Name
    cases: list[_Case]
    release_digest: str | None = None


def read(document: dict[str, Any]) -> ParsedReport:
    """Reads a report, and refuses any field that it doesn't know."""
    report = msgspec.convert(document, _Report)
    cases = [Case(case.name, case.status, case.detail or "") for case in report.cases]
    return ParsedReport("backstay", report.suite, cases, [report.release_digest])
