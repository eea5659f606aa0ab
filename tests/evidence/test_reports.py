import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from backstay.core.errors import InvalidInput
from backstay.core.evidence import Tally
from backstay.evidence.reports import read_report

if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile

SAMPLES = Path(__file__).parents[3] / "shared/data/eval-reports"


@pytest.fixture
def read(tmp_path):
    def read(content):
        content = json.dumps(content) if isinstance(content, dict) else content
        path = tmp_path / "report.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_report(path)

    return read


def statuses(report):
    return {case.name: case.status for case in report.cases}


def archive(members, compression=zipfile.ZIP_ZSTANDARD):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as file:
        for name, content in members.items():
            file.writestr(name, content if isinstance(content, bytes) else json.dumps(content))
    return buffer.getvalue()


def plain(*names):
    return {"suite": "s", "cases": [{"name": name, "status": "passed"} for name in names]}


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs reports written by the real tools")
@pytest.mark.parametrize(
    ("name", "tally"),
    [
        ("promptfoo.json", Tally(1, 1, 1, 1)),
        ("inspect.json", Tally(1, 1, 1, 0)),
        ("inspect.eval", Tally(1, 1, 1, 0)),
        ("pytest-junit.xml", Tally(1, 2, 1, 2)),
        ("pydantic-evals.json", Tally(1, 1, 2, 0)),
    ],
)
def test_real_reports_are_read_whole_and_refused_when_cut(name, tally, read):
    data = (SAMPLES / name).read_bytes().rstrip()
    report = read(data)
    assert (report.tally(), report.release_digest) == (tally, "sha256:aaaa")
    for length in range(0, len(data), len(data) // 20):
        with pytest.raises(InvalidInput, match=r"report\.dat"):
            read(data[:length])


def test_real_pytest_subtests_teardowns_and_interrupts(tmp_path):
    (tmp_path / "test_agent.py").write_text(
        "import pytest\n"
        "def test_many(subtests):\n"
        "    for i in range(5):\n"
        "        with subtests.test(i=i): assert i < 5\n"
        "@pytest.fixture\n"
        "def leak():\n"
        "    yield\n"
        "    raise OSError\n"
        "def test_leak(leak): assert 0\n"
        "def test_stop(): raise KeyboardInterrupt\n"
    )
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--junitxml=out.xml"]
    subprocess.run(command, cwd=tmp_path, capture_output=True)
    report = read_report(tmp_path / "out.xml")
    assert report.suite == "junit:test_agent"
    assert statuses(report) == {
        "test_agent::test_many": "passed",
        "test_agent::test_leak": "errored",
        "(whole run)": "errored",
    }


@pytest.mark.parametrize(
    ("counts", "body", "tally"),
    [
        ("", "", Tally()),
        ("", '<testcase name="a" assertions="0"/><testcase name="b" status="notrun"/>', Tally(skipped=2)),
        ("", '<testcase name="a"/><testcase name="a"><failure/></testcase>', Tally(failed=1)),
        ('failures="1"', '<testcase name="a"><flakyFailure/></testcase>', Tally(passed=1)),
        ("", '<testcase name="a"><failure/><rerunFailure/></testcase>', Tally(failed=1)),
        ('errors="1"', '<testcase name="a"/><error message="setup"/>', Tally(passed=1, errored=1)),
        ('tests="1" failures="1"', '<testcase name="a"/>', Tally(passed=1, errored=1)),
        ('tests="2" skipped="1"', '<testcase name="a"/>', Tally(passed=1, skipped=1)),
        ('tests="2"', '<testcase classname="a" name=""/><testcase classname="a" name=""/>', Tally(passed=2)),
        ("", '<testcase classname=" " name=" "/><testcase name=""><failure/></testcase>', Tally(passed=1, failed=1)),
        ('tests="1"', '<testcase name="a" time="1"/><testcase name="to do" time="0"/>', Tally(passed=1, skipped=1)),
        ('failures="1"', '<testcase name="a"><skipped type="todo"/><failure/></testcase>', Tally(skipped=1)),
        (
            'tests="2" failures="1"',
            '<testsuite name="x"><testcase name="a"/><testsuite name="y" failures="1">'
            '<testcase name="a"><failure/></testcase></testsuite></testsuite>',
            Tally(passed=1, failed=1),
        ),
    ],
)
def test_junit_dialects(read, counts, body, tally):
    assert read(f'<testsuites {counts}><testsuite name="s" {counts}>{body}</testsuite></testsuites>').tally() == tally


def test_mochas_pending_tests_are_skipped_if_the_root_counts_them(read):
    report = '<testsuites tests="3" skipped="{}"><testsuite tests="3"><testcase name="a"/></testsuite></testsuites>'
    assert read(report.format(2)).tally() == Tally(passed=1, skipped=2)
    with pytest.raises(InvalidInput, match="counts 3 cases but holds 1"):
        read(report.format(1))


def test_a_detail_loses_its_colours(read):
    report = read({"suite": "s", "cases": [{"name": "a", "status": "failed", "detail": "\x1b[31mtwice\x1b[39m"}]})
    assert report.cases[0].detail == "twice"


def test_junit_suites_with_the_runners_default_name_are_told_apart(read):
    def suite(name, *classes):
        cases = "".join(f'<testcase classname="{c}" name="t{i}"/>' for i, c in enumerate(classes))
        return read(f'<testsuites name="pytest tests"><testsuite name="{name}">{cases}</testsuite></testsuites>').suite

    assert suite("pytest", "a", "b") == suite("pytest", "b.TestNew", "a", "a") == "junit:a,b"
    assert suite("pytest", "a", "c") == "junit:a,c"
    assert suite("safety", "a") == "junit:safety"


def promptfoo_result(test=0, column=0, provider="p", assertions=({"type": "contains"},), **fields):
    return {
        "success": True,
        "testIdx": test,
        "promptIdx": column,
        "provider": {"id": provider},
        "testCase": {"description": f"t{test}", "assert": assertions},
    } | fields


def test_promptfoo_passes_only_what_could_have_failed(read):
    broken = {"componentResults": [{"metadata": {"graderError": True}}]}
    results = [
        promptfoo_result(0, assertions=[{"type": "assert-set", "assert": [{"type": "equals"}]}]),
        promptfoo_result(1, assertions=[]),
        promptfoo_result(2, assertions=[{"type": "cost", "weight": 0}, {"type": "assert-set", "assert": []}]),
        promptfoo_result(3, gradingResult=broken),
        promptfoo_result(4, success=False, error="timeout"),
        promptfoo_result(5, success=False, error="no", failureReason=1),
    ]
    report = read({"results": {"results": results}})
    assert list(statuses(report).values()) == ["passed", "skipped", "skipped", "errored", "errored", "failed"]


def test_promptfoo_names_each_provider_and_prompt(read):
    results = [promptfoo_result(0, column, provider) for column, provider in enumerate("aabb")]
    report = read({"results": {"results": results[::-1]}, "config": {"description": "smoke"}})
    assert report.suite == "promptfoo:smoke"
    assert list(statuses(report)) == [f"t0 [{p}, prompt {n}]" for p in "ab" for n in (1, 2)]


def inspect_log(*values, status="success", **spec):
    samples = [{"id": i, "scores": {"judge": {"value": value}}} for i, value in enumerate(values, 1)]
    return {"status": status, "eval": {"task": "t", **spec}, "samples": samples}


@pytest.mark.parametrize(
    ("status", "values"),
    [
        ("passed", ["C", 1, True, "Yes", "1.0", {"a": "C", "b": 1}, [1, 1]]),
        ("failed", ["I", "P", "N", 0.99, False, {"a": "C", "b": 0}]),
        ("skipped", [float("nan"), None, {}, [1, None]]),
        ("errored", ["great"]),
    ],
)
def test_inspect_scores(read, status, values):
    assert set(statuses(read(inspect_log(*values))).values()) == {status}


def test_inspect_scale_needs_a_pass_score(read):
    with pytest.raises(InvalidInput, match="pass_score"):
        read(inspect_log(1, 4))
    report = read(inspect_log(1, 4, metadata={"pass_score": {"judge": 4}}))
    assert statuses(report) == {"1": "failed", "2": "passed"}


@pytest.mark.parametrize("packed", [False, True])
def test_inspect_partial_run_counts_what_never_ran(read, packed):
    log = inspect_log("C", "C", status="cancelled", dataset={"sample_ids": [1, 2]}, config={"epochs": 2})
    log["samples"][1]["scores"]["second"] = {"value": "I"}
    log["results"] = {"total_samples": 4, "early_stopping": {"early_stops": [{"id": 1, "epoch": 2}]}}
    if packed:
        log = archive({"summaries.json": log.pop("samples"), "header.json": log})
    assert statuses(read(log)) == {
        "1": "passed",
        "2": "failed",
        "1 [epoch 2]": "skipped",
        "2 [epoch 2]": "errored",
        "(whole run)": "errored",
    }


def test_inspect_task_arguments_name_the_suite(read):
    assert read(inspect_log("C", task_args_passed={"level": "hard"})).suite == "inspect:t(level=hard)"


def test_pydantic_evals_scores_count_only_against_a_pass_score(read):
    cases = [{"name": str(value), "assertions": {}, "scores": {"s": {"value": value}}} for value in (0.2, 0.9)]
    report = {"name": "run-7", "dataset_name": "d", "cases": cases}
    assert read(report).tally() == Tally(skipped=2)
    report |= {"experiment_metadata": {"pass_score": 0.8}, "report_evaluator_failures": [{"name": "Curve"}]}
    assert statuses(read(report)) == {"0.2": "failed", "0.9": "passed", "(whole run)": "errored"}
    assert read(report).suite == "pydantic-evals:d"


def test_names_are_unique_and_safe_to_show(read):
    names = list(statuses(read(plain("a", "a #2", "a", "x\x1b[2J\0\ud800\ny"))))
    assert names == ["a", "a #2", "a #3", "x\ufffd[2J\ufffd\ufffd y"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ['<testsuite>\r\n<testcase name="é"/></testsuite>', json.dumps(plain("é"), ensure_ascii=False)]
)
def test_files_as_windows_saves_them(read, text, encoding):
    assert statuses(read(text.encode(encoding))) == {"é": "passed"}


REFUSED = {
    "empty": " \n",
    "not an eval report": '{"name": "package"}',
    "not JUnit": "<html/>",
    "DOCTYPE": '<!DOCTYPE t [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><testsuite name="&b;"/>',
    "limit of 100 levels": "<testsuite>" * 101,
    "nested too deeply": '{"a":' * 200_000,
    "cut off": '<testsuite><testcase name="a"/>',
    "counts 2 cases but holds 1": '<testsuite tests="2"><testcase name="a"/></testsuite>',
    "counts 1 skipped": '<testsuite tests="1" skipped="1"><testcase name="a"/></testsuite>',
    "1,000,000 cases": '<testsuite errors="99999999999"/>',
    "counts 3 cases but holds 0": {"results": {"results": [], "stats": {"failures": 3}}},
    "more than one release_digest": {
        "results": {"results": [promptfoo_result(testCase={"metadata": {"release_digest": "sha256:b"}})]},
        "config": {"tags": {"release_digest": "sha256:a"}},
    },
    "'ok'": {"suite": "s", "cases": [{"name": "a", "status": "ok"}]},
    "unknown field `digest`": plain("a") | {"digest": "sha256:a"},
    "has not finished": inspect_log("C", status="started"),
    "eval-retry": archive({"_journal/start.json": {}}),
    "holds no samples": inspect_log() | {"results": {"total_samples": 2}},
    "not an Inspect log": archive({"a.txt": b"a"}),
    "unpacks to more": archive({"header.json": b" " * (8 << 20)}),
    "not compressed as": archive({"header.json": {}}, zipfile.ZIP_BZIP2),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_file_and_the_cause(read, cause):
    with pytest.raises(InvalidInput, match=r"report\.dat") as refusal:
        read(REFUSED[cause])
    assert cause in str(refusal.value)


def test_missing_and_oversized_files(tmp_path):
    path = tmp_path / "big.json"
    with pytest.raises(InvalidInput, match=r"big\.json: No such file"):
        read_report(path)
    with path.open("wb") as file:
        file.truncate(513 << 20)
    with pytest.raises(InvalidInput, match="512 MiB"):
        read_report(path)
