"""Finding the smallest set of changes that makes an eval fail."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Literal

import msgspec

from backstay.control.evals import RecordedEval
from backstay.control.known_good import eval_results
from backstay.control.matrix import Pair, pair_of
from backstay.control.releases import compose_release
from backstay.core.canonical import digest_value
from backstay.core.changes import members
from backstay.core.errors import InvalidInput, Refused
from backstay.core.evals import Tally
from backstay.core.mixes import Conflict
from backstay.core.record import Record
from backstay.engine.operations import Backend, Context, Role, operation


class Trial(Record, frozen=True):
    release: str
    changes: list[str]
    """The components that it takes from the bad release."""
    suite: str
    shortfall: str | None
    """None if it passed."""
    source: Literal["ran", "recorded"]


class Start(Record, frozen=True):
    pair: Pair
    recorded: list[Trial]


class Bisection(Record, frozen=True):
    good: str
    bad: str
    components: list[str]
    """All that differ."""
    cause: list[str]
    release: str
    """The good release with only the cause."""
    bound: list[Conflict]
    """Why some parts of the cause could not be tried apart."""
    revert: list[str]
    """The cause, and whatever can't stay without it."""
    runs: int
    trials: list[Trial]


@operation(Role.VIEWER)
def start_bisection(context: Context, good: str, bad: str, command: str, suite: str | None = None) -> Start:
    """What differs, and the results that mixes already have of this command's digest or of this suite."""
    with context.read() as tx:
        pair, stored = pair_of(tx, context.catalog, good, bad)
        thresholds = context.catalog.snapshot(tx).policy.evals
        recorded = [
            Trial(
                release.id,
                _names(pair, changes),
                name,
                msgspec.convert(result.summary, Tally).shortfall(thresholds),
                "recorded",
            )
            for changes, release in stored.items()
            for name, result in eval_results(tx, release.digest).items()
            if name == suite or result.summary.get("command") == command
        ]
    return Start(pair, recorded)


def bisect(
    backend: Backend,
    good: str,
    bad: str,
    command: Sequence[str],
    evaluate: Callable[[str], RecordedEval],
    *,
    suite: str | None = None,
    reuse: bool = True,
) -> Iterator[Trial | Bisection]:
    """Yields each trial, and last the answer. `evaluate` runs the command on a release, as `run_eval` does.

    Each mix that it runs is stored as a candidate with its result, so a search that is stopped loses nothing.
    """
    start = backend.call(start_bisection, good, bad, digest_value([*command, suite]), suite)
    pair = start.pair
    if not pair.components:
        raise InvalidInput(
            f"{pair.first} and {pair.second} are the same release", hint="Give the good one, then the bad."
        )
    changes = pair.changes(pair.components)
    trials = _Trials(backend, pair, start.recorded if reuse else [], evaluate)
    if not (yield from trials.fails(changes.all)):
        raise Refused(
            f"{pair.second} passes this eval, so it shows no regression",
            hint=f"Add a case that {pair.second} gets wrong. If the result is out of date, add --fresh.",
        )
    search = changes.find_cause()
    try:
        candidate = next(search)
        while True:
            candidate = search.send(not trials.is_cleared(candidate) and (yield from trials.fails(candidate)))
    except StopIteration as end:
        cause: int = end.value
    # The good release is run only if nothing else has passed.
    if not trials.is_cleared(0) and (yield from trials.fails(0)):
        raise Refused(
            f"{pair.first} fails this eval too, so no change between them is the cause",
            hint=f"Take an earlier release. If the command is at fault, mend it and run this with --fresh: "
            f"until it passes, {pair.first} is not known-good.",
        )
    bound = [one for one in pair.conflicts if all(side & cause for side in pair.sides(one, pair.components))]
    used = list(trials.used.values())
    yield Bisection(
        pair.first,
        pair.second,
        pair.components,
        _names(pair, cause),
        trials.used[cause].release,
        bound,
        _names(pair, changes.all & ~changes.without(cause)),
        sum(trial.source == "ran" for trial in used),
        used,
    )


class _Trials:
    def __init__(
        self, backend: Backend, pair: Pair, recorded: list[Trial], evaluate: Callable[[str], RecordedEval]
    ) -> None:
        self._backend = backend
        self._pair = pair
        self._evaluate = evaluate
        bits = {name: 1 << index for index, name in enumerate(pair.components)}
        self._known = {sum(bits[name] for name in trial.changes): trial for trial in recorded}
        self.used: dict[int, Trial] = {}

    def is_cleared(self, changes: int) -> bool:
        """Whether a mix with all these changes and more has passed, and this one isn't known to fail."""
        if changes in self._known:
            return False
        return any(trial.shortfall is None and not changes & ~other for other, trial in self._known.items())

    def fails(self, changes: int) -> Generator[Trial, None, bool]:
        if changes not in self._known:
            self._known[changes] = self._run(changes)
        if changes not in self.used:
            self.used[changes] = self._known[changes]
            yield self.used[changes]
        return self.used[changes].shortfall is not None

    def _run(self, changes: int) -> Trial:
        pair, names = self._pair, _names(self._pair, changes)
        reason = f"bisecting {pair.first} and {pair.second}"
        release = self._backend.call(compose_release, pair.first, dict.fromkeys(names, pair.second), reason).id
        result = self._evaluate(release)
        return Trial(release, names, result.suite, result.shortfall, "ran")


def _names(pair: Pair, changes: int) -> list[str]:
    return [pair.components[index] for index in members(changes)]
