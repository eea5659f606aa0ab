"""The console tells the truth during a rollout."""

import pytest

from tests.support.editions import stages, start_rollout


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_a_rollout_is_shown_and_can_be_rolled_back_without_a_refusal(project, visitor):
    start_rollout(project)
    for release in ("r1", "r2"):
        project.cli("release", "label", release, f"image=<agent>:{release}")
    operator = visitor("operator")

    overview = operator.page().text
    assert all(text in overview for text in ("Still serves on 1 worker", "1 of 2 workers on r2", "&lt;agent&gt;:r2"))
    assert "r2 will go on serving on the workers that lack its code" in operator.page("/releases/r1").text
    plain = operator.page("/rollback").text
    assert all(text in plain for text in ("1 worker will <b>refuse every turn</b>", "&lt;agent&gt;:r1"))

    done = operator.submit(operator.page("/rollback?rolling=on"), "confirm", reason="it is slower")

    assert "r2 still sends until its workers are replaced" in done.text
    assert stages(project) == {"r1": "active", "r2": "outgoing"}
