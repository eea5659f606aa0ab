"""The bound on one comparison's work. It counts steps, so an answer never depends on the machine's load."""


class Undecided(Exception):
    """The comparison can't go on. The message completes "Undecided, because ..."."""


class StepBudget:
    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int = 1) -> None:
        self._left -= steps
        if self._left < 0:
            raise Undecided("the comparison reached its step limit")
