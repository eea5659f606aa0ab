"""Each kind of fault, a few times, while workers are busy and an operator halts and rolls back."""

import sys
from functools import partial

import pytest

from tests.faults.fleet import Fleet, Tally

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it limits other processes' file sizes")

_BRIEF_LOCK = partial(Fleet.lock, seconds=0.3)
_KILLS = [Fleet.kill] * 6
SETTINGS = {
    "sqlite": (False, "direct", [*_KILLS, Fleet.fill_the_disk, Fleet.pause, _BRIEF_LOCK]),
    "postgres": (True, "direct", [*_KILLS, Fleet.cut, Fleet.stop_postgres, Fleet.pause, _BRIEF_LOCK]),
    "pgbouncer": (True, "pgbouncer", [*_KILLS, Fleet.kill_the_middle]),
    "http": (False, "http", [*_KILLS, Fleet.cut, Fleet.fill_the_disk, Fleet.kill_the_middle]),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_no_fault_repeats_or_loses_an_effect(request, tmp_path, setting):
    on_postgres, route, faults = SETTINGS[setting]
    postgres = request.getfixturevalue("postgres") if on_postgres else None
    with Fleet(tmp_path, postgres, route, cuts=Fleet.cut in faults) as fleet:
        fleet.operate()
        for fault in faults:
            fault(fleet)
            fleet.wait_for_traffic()
        assert fleet.finish() == Tally()


def test_the_count_notices_a_repeat_and_an_effect_that_the_ledger_lacks(tmp_path):
    with Fleet(tmp_path, workers=1) as fleet:
        fleet.provider.requests.append(fleet.provider.requests[0] | {"key": "sent behind its back"})
        assert fleet.finish() == Tally(duplicates=1, missing_from_the_ledger=1)
