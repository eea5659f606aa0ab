"""Ordinary tools, under the calls that a real model made: no honest write is held, and none is sent twice."""

from collections import Counter
from itertools import cycle

import pytest

from tests.replay import recordings
from tests.replay.entry_points import ENTRY_POINTS
from tests.replay.provider import RecordedProvider
from tests.replay.styles import STYLES

needs_the_file = pytest.mark.skipif(not recordings.AIRLINE.exists(), reason="the recorded airline chats are not here")
pytestmark = [
    pytest.mark.parametrize("entry_point", ENTRY_POINTS),
    pytest.mark.parametrize(
        ("chats", "styles"),
        [
            pytest.param("shop", list(STYLES), id="shop"),
            *(
                pytest.param("airline", [style], id=f"airline-{style}", marks=[needs_the_file, pytest.mark.soak])
                for style in STYLES
            ),
        ],
    ),
]


@pytest.fixture
def replay(project, monkeypatch, entry_point, styles):
    provider = RecordedProvider()
    monkeypatch.setenv("PROVIDER_URL", provider.url)

    def replay(recording, lose=()):
        provider.to_lose = set(lose)
        model = recordings.Model(provider)
        take_message = ENTRY_POINTS[entry_point](project, recording, model)
        for (chat, turns), style in zip(recording.chats.items(), cycle(styles)):
            monkeypatch.setenv("TOOL_STYLE", style)
            model.new_chat()
            for steps in turns:
                model.new_turn(steps)
                take_message(chat)
        return provider

    yield replay
    provider.close()


def test_every_write_is_sent_and_the_ledger_agrees_with_the_provider(project, replay, chats):
    recording = getattr(recordings, chats)()
    writes = recording.writes()

    provider = replay(recording)

    assert provider.received == Counter(step.id for step in writes)
    assert project.outcomes() == ["FAILED" if step.refused else "SUCCEEDED" for step in writes]


def test_a_write_whose_answer_was_lost_is_not_sent_again_in_any_words(project, replay, chats):
    provider = replay(recording := getattr(recordings, chats)(), lose=recording.answers_to_lose())

    outcomes = Counter(project.outcomes())
    assert provider.lost
    assert set(provider.applied.values()) == {1}
    assert outcomes["UNKNOWN"] == len(provider.lost)
    assert outcomes["SUCCEEDED"] == len(provider.applied) - len(provider.lost)
