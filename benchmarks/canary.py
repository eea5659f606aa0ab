"""Measure the canary test's error rates by seeded simulation, looking after every run.

python benchmarks/canary.py [--trials N] [--only alarms|power|patience|margin]
"""

import argparse
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from backstay.core.sequential import Observed, Verdict, judge

Split = Callable[[int], float]
Score = Callable[[random.Random], float]

SPLITS: dict[str, Split] = {
    "50%": lambda run: 0.5,
    "5%": lambda run: 0.05,
    "5-25-90%": lambda run: 0.05 if run < 600 else 0.25 if run < 1200 else 0.9,
}
SCORES: dict[str, Score | None] = {
    "none": None,
    "thumbs": lambda rng: float(rng.random() < 0.8),
    "graded": lambda rng: rng.betavariate(8, 2),
    "graded-0.1": lambda rng: rng.betavariate(7, 3),
    "steady": lambda rng: 0.9,
    "rare zeros": lambda rng: 0.0 if rng.random() < 0.05 / 0.9 else 0.9,
}


@dataclass(frozen=True)
class Behaviour:
    failed: float
    unknown: float = 0.0
    scores: str = "none"

    def __str__(self) -> str:
        return f"failed {self.failed:.1%}, unknown {self.unknown:.1%}, scores {self.scores}"

    def run(self, seen: Observed, rng: random.Random) -> Observed:
        draw = SCORES[self.scores]
        score = draw(rng) if draw else 0.0
        return Observed(
            seen.runs + 1,
            seen.failed + (rng.random() < self.failed),
            seen.unknown + (rng.random() < self.unknown),
            seen.scores + (draw is not None),
            seen.score_sum + score,
            seen.score_squares + score * score,
        )


def looks(canary: Behaviour, active: Behaviour, split: str, seed: int, runs: int) -> Iterator[tuple[int, Verdict]]:
    """The canary's runs so far and the verdict, after each run of either side."""
    rng = random.Random(f"{canary} {active} {split} {seed}")
    on_canary = on_active = Observed()
    for run in range(runs):
        if rng.random() < SPLITS[split](run):
            on_canary = canary.run(on_canary, rng)
        else:
            on_active = active.run(on_active, rng)
        yield on_canary.runs, judge(on_canary, on_active).verdict


def false_alarms(both: Behaviour, split: str, trials: int, runs: int) -> float:
    """How often equal releases are ever called better or worse, though "no worse" doesn't end the trial."""
    trails = (looks(both, both, split, seed, runs) for seed in range(trials))
    return sum(any(verdict in ("better", "worse") for _, verdict in trail) for trail in trails) / trials


def decisions(canary: Behaviour, active: Behaviour, split: str, trials: int, runs: int) -> list[tuple[int, Verdict]]:
    """Each trial's first verdict that a ramp would act on, with the canary runs that it took."""
    trails = (looks(canary, active, split, seed, runs) for seed in range(trials))
    undecided: tuple[int, Verdict] = (runs, "inconclusive")
    return [next((look for look in trail if look[1] != "inconclusive"), undecided) for trail in trails]


def share(decided: list[tuple[int, Verdict]], *verdicts: Verdict, within: float = float("inf")) -> float:
    return sum(verdict in verdicts and runs <= within for runs, verdict in decided) / len(decided)


def spread(decided: list[tuple[int, Verdict]]) -> str:
    runs = sorted(runs for runs, _ in decided)
    return f"median {runs[len(runs) // 2]}, 90th percentile {runs[len(runs) * 9 // 10]} canary runs"


def alarms(trials: int) -> None:
    print("Equal releases ever called better or worse, in 2,000 runs (at most 5%)")
    for both in (
        Behaviour(0.02, 0.005, "rare zeros"),
        Behaviour(0.1, 0.02, "graded"),
        Behaviour(0.4, 0.2, "thumbs"),
    ):
        for split in SPLITS:
            print(f"  {both}, split {split}: {false_alarms(both, split, trials, 2000):.1%}")


def power(trials: int) -> None:
    print("Called worse within 400 canary runs, before any other verdict, on an even split")
    for canary, active in (
        (Behaviour(0.1), Behaviour(0.02)),
        (Behaviour(1.0), Behaviour(0.02)),
        (Behaviour(0.02, 0.06), Behaviour(0.02, 0.005)),
        (Behaviour(0.02, scores="graded-0.1"), Behaviour(0.02, scores="graded")),
    ):
        decided = decisions(canary, active, "50%", trials, 2000)
        print(f"  {canary} against {active}: {share(decided, 'worse', within=400):.1%}; {spread(decided)}")


def patience(trials: int) -> None:
    print('Runs until equal releases are called "no worse"')
    for both, split in (
        (Behaviour(0.0), "50%"),
        (Behaviour(0.02), "50%"),
        (Behaviour(0.02), "5%"),
        (Behaviour(0.02, 0.005, "graded"), "50%"),
        (Behaviour(0.02, 0.005, "thumbs"), "50%"),
        (Behaviour(0.1), "50%"),
    ):
        decided = decisions(both, both, split, trials, 20_000)
        print(f"  {both}, split {split}: {share(decided, 'no worse'):.1%}; {spread(decided)}")


def margin(trials: int) -> None:
    print("A canary that is worse by just the margin is let through (at most 5%)")
    for canary, active, split in (
        (Behaviour(0.07), Behaviour(0.02), "50%"),
        (Behaviour(0.07), Behaviour(0.02), "5-25-90%"),
        (Behaviour(0.25), Behaviour(0.2), "50%"),
        (Behaviour(0.0, 0.03), Behaviour(0.0), "50%"),
        (Behaviour(0.0, scores="rare zeros"), Behaviour(0.0, scores="steady"), "50%"),
    ):
        decided = decisions(canary, active, split, trials, 4000)
        print(f"  {canary} against {active}, split {split}: {share(decided, 'no worse', 'better'):.1%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (power, patience, margin, alarms)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name](options.trials)
