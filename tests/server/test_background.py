import threading

import pytest

from backstay.server.background import Background, BackgroundTask
from backstay.server.monitoring import Metrics


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_a_slow_agent_delays_no_other_and_is_not_stepped_twice_at_once(server, monkeypatch):
    monkeypatch.setattr("backstay.server.background._TURN_SECONDS", 0.01)
    for agent in ("quick", "slow"):
        server.token("viewer", agent)
    steps, three_rounds, release = [], threading.Event(), threading.Event()

    def step(context, _):
        steps.append(context.agent)
        if context.agent == "slow":
            release.wait(60)
        elif steps.count("quick") >= 3:
            three_rounds.set()

    with Background(server.server.access, Metrics(), [BackgroundTask("watch", 0.01, step)]):
        try:
            assert three_rounds.wait(30)
            assert steps.count("slow") == 1
        finally:
            release.set()
