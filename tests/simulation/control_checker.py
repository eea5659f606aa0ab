"""What operators have put in force, and guarantees 6 and 7. Like the checker, it imports nothing from Backstay."""

from tests.simulation.facts import RELEASES, ROLLING

_TABLES = {
    "releases": "SELECT id, stage, revoked FROM releases ORDER BY id",
    "state": "SELECT run, release, version, body FROM states ORDER BY run",
    "effects": "SELECT id, outcome, compensated_by FROM intents WHERE attempts > 0 ORDER BY id",
    "runs": "SELECT id, release, status FROM runs ORDER BY id",
}
_LEAVES_ALONE = {
    "rollback": ("state", "effects"),
    "restore_state": ("releases", "effects"),
    "compensate": ("releases", "state"),
    "promote": ("state", "effects"),
}
_RECORDS = {"rollback": "rolled_back", "restore_state": "state_restored"}


class ControlChecker:
    def __init__(self, scheduler, sql):
        self._scheduler, self._sql, self._fail = scheduler, sql, scheduler.fail
        self.active = None
        self.live = {}
        """By release, the place in the ledger since which it has been live without a break."""
        self.outgoing = set()
        self._turns = {}
        """By run and unfinished turn, the release of its calls, while that release takes new work."""
        self.revoked = set()
        self.stopped = set()
        """The releases that the latest promotion or rollback took out of service."""
        self.halted = False
        self.policy, self.policy_id, self.policy_since = "open", "p0", 0
        self.changed_by = {}
        self._taking_work = set()
        self._before = None

    def hear(self, place, kind, facts):
        if kind == "rolled_back":
            self._check_rollback(facts)
            self.revoked |= set(self.live)
        if kind in ("promoted", "rolled_back"):
            release = facts["release"]
            self.revoked.discard(release)
            self.stopped = set()
            if facts.get("stage") != "canary":
                self.active = release
                drains = (facts["in_flight"] if kind == "rolled_back" else RELEASES[release].in_flight) == "drain"
                self.outgoing = set(facts.get("outgoing", ())) if facts["reason"] == ROLLING else set()
                self._stop_taking_work(self.live.keys() - {release} - self.outgoing)
                self.stopped = set() if drains else self.live.keys() - {release} - self.outgoing
                self._scheduler.tally[f"rollout: {kind}"] += bool(self.outgoing)
                self.live = {name: since for name, since in self.live.items() if name not in self.stopped}
            self.live.setdefault(release, place)
            self._taking_work.add(release)
            self._scheduler.tally[f"switch: {kind} {facts.get('stage', 'active')}, {facts['in_flight']}"] += 1
        elif kind == "retired":
            self.live.pop(facts["release"], None)
            self._scheduler.tally[f"rollout: ended, {facts['reason'] or 'by hand'}"] += (
                facts["release"] in self.outgoing
            )
            self.outgoing.discard(facts["release"])
            self._stop_taking_work({facts["release"]})
        elif kind == "policy_set":
            self.policy, self.policy_id, self.policy_since = facts["reason"], facts["policy"], place
        elif kind in ("halted", "resumed"):
            self.halted = kind == "halted"

    def _stop_taking_work(self, releases):
        """Their unfinished turns may now be replanned under another release."""
        self._taking_work -= releases
        self._turns = {turn: release for turn, release in self._turns.items() if release not in releases}

    def cleared(self, run, release):
        """Guarantee 1: a turn stays with the release of its first call."""
        self._scheduler.tally["rollout: a call under an outgoing release"] += release in self.outgoing
        [(turn,)] = self._sql("SELECT turn FROM runs WHERE id = :run", run=run)
        if (began := self._turns.get((run, turn), release)) != release:
            self._fail(1, f"turn {turn} of {run} has calls under both {began} and {release}")
        if release in self._taking_work:
            self._turns[run, turn] = release

    def _forget_finished_turns(self):
        """A finished turn that is delivered again is replayed under any release."""
        if len(self._taking_work) > 1:
            for run, turn in self._sql("SELECT id, turn FROM runs WHERE status = 'FINISHED'"):
                self._turns.pop((run, turn), None)

    def _check_rollback(self, facts):
        target, waived = facts["release"], facts["waived"]
        if target != self.active and target not in self.outgoing - self.revoked:
            if not RELEASES[target].evaluated and "eval" not in waived:
                self._fail(6, f"rolled back to {target}, which has no eval, and no waiver is on record")
            if target in self.revoked and "revoked" not in waived:
                self._fail(6, f"rolled back to {target}, which was revoked, and no waiver is on record")
            if self.policy == "narrow":
                self._fail(6, f"rolled back to {target}, which breaks today's policy")
        states = """SELECT r.id, r.release, s.version FROM states s JOIN runs r ON r.id = s.run
            WHERE r.status NOT IN ('FINISHED', 'CANCELLED', 'PARKED')"""
        for run, release, version in self._sql(states):
            moves = release in self.live and release != target and facts["in_flight"] == "replan"
            if moves and version not in RELEASES[target].reads:
                self._fail(6, f"rolled back to {target}, which can't read the state of {run}")

    def handed_state(self, release, version):
        if version not in RELEASES[release].reads:
            self._fail(6, f"{release} was handed state of version {version}")

    def refused(self, command):
        if command == "halt":
            self._fail(6, "halt was refused")
        if self.changed_by[self._scheduler.actor]:
            self._fail(6, f"{command} was refused, and yet changed something")

    def returned(self, command, answer):
        """The ledger, from which all else is judged, agrees with what the operator was told."""
        agrees = {
            "halt": lambda: self.halted,
            "resume": lambda: not self.halted,
            "set_policy": lambda: self.policy_id == answer.id,
            "promote": lambda: answer.release in self.live and (answer.scope or self.active == answer.release),
            "rollback": lambda: self.active == answer.target,
        }
        if self._scheduler.stormy and not agrees.get(command, lambda: True)():
            self._fail(2, f"{command} returned, and the ledger has no record of it")

    def before_commit(self):
        self._before = self._picture() if self._scheduler.actor.command in _LEAVES_ALONE else None

    def after_commit(self, events):
        """`events` are the commit's actors and kinds. What time alone brings about is done by `backstay`."""
        self._forget_finished_turns()
        actor, before, self._before = self._scheduler.actor, self._before, None
        if actor.command is None or any(by == "backstay" for by, _ in events):
            return
        after = before and self._picture()
        if events or before != after:
            self.changed_by[actor] = True
        if before == after:
            return
        for table in _LEAVES_ALONE[actor.command]:
            if before[table] != after[table]:
                self._fail(7, f"{actor.command} changed the {table}")
        record = _RECORDS.get(actor.command)
        if record and not {record, "runs_parked"} & {kind for _, kind in events}:
            self._fail(7, f"{actor.command} left no record of its own")

    def _picture(self):
        return {table: self._sql(statement) for table, statement in _TABLES.items()}
