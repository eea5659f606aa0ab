"""What is known of a release before it serves: stored evidence, and the results of eval suites."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from backstay.core.policy import EvalThresholds
from backstay.core.record import Record

CaseStatus = Literal["passed", "failed", "errored", "skipped"]
"""A case that asserts nothing is `skipped`."""

_SEVERITY: dict[CaseStatus, int] = {"passed": 0, "skipped": 1, "failed": 2, "errored": 3}


class Provenance(Record, frozen=True):
    """Where, by whom and when an imported result was made."""

    store: str
    actor: str
    at: float


class Evidence(Record, frozen=True):
    """The stored result of a validation, an eval, a probe or a rehearsal, for one release digest."""

    id: int
    digest: str
    kind: str
    name: str
    """Tells results of one kind apart, as a suite's name does. The latest of each name counts."""
    summary: Any
    actor: str
    created_at: float

    @property
    def imported(self) -> Provenance | None:
        """Where it came from, or None for a result that was made in this store."""
        return msgspec.convert(self.summary.get("imported"), Provenance | None)


class Case(Record, frozen=True, array_like=True):
    """The result of one case of an eval suite."""

    name: str
    status: CaseStatus
    detail: str = ""


class Tally(Record, frozen=True):
    """How many cases of a suite ended in each way."""

    passed: int = 0
    failed: int = 0
    errored: int = 0
    skipped: int = 0

    def shortfall(self, thresholds: EvalThresholds) -> str | None:
        """Says why this result doesn't meet the thresholds, or returns None if it does."""
        rate = thresholds.min_pass_rate
        max_failed = 0 if thresholds.max_failed is None and rate is None else thresholds.max_failed
        if max_failed is not None and self.failed > max_failed:
            return f"{self.failed} failed"
        if self.errored > thresholds.max_errored:
            return f"{self.errored} errored"
        if not self.passed:
            return "nothing passed"
        if self.passed < thresholds.min_passed:
            return f"{self.passed} passed, and the policy asks for {thresholds.min_passed}"
        share = self.passed / (self.passed + self.failed + self.errored + self.skipped)
        if rate is not None and share < rate:
            return f"{share:.1%} passed, and the policy asks for {rate:.1%}"
        return None


class EvalReport(Record, frozen=True):
    """The result of one eval suite, whichever tool produced it."""

    format: str
    suite: str
    cases: list[Case]
    release_digest: str | None = None

    def tally(self) -> Tally:
        """Counts its cases by status."""
        counts = Counter(case.status for case in self.cases)
        return Tally(counts["passed"], counts["failed"], counts["errored"], counts["skipped"])


class CaseChange(Record, frozen=True):
    """A case whose status differs between two results."""

    name: str
    before: CaseStatus
    after: CaseStatus
    detail: str
    """The detail of the more severe result."""


class CaseComparison(Record, frozen=True):
    """How the cases of a suite differ between two results."""

    regressed: list[CaseChange]
    """Passed before, and now fails, errors or is skipped."""
    fixed: list[CaseChange]
    missing: list[Case]
    """In the earlier result only."""
    added: list[Case]


def worst(cases: Iterable[Case]) -> Case:
    """Returns the most severe of several results for one case, which is the one that counts."""
    return max(cases, key=lambda case: _SEVERITY[case.status])


def compare(before: list[Case], after: list[Case]) -> CaseComparison:
    """Returns how one suite's cases changed, matched by name."""
    old, new = _by_name(before), _by_name(after)
    changes = [
        CaseChange(name, old[name].status, case.status, worst([old[name], case]).detail)
        for name, case in new.items()
        if name in old and old[name].status != case.status
    ]
    return CaseComparison(
        regressed=[change for change in changes if change.before == "passed"],
        fixed=[change for change in changes if change.after == "passed"],
        missing=[case for name, case in old.items() if name not in new],
        added=[case for name, case in new.items() if name not in old],
    )


def _by_name(cases: list[Case]) -> dict[str, Case]:
    named: dict[str, Case] = {}
    for case in cases:
        named[case.name] = worst([named.get(case.name, case), case])
    return named
