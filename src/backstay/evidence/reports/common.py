"""What the readers share: limits, names, and the last checks on a report."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from backstay.core.errors import InvalidInput
from backstay.core.evidence import Case, EvalReport
from backstay.core.record import Record
from backstay.core.redaction import Redactor
from backstay.core.values import MIB

MAX_FILE_BYTES = 512 * MIB
MAX_CASES = 1_000_000
_MAX_TEXT = 300
_MAX_LABEL = 80
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

WHOLE_RUN = "(whole run)"
"""The name of a case that stands for a fault outside any one case."""
UNNAMED = "(unnamed)"


class UnreadableReport(InvalidInput):
    """A report can't be read. `read_report` adds the file's name to the message."""


class ParsedReport(NamedTuple):
    """What a reader took from a file, before it is made safe to store."""

    format: str
    suite: str
    cases: list[Case]
    digests: Iterable[object]


class Metadata(Record, frozen=True):
    """What Backstay reads of the free-form metadata that a tool carries along."""

    release_digest: str | None = None
    pass_score: float | dict[str, float] | None = None

    def pass_score_of(self, scorer: str) -> float | None:
        """Returns the lowest score that passes, for this scorer."""
        return self.pass_score.get(scorer) if isinstance(self.pass_score, dict) else self.pass_score


def digest_in(metadata: object) -> object:
    """Returns the `release_digest` of free-form metadata, if it has one."""
    return metadata.get("release_digest") if isinstance(metadata, dict) else None


def shorten(text: str, limit: int = _MAX_LABEL) -> str:
    """Cuts a long name so that it still differs from any other."""
    if len(text) <= limit:
        return text
    return f"{text[: limit - 11]}...{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def shared_name(text: str) -> str:
    """Cuts a name that goes into many cases, so that a small file can't fill the memory with copies of it."""
    return shorten(text, _MAX_TEXT)


def label_of(names: Iterable[str]) -> str:
    """Returns a name for a suite that has none, from the names that it holds."""
    return shorten(",".join(sorted(set(names))))


def check_case_count(count: int) -> None:
    """Raises if a report has more cases than the limit."""
    if count > MAX_CASES:
        raise UnreadableReport(f"more than the limit of {MAX_CASES:,} cases", hint="Split the suite.")


def cases_missing(declared: int, present: int) -> UnreadableReport:
    """Returns the error for a report that counts more cases than it lists."""
    return UnreadableReport(
        f"it counts {declared} cases but holds {present}", hint="Import the report as the tool wrote it."
    )


def build_report(found: ParsedReport, secrets: Redactor) -> EvalReport:
    """Makes a parsed report safe to store and show, with unique case names. It must be of one release."""
    format, suite, cases, digests = found
    # A name must stay the same from machine to machine, so only what is surely a secret is taken out of it.
    known = secrets.known()
    in_name, in_detail = known.data, cache(known.message)
    check_case_count(len(cases))
    carried = sorted({_one_line(str(digest)).lower() for digest in digests if digest is not None} - {""})
    if len(carried) > 1:
        raise UnreadableReport(
            f"it carries more than one release_digest: {shorten(carried[0])} and {shorten(carried[1])}",
            hint="Evaluate one release at a time.",
        )
    repeats: Counter[str] = Counter()
    unique: dict[str, Case] = {}
    for case in cases:
        name = base = shorten(_one_line(in_name(case.name)), _MAX_TEXT) or UNNAMED
        while name in unique:
            repeats[base] += 1
            name = f"{base} #{repeats[base] + 1}"
        unique[name] = Case(name, case.status, _one_line(in_detail(_COLOUR.sub("", case.detail))[:_MAX_TEXT]))
    suite = shorten(_one_line(in_name(suite)), _MAX_TEXT)
    return EvalReport(format, suite, list(unique.values()), carried[0] if carried else None)


def _one_line(text: str) -> str:
    """Returns one line, without the escapes that a terminal obeys or the characters that a store refuses."""
    return _UNSAFE.sub("\ufffd", " ".join(text.split()))
