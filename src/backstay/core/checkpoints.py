"""What is written on a model's answer, so that it can be acted on after a pause or a crash."""

from backstay.core.intents import PlannedAt
from backstay.core.record import Count, Record


class StepCheckpoint(Record, frozen=True):
    """When a model was asked, and what it had been shown: its turn's earlier steps, less `unseen`."""

    run: str
    release: str
    epoch: Count
    turn: Count
    step: Count
    unseen: list[str] = []
    """Slots."""

    @property
    def stamp(self) -> PlannedAt:
        return PlannedAt(self.release, self.epoch)


class KeptCheckpoint(Record, frozen=True):
    mark: StepCheckpoint
    anchors: list[str]
    """The mark holds for a history that has an item with one of these ids."""
