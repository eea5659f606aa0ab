"""The result of one eval suite, whichever tool produced it."""

from collections import Counter
from typing import Literal

from backstay.core.policy import EvalThresholds
from backstay.core.record import Record

CaseStatus = Literal["passed", "failed", "errored", "skipped"]
"""A case that asserts nothing is `skipped`."""


class Case(Record, frozen=True, array_like=True):
    name: str
    status: CaseStatus
    detail: str = ""


class Tally(Record, frozen=True):
    passed: int = 0
    failed: int = 0
    errored: int = 0
    skipped: int = 0

    def shortfall(self, thresholds: EvalThresholds) -> str | None:
        """Why this result is no pass."""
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


class Report(Record, frozen=True):
    format: str
    suite: str
    cases: list[Case]
    release_digest: str | None = None

    def tally(self) -> Tally:
        counts = Counter(case.status for case in self.cases)
        return Tally(counts["passed"], counts["failed"], counts["errored"], counts["skipped"])
