"""Counting and searching sets of changes, against brute force."""

import random
from itertools import combinations

from backstay.core.mixes import Changes


def search(changes, fails):
    tried, steps = set(), changes.find_cause()
    try:
        candidate = next(steps)
        while True:
            tried.add(candidate)
            candidate = steps.send(fails(candidate))
    except StopIteration as end:
        return end.value, tried


def test_the_count_and_the_cause_agree_with_brute_force():
    dice = random.Random(4)
    for _ in range(400):
        count = dice.randint(1, 8)
        needs = [(dice.getrandbits(count) & dice.getrandbits(count), 1 << dice.randrange(count)) for _ in range(3)]
        closed = [s for s in range(1 << count) if not any(s & ones and ~s & needed for ones, needed in needs)]
        culprits = dice.randrange(1, 1 << count)
        changes = Changes(count, needs)

        cause, tried = search(changes, lambda made, culprits=culprits: made & culprits == culprits)

        assert changes.count_closed() == len(closed)
        assert cause == min((s for s in closed if s & culprits == culprits), key=int.bit_count)
        assert tried <= set(closed)


def test_one_change_among_64_takes_seven_runs_and_a_pair_fifteen():
    for size, most in ((1, 7), (2, 15)):
        for places in combinations(range(0, 64, 3), size):
            culprits = sum(1 << place for place in places)
            cause, tried = search(Changes(64, []), lambda made, culprits=culprits: made & culprits == culprits)
            assert cause == culprits
            assert len(tried) <= most


def test_a_single_cause_is_preferred_to_pairs_that_come_first():
    causes = (0b11, 0b1100, 0b100000)
    assert search(Changes(6, []), lambda made: any(made & cause == cause for cause in causes))[0] == 0b100000
