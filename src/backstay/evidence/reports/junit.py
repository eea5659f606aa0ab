"""JUnit XML, in the dialects of pytest, Surefire, Jest, GoogleTest and their like."""

import re
from collections import Counter
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from backstay.core.evidence import Case, CaseStatus, worst
from backstay.evidence.reports.common import (
    MAX_CASES,
    UNNAMED,
    WHOLE_RUN,
    ParsedReport,
    UnreadableReport,
    cases_missing,
    check_case_count,
    label_of,
    shared_name,
)

MAX_DEPTH = 100
_MAX_ELEMENTS = 5 * MAX_CASES

_SUITES = ("testsuites", "testsuite")
_FAULTS: dict[str, CaseStatus] = {"error": "errored", "failure": "failed"}
_OUTCOMES: dict[str, CaseStatus] = {**_FAULTS, "skipped": "skipped"}
_FLAKES = ("flakyFailure", "flakyError")
_STATUS_WORDS: dict[str, CaseStatus] = {
    **dict.fromkeys(("error", "errored", "aborted", "interrupted", "timedout", "panicked"), "errored"),
    **dict.fromkeys(("fail", "failed", "failure"), "failed"),
    **dict.fromkeys(("skip", "skipped", "notrun", "disabled", "suppressed", "ignored"), "skipped"),
    **dict.fromkeys(("pending", "untested", "todo"), "skipped"),
}
_PYTEST_ATTRIBUTES = {"name", "errors", "failures", "skipped", "tests", "time", "timestamp", "hostname"}
_DEFAULT_NAME = re.compile(r"((pytest|jest|vitest|mocha|bun|promptfoo|all|root) ?)?(tests?|suite)?", re.IGNORECASE)
"""What a runner calls every suite, so it tells none apart."""


def read(data: bytes) -> ParsedReport:
    """Reads a report, and checks its cases against its own counts."""
    root = _parse(data)
    if root.tag not in _SUITES:
        raise UnreadableReport(f"XML, but not JUnit: its root is <{root.tag[:40]}>, not <testsuites> or <testsuite>")
    cases: list[Case] = []
    seen = _walk(root, "", cases, "skipped" in root.attrib)
    if seen["assumed"] and seen["skipped"] > _count(root, "skipped"):
        raise cases_missing(seen["tests"], seen["tests"] - seen["assumed"])
    digests = [item.get("value", item.text) for item in root.iter("property") if item.get("name") == "release_digest"]
    return ParsedReport("junit", _suite_name(root), cases, digests)


def _parse(data: bytes) -> Element:
    builder, parser = TreeBuilder(), expat.ParserCreate()
    depth = elements = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, elements
        depth += 1
        elements += 1
        if depth > MAX_DEPTH:
            raise UnreadableReport(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if elements > _MAX_ELEMENTS:
            raise UnreadableReport(f"more than the limit of {_MAX_ELEMENTS:,} elements", hint="Split the suite.")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def refuse_doctype(*_: object) -> None:
        raise UnreadableReport("not JUnit: it has a DOCTYPE, which could declare entities")

    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = builder.data
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, LookupError) as error:
        raise ValueError(error) from error
    return builder.close()


