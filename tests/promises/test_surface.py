"""The public surface changes only on purpose."""

import subprocess
import sys
from pathlib import Path

from tests.promises import surface

HERE = Path(__file__).parent


def facts(words_by_place):
    return {f"{place}: {word}" for place, words in words_by_place.items() for word in ("", *words)}


def test_the_surface_is_as_recorded():
    # In a process of its own, because other tests define records and patch modules.
    printed = subprocess.check_output([sys.executable, "-m", surface.__name__], cwd=HERE.parents[1], encoding="utf-8")
    today, recorded = facts(surface.read(printed)), facts(surface.read((HERE / "surface.txt").read_text("utf-8")))
    changes = [f"gone: {fact}" for fact in sorted(recorded - today)] + [
        f"new: {fact}" for fact in sorted(today - recorded)
    ]
    assert not changes, "\n".join([*changes[:40], "", surface.__doc__])
