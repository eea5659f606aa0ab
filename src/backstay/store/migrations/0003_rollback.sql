-- What a parked run goes back to, and the time of the snapshot whose restoring holds a run.
ALTER TABLE runs ADD COLUMN parked_from TEXT;
ALTER TABLE runs ADD COLUMN restored_to {real};
CREATE INDEX runs_continued ON runs (agent) WHERE turn > 0;
-- A rollback looks again, under the lock, at only what was saved since it began.
CREATE INDEX states_by_age ON states (saved_at, agent);

-- The latest rehearsal of a release. Its readers have seen every record written before `read_until`.
CREATE TABLE rehearsals (
    agent {text} NOT NULL,
    release {text} NOT NULL,
    read_until {real} NOT NULL,
    checked_at {real} NOT NULL,
    checks TEXT NOT NULL,
    PRIMARY KEY (agent, release)
);

-- What a release's reader or bridge made of one record. A record that it reads as it stands has no row.
CREATE TABLE readings (
    agent {text} NOT NULL,
    run {text} NOT NULL,
    release {text} NOT NULL,
    kind {text} NOT NULL,
    stamp TEXT NOT NULL,
    verdict TEXT NOT NULL,
    bridge TEXT,
    detail TEXT NOT NULL,
    PRIMARY KEY (agent, run, release, kind)
);

CREATE TABLE bridges (
    agent {text} NOT NULL,
    id {text} NOT NULL,
    number BIGINT NOT NULL,
    target {text} NOT NULL,
    in_use INTEGER NOT NULL,
    body TEXT NOT NULL,
    files TEXT NOT NULL,
    PRIMARY KEY (agent, id)
);

CREATE TABLE snapshots (
    agent {text} NOT NULL,
    id {text} NOT NULL,
    number BIGINT NOT NULL,
    origin TEXT NOT NULL,
    whole INTEGER NOT NULL,
    release TEXT,
    reason TEXT NOT NULL,
    states BIGINT NOT NULL,
    created_at {real} NOT NULL,
    PRIMARY KEY (agent, id)
);

-- A row with no body says that the run had no state.
CREATE TABLE snapshot_states (
    agent {text} NOT NULL,
    run {text} NOT NULL,
    snapshot {text} NOT NULL,
    release {text},
    version BIGINT,
    revision BIGINT,
    saved_at {real},
    unseen TEXT,
    body TEXT,
    PRIMARY KEY (agent, run, snapshot)
);