def _walk(suite: Element, path: str, cases: list[Case], root_counts_skips: bool) -> Counter[str]:
    """Adds a suite's cases, and returns how many tests, faults and skips it accounts for."""
    seen: Counter[str] = Counter()
    own: dict[str, Case] = {}
    whole = f"{path} {WHOLE_RUN}"
    to_do = _jest_to_dos(suite)
    for child in suite:
        if child.tag in _SUITES:
            name = child.get("name", "")
            seen += _walk(child, path if _DEFAULT_NAME.fullmatch(name) else shared_name(name), cases, root_counts_skips)
        elif child.tag == "testcase":
            case = _case(child, path)
            if child in to_do:
                case = Case(case.name, "skipped", "to do")
            if case.name.endswith(UNNAMED):
                # Jest allows a test with no title, and nothing says that two of them are one test.
                cases.append(case)
            # One test is listed again for each rerun, and for a failed teardown. pytest lists a failed
            # attempt with no outcome, which alone would read as a pass.
            else:
                own[case.name] = worst([own[case.name], case]) if case.name in own else case
            faults = sum(part.tag in _FAULTS or part.tag in _FLAKES for part in child)
            seen["tests"] += 1
            seen["faults"] += max(faults, case.status in _FAULTS.values())
            seen["skipped"] += max(len(child.findall("skipped")), case.status == "skipped")
        elif child.tag in _FAULTS:
            cases.append(Case(whole, "errored", _message(child)))
            seen["faults"] += 1
    cases += own.values()

    # The suite's own counts may tell of cases that it doesn't list.
    faults = max(0, _count(suite, "failures") + _count(suite, "errors") - seen["faults"])
    skips = max(0, _count(suite, "skipped") - seen["skipped"])
    unlisted = max(0, _count(suite, "tests") - seen["tests"])
    if root_counts_skips and "skipped" not in suite.attrib and unlisted > faults:
        # Mocha leaves pending tests out, and counts them as skipped only at the root.
        skips = unlisted - faults
        seen["assumed"] += skips
    check_case_count(len(cases) + faults + skips)
    if unlisted > faults + skips and not _counts_subtests(suite):
        raise cases_missing(_count(suite, "tests"), seen["tests"])
    if skips > unlisted:
        raise UnreadableReport(f"it counts {_count(suite, 'skipped')} skipped cases but marks {seen['skipped']}")
    cases += [Case(whole, "errored", "the suite counts a failure that no case shows")] * faults
    cases += [Case(whole, "skipped", "the suite counts a skipped case that it doesn't list")] * skips
    return seen + Counter(tests=unlisted, faults=faults, skipped=skips)


def _jest_to_dos(suite: Element) -> set[Element]:
    """Jest lists a to-do as a pass that took no time, and leaves it out of its count. A quick pass looks the same."""
    listed = suite.findall("testcase")
    instant = {case for case in listed if case.get("time") == "0" and len(case) == 0}
    return instant if "tests" in suite.attrib and len(listed) - _count(suite, "tests") == len(instant) else set()


def _counts_subtests(suite: Element) -> bool:
    """pytest counts each subtest but lists only its parent. Its suites are known by these attributes."""
    return set(suite.attrib) == _PYTEST_ATTRIBUTES


def _count(suite: Element, attribute: str) -> int:
    return int(suite.get(attribute) or 0)


def _case(element: Element, path: str) -> Case:
    if "name" not in element.attrib:
        return Case(WHOLE_RUN, "errored", "a case has no name, as when a run is interrupted")
    group, title = element.get("classname", ""), element.get("name", "")
    name = "::".join(filter(None, (group if group.strip() else path, title if title.strip() else UNNAMED)))
    if element.find("skipped[@type='todo']") is not None:
        # Node's runner runs a to-do test, and ignores its failure.
        return Case(name, "skipped", "to do")
    outcomes = [Case(name, _OUTCOMES[part.tag], _message(part)) for part in element if part.tag in _OUTCOMES]
    for attribute in ("status", "result"):
        if (word := element.get(attribute, "").lower()) in _STATUS_WORDS:
            outcomes.append(Case(name, _STATUS_WORDS[word], word))
    if outcomes:
        return worst(outcomes)
    if element.get("assertions") == "0":
        return Case(name, "skipped", "asserts nothing")
    return Case(name, "passed", "passed on a rerun" if any(part.tag in _FLAKES for part in element) else "")


def _message(element: Element) -> str:
    return element.get("message") or (element.text or "").strip()


def _suite_name(root: Element) -> str:
    """Returns the name that someone chose, or else one made of the report's suites or test modules."""
    for level in ([root], root.findall("testsuite")):
        names = [name for suite in level if not _DEFAULT_NAME.fullmatch(name := suite.get("name", ""))]
        if names and len(names) == len(level):
            return f"junit:{label_of(names)}"
    modules = {_module(case) for case in root.iter("testcase")} - {""}
    return f"junit:{label_of(modules)}" if modules else "junit"


def _module(case: Element) -> str:
    # pytest reports a module that it could not collect with an empty class name.
    dotted = case.get("name", "") if case.get("classname") == "" else case.get("classname", "")
    return dotted.partition(".Test")[0]
