"""Measure the error rates of health verdicts by seeded simulation, looking after every run.

python benchmarks/canary.py [--trials N] [--only alarms|power|patience|margin|chats|promoted]
"""

import argparse
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

from backstay.control.health.verdicts import LEAST_GAP
from backstay.core.health import Counts, add, contribution
from backstay.core.verdicts import ComparisonSettings, HealthVerdict, judge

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

    def run(self, rng: random.Random) -> Counts:
        draw = SCORES[self.scores]
        scores = {"score": draw(rng)} if draw else {}
        return contribution(
            {"turns": 1, "failed": rng.random() < self.failed, "unknown": rng.random() < self.unknown} | scores
        )


def looks(
    canary: Behaviour, active: Behaviour, split: str, seed: int, runs: int
) -> Iterator[tuple[int, HealthVerdict]]:
    """The canary's runs so far and the verdict, after each run of either side."""
    rng = random.Random(f"{canary} {active} {split} {seed}")
    on_canary: Counts = {}
    on_active: Counts = {}
    for run in range(runs):
        if rng.random() < SPLITS[split](run):
            add(on_canary, canary.run(rng))
        else:
            add(on_active, active.run(rng))
        yield int(on_canary.get("runs", 0)), judge(on_canary, on_active).verdict


def false_alarms(both: Behaviour, split: str, trials: int, runs: int) -> float:
    """How often equal releases are ever called better or worse, though "no worse" doesn't end the trial."""
    trails = (looks(both, both, split, seed, runs) for seed in range(trials))
    return sum(any(verdict in ("better", "worse") for _, verdict in trail) for trail in trails) / trials


def decisions(
    canary: Behaviour, active: Behaviour, split: str, trials: int, runs: int
) -> list[tuple[int, HealthVerdict]]:
    """Each trial's first verdict that a ramp would act on, with the canary runs that it took."""
    trails = (looks(canary, active, split, seed, runs) for seed in range(trials))
    undecided: tuple[int, HealthVerdict] = (runs, "inconclusive")
    return [next((look for look in trail if look[1] != "inconclusive"), undecided) for trail in trails]


def share(decided: list[tuple[int, HealthVerdict]], *verdicts: HealthVerdict, within: float = float("inf")) -> float:
    return sum(verdict in verdicts and runs <= within for runs, verdict in decided) / len(decided)


def spread(decided: list[tuple[int, HealthVerdict]]) -> str:
    runs = sorted(runs for runs, _ in decided)
    return f"median {runs[len(runs) // 2]}, 90th percentile {runs[len(runs) * 9 // 10]} runs of the new release"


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


Call = tuple[str, bool, bool]
"""Its tool, whether it is a write, and whether it failed."""
Chat = tuple[int, list[Call]]
"""Its number of turns, and its calls."""


def support_chats(count: int = 400) -> list[Chat]:
    """Made-up chats of about 7 turns, 6 calls and 1.3 writes. One in eight has all the errors."""
    rng, made = random.Random(0), []
    for _ in range(count):
        tools = rng.choices(["change", "cancel", "transfer", "book", "bags", "voucher"], [8, 7, 6, 3, 2, 1], k=6)
        writes = [(tool, True, False) for tool in tools[: rng.choices(range(7), [24, 46, 18, 4, 4, 3, 1])[0]]]
        errors = [(tools[0], True, True)] * rng.choices(range(5), [88, 7, 2, 2, 1])[0]
        made.append((rng.randint(3, 11), [("look_up", False, False)] * int(rng.expovariate(1 / 4.7)) + errors + writes))
    return made


def as_runs(chats: list[Chat], change: Callable[[Call], list[Call]] = lambda call: [call]) -> list[Counts]:
    """What each chat adds to a release's health, with every measure and rate in play. `change` replaces each call."""
    rng, runs = random.Random(0), []
    for turns, calls in chats:
        tokens = turns * rng.lognormvariate(8, 0.7)
        run: Counts = {"turns": turns, "timed": turns, "seconds": turns * rng.lognormvariate(1, 0.8)}
        run |= {"metered": turns, "priced": turns, "tokens": tokens, "cost": tokens * 3e-6}
        run |= {"failed": rng.random() < 0.01, "unknown": rng.random() < 0.005, "score": rng.betavariate(8, 2)}
        for tool, is_write, has_failed in (new for call in calls for new in change(call)):
            add(run, {"calls": 1, "failed_calls": has_failed, "blocked_calls": has_failed and rng.random() < 0.2})
            if is_write and not has_failed:
                add(run, {"writes": 1, f"writes:{tool}": 1})
                add(run, {"amount:any.cents": rng.lognormvariate(8, 1), "given:any.cents": 1})
        runs.append(contribution(run))
    return runs


