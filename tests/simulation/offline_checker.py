"""What guarantees 2 and 8 say of an outage of the store. Like the checker, it imports nothing from Backstay."""

from tests.simulation.facts import OFFLINE_SECONDS


class OfflineChecker:
    def __init__(self, scheduler, control):
        self._scheduler, self._control, self._fail = scheduler, control, scheduler.fail
        self.reads = {}
        """By id, the request of each read that was sent with no clearance in the ledger."""
        self._recorded = set()
        self._live_until = {}
        self._writes = {}

    def before_a_switch(self):
        self._live_until |= dict.fromkeys(self._control.live, self._scheduler.now)

    def read_started(self, request):
        self.reads[request.intent] = request
        self._scheduler.tally["offline: a read"] += 1
        call = request.call
        release = call.tenure.release
        if release not in self._control.live:
            self._scheduler.tally["offline: a read under a superseded release"] += 1
            if (late := call.began - self._live_until[release]) > OFFLINE_SECONDS:
                self._fail(2, f"{request.intent} was sent {late:.1f} s after {release} was superseded")

    def hear(self, subject, kind, facts, payload):
        """Returns whether this event belongs to a read that was made offline."""
        if subject in self._recorded:
            if kind != "settled":
                self._fail(8, f"the offline read {subject} was {kind} after it had been recorded")
            return True
        request = self.reads.get(subject)
        if not (request or facts.get("offline")):
            return False
        self._recorded.add(subject)
        self._scheduler.tally["offline: a read was recorded"] += 1
        if not facts.get("offline") or facts["tool"] != "look":
            self._fail(8, f"{subject} was recorded afterwards, and not as an offline read")
        elif request:
            made = (request.call.tenure.run, request.call.tenure.release, request.call.args)
            if (facts["run"], facts["release"], payload["args"]) != made:
                self._fail(8, f"the offline read {subject} was {made}, and the ledger has {facts}")
        return True

    def unrecorded(self):
        """The reads that a living worker has yet to record."""
        return [one for one, read in self.reads.items() if one not in self._recorded and not read.process.dead]

    def write_cleared(self, tenure, place):
        self._writes.setdefault(tenure.run, []).append((tenure.process, place))
        self._scheduler.tally["offline: a write after joining"] += tenure.began_offline

    def objection_to_joining(self, tenure):
        """A turn that began offline may join only where it would still hold its run, had it entered at once."""
        if self._control.live.get(tenure.release, float("inf")) > tenure.entered_at:
            return f"{tenure.release} was superseded"
        writes = self._writes.get(tenure.run, ())
        if any(process is not tenure.process and at > tenure.entered_at for process, at in writes):
            return "another worker wrote for its run"
        return None
