"""Sets of changes, some of which need others: counting them, and searching them for a regression.

A set of changes is an integer whose bit `i` says that change `i` is made. It is closed if it has all that its
changes need, and only a closed set can work.
"""

from collections.abc import Generator, Iterable, Iterator
from functools import reduce
from operator import or_

_MOST_COUNTING_STEPS = 100_000

CauseSearch = Generator[int, bool, int]
"""Yields a set to try, is sent whether it fails, and returns the set that it found."""


def as_bits(chosen: Iterable[str], every: list[str]) -> int:
    """Those of `every` change that are chosen."""
    names = set(chosen)
    return sum(1 << index for index, name in enumerate(every) if name in names)


def members(changes: int) -> Iterator[int]:
    while changes:
        lowest = changes & -changes
        yield lowest.bit_length() - 1
        changes ^= lowest


class _TooTangled(Exception):
    pass


class Changes:
    def __init__(self, count: int, needs: Iterable[tuple[int, int]]) -> None:
        """Each of `needs` is two sets: any change of the first needs every change of the second."""
        self.all = (1 << count) - 1
        self._needs = [1 << index for index in range(count)]
        for dependants, needed in needs:
            for index in members(dependants):
                self._needs[index] |= needed
        for via in range(count):
            if (further := self._needs[via]) != 1 << via:
                self._needs = [found | further if found >> via & 1 else found for found in self._needs]
        self._needed_by = [0] * count
        for index, needed in enumerate(self._needs):
            for other in members(needed):
                self._needed_by[other] |= 1 << index

    def without(self, changes: int) -> int:
        """The largest closed set that has none of these."""
        return self.all & ~reduce(or_, (self._needed_by[index] for index in members(changes)), 0)

    def count_closed(self) -> int | None:
        """Without listing them. None if the needs are too tangled to count quickly."""
        self._steps = 0
        try:
            return self._count(self.all)
        except (_TooTangled, RecursionError):
            return None

    def _count(self, undecided: int) -> int:
        total = 1
        while undecided:
            group = self._group(undecided)
            pivot = max(members(group), key=lambda index: (self._related(index) & group).bit_count())
            total *= self._count(group & ~self._needs[pivot]) + self._count(group & ~self._needed_by[pivot])
            undecided &= ~group
        return total

    def _related(self, index: int) -> int:
        return self._needs[index] | self._needed_by[index]

    def _group(self, among: int) -> int:
        """The first of these changes, and those that needs connect it to."""
        group = added = among & -among
        while added:
            added = reduce(or_, map(self._related, members(added))) & among & ~group
            group |= added
        self._steps += group.bit_count()
        if self._steps > _MOST_COUNTING_STEPS:
            raise _TooTangled
        return group

    def find_cause(self, within: int | None = None) -> CauseSearch:
        """A smallest closed set that fails, given that no changes pass and that all of them, or `within`, fail.

        It assumes that adding changes to a set that fails doesn't mend it. It may yield a set twice.
        """
        failing = self.all if within is None else within
        cause = blamed = yield from self._minimal(failing)
        # A smaller cause would be missed if this one merely came first.
        while cause.bit_count() > 1 and (rest := failing & self.without(blamed)) and (yield rest):
            other = yield from self._minimal(rest)
            cause, blamed = min(cause, other, key=int.bit_count), blamed | other
        return cause

    def _minimal(self, failing: int) -> CauseSearch:
        """Halves an order of the changes to find the last one that the failure needs, then does it again."""
        order = sorted({self._needs[index] for index in members(failing)}, key=lambda unit: (unit.bit_count(), unit))
        cause = 0
        while True:
            passes_with, fails_with = 0, len(order)
            while fails_with - passes_with > 1:
                middle = (passes_with + fails_with) // 2
                if (yield reduce(or_, order[:middle], cause)):
                    fails_with = middle
                else:
                    passes_with = middle
            cause |= order[fails_with - 1]
            order = [unit for unit in order[: fails_with - 1] if unit & ~cause]
            if not order or (yield cause):
                return cause