def all_failing(call: Call) -> list[Call]:
    return [(call[0], call[1], True)]


def doubled_writes(call: Call) -> list[Call]:
    return [call] * (2 if call[1] and not call[2] else 1)


def ramp(
    canary: list[Counts], active: list[Counts], shares: list[float], seed: int, every: int = 1
) -> tuple[int, HealthVerdict]:
    """Takes a canary through a ramp, judging it after `every` so many runs. Returns its runs, and the last verdict."""
    rng, runs, how = random.Random(seed), 0, ComparisonSettings(steps=len(shares))
    for share in shares:
        new: Counts = {}
        old: Counts = {}
        verdict: HealthVerdict = "inconclusive"
        while verdict == "inconclusive":
            while rng.random() >= share:
                add(old, rng.choice(active))
            runs += 1
            add(new, rng.choice(canary))
            if runs % every == 0:
                verdict = judge(new, old, how).verdict
        if verdict in ("worse", "changed"):
            break
    return runs, verdict


def chats(trials: int) -> None:
    print("Whole ramps on support chats, with every measure and rate, judged after every 5 canary runs")
    made = support_chats()
    usual = as_runs(made)
    for shares in ([0.05, 0.25], [0.1, 0.25, 0.5, 0.75], [0.5]):
        print(f"  ramp {', '.join(f'{each:.0%}' for each in shares)}, 100%")
        for name, canary, within in (
            ("an equal release is stopped", usual, float("inf")),
            ("all calls failing is caught within 40 runs", as_runs(made, all_failing), 40),
            ("doubled writes are caught within 200 runs", as_runs(made, doubled_writes), 200),
        ):
            ended = [ramp(canary, usual, shares, seed, every=5) for seed in range(trials)]
            print(f"    {name}: {share(ended, 'worse', 'changed', within=within):.1%}; {spread(ended)}", flush=True)


def after_promotion(
    new: list[Counts], old: list[Counts], seed: int, *, baseline: int, at_once: int, runs: int = 600, every: int = 10
) -> tuple[int, HealthVerdict]:
    """Judges a newly active release against `baseline` ended runs. Returns its runs until an alarm, and the verdict.

    Runs begin one after another, and about `at_once` are under way. One that fails takes a tenth of the usual time.
    """
    rng = random.Random(seed)
    before, ended = _sum(rng.choices(old, k=baseline)), Counts()
    under_way: list[tuple[float, float, Counts]] = []
    for now in range(1, runs + 1):
        run = rng.choice(new)
        under_way.append((now, at_once * rng.uniform(0.5, 1.5) * (0.1 if run["failed"] else 1), run))
        if now % every:
            continue
        add(ended, _sum(run for began, length, run in under_way if now - began >= length))
        under_way = [each for each in under_way if now - each[0] < each[1]]
        so_far = _sum([ended, *(_part_of(run, (now - began) / length) for began, length, run in under_way)])
        verdict = judge(so_far, before, ComparisonSettings(least_gap=LEAST_GAP, under_way=len(under_way))).verdict
        if verdict in ("worse", "changed"):
            break
    return now, verdict


def _sum(parts: Iterable[Counts]) -> Counts:
    return reduce(add, parts, Counts())


def _part_of(run: Counts, progress: float) -> Counts:
    """What a turn under way adds to health: its first calls. Its writes and its errors come after its reads."""
    calls, writes = run.get("calls", 0), run.get("writes", 0)
    made, errors = int(calls * progress), round(run.get("failed_calls", 0) * calls)
    late = made - (calls - writes - errors)
    done = {"calls": made, "failed_calls": min(late, errors), "writes": late - errors}
    return contribution({name: count for name, count in done.items() if count > 0})


def as_jobs(chats: list[Chat]) -> list[Chat]:
    """The same work, in one long turn each."""
    return [(1, calls) for _, calls in chats]


def promoted(trials: int) -> None:
    print("A newly active release against the one before, in its first 600 runs, judged after every 10")
    made = support_chats()
    for work, baseline, at_once in (
        (made, 50, 0),
        (made, 2000, 0),
        (as_jobs(made), 2000, 30),
        (as_jobs(made), 2000, 200),
    ):
        print(f"  {baseline:,} runs before, and {at_once} turns under way at once")
        usual = as_runs(work)
        for name, new in (
            ("an equal release raises an alarm", usual),
            ("all calls failing is caught", as_runs(work, all_failing)),
            ("doubled writes are caught", as_runs(work, doubled_writes)),
        ):
            ended = [after_promotion(new, usual, seed, baseline=baseline, at_once=at_once) for seed in range(trials)]
            print(f"    {name}: {share(ended, 'worse', 'changed'):.1%}; {spread(ended)}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (power, patience, margin, alarms, chats, promoted)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name](options.trials)
