"""The public surface changes only on purpose, and still has what 0.2.0 offered."""

import re
import subprocess
import sys
from pathlib import Path

from tests.promises import surface

HERE = Path(__file__).parent

# What 0.2.0 offered and today's version doesn't: a route, or one key of a route. The changelog must name each.
BREAKS = {
    "asked_approval": ["outcomes"],
    "clear": ["doubts", "firm_doubts"],
    "find_owed": None,
    "follow_release": ["on_the_wire"],
    "gateway_standing": ["halted", "policy"],
    "note_delivery": ["delivered", "intent_id", "message", "run", "turn"],
    "note_heard": None,
    "set_policy": ["unmatched"],
}


def recorded(path="surface.txt"):
    return surface.read((HERE / path).read_text("utf-8"))


def facts(words_by_place):
    return {f"{place}: {word}" for place, words in words_by_place.items() for word in ("", *words)}


def test_the_surface_is_as_recorded():
    # In a process of its own, because other tests define records and patch modules.
    printed = subprocess.check_output([sys.executable, "-m", surface.__name__], cwd=HERE.parents[1], encoding="utf-8")
    now, before = facts(surface.read(printed)), facts(recorded())
    changes = [f"gone: {fact}" for fact in sorted(before - now)] + [f"new: {fact}" for fact in sorted(now - before)]
    assert not changes, "\n".join([*changes[:40], "", surface.__doc__])


def parse(words):
    """Each word without its choices and its `!`, with those two beside it."""
    parts = (re.fullmatch(r"(.*?)(?:\((.*)\))?(=.*?)?(!?)", word).groups("") for word in words)
    return {name + default: (set(choices.split("|")), bool(required)) for name, choices, default, required in parts}


def breaks(old, new):
    """Yields each place and word that a program for `old` could stumble on. More choices or options break nothing."""
    for place, words in old.items():
        if place not in new:
            yield place, None
            continue
        before, now = parse(words), parse(new[place])
        yield from ((place, name) for name, (choices, _) in before.items() if not choices <= now.get(name, [set()])[0])
        yield from ((place, name) for name, (_, needed) in now.items() if needed and not before.get(name, [0, 0])[1])


def test_all_that_0_2_0_offered_is_still_there_but_for_the_listed_breaks():
    found = {}
    for place, word in breaks(recorded("v0_2_0/surface.txt"), recorded()):
        subject = place.split()[1] if place.startswith("http ") else place
        found[subject] = word and sorted([*found.get(subject, ()), word])
    assert found == BREAKS


def test_the_changelog_names_each_break():
    upgrading = (HERE.parents[1] / "CHANGELOG.md").read_text().partition("\n## 0.2.0")[0]
    assert [route for route in BREAKS if not re.search(rf"`{route}`", upgrading)] == []


def test_a_lost_choice_a_new_default_and_a_new_requirement_are_breaks():
    old = {"here": ["mode(a|b)", "size=1", "name", "id!", "kind(x)"], "there": []}
    new = {"here": ["mode(a)", "size=2", "name!", "id", "kind(x|y)", "extra"]}
    assert list(breaks(old, new)) == [("here", "mode"), ("here", "size=1"), ("here", "name"), ("there", None)]
