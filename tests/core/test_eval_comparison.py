from backstay.core.evidence import Case, CaseChange, compare


def test_compare_sorts_cases_by_how_they_changed():
    before = [Case(name, "passed") for name in ("same", "broke", "muted", "gone")]
    before += [Case("mended", "errored", "crash"), Case("still", "failed")]
    after = [Case("same", "passed"), Case("broke", "failed", "why"), Case("muted", "skipped")]
    after += [Case("mended", "passed"), Case("still", "errored"), Case("new", "failed")]
    found = compare(before, after)
    assert found.regressed == [
        CaseChange("broke", "passed", "failed", "why"),
        CaseChange("muted", "passed", "skipped", ""),
    ]
    assert found.fixed == [CaseChange("mended", "errored", "passed", "crash")]
    assert (found.missing, found.added) == ([Case("gone", "passed")], [Case("new", "failed")])


def test_a_repeated_name_does_not_hide_its_failure():
    assert compare([Case("a", "passed")], [Case("a", "failed"), Case("a", "passed")]).regressed
