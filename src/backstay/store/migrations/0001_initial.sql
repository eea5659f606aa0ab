-- Written once for both stores; each dialect fills in the names in braces. Times are seconds on the store's clock.

CREATE TABLE agents (
    agent {text} PRIMARY KEY,
    epoch BIGINT NOT NULL DEFAULT 0,
    halted TEXT,
    policy {text} NOT NULL DEFAULT 'p0',
    policy_since BIGINT NOT NULL DEFAULT 0,
    head TEXT NOT NULL DEFAULT '',
    -- Never less than the number of queued runs, so they are counted only when the queue may be full.
    queued_at_most BIGINT NOT NULL DEFAULT 0,
    -- Until then no state is saved and no work queued, so that a rollback's check can catch up with the workers.
    saves_wait_until {real} NOT NULL DEFAULT 0
){clustered};

CREATE TABLE releases (
    agent {text} NOT NULL,
    id {text} NOT NULL,
    number BIGINT NOT NULL,
    digest {text} NOT NULL,
    parent TEXT,
    creator TEXT NOT NULL,
    reason TEXT NOT NULL,
    created_at {real} NOT NULL,
    manifest_version INTEGER NOT NULL,
    stage {text} NOT NULL DEFAULT 'candidate',
    live_since BIGINT,
    activated_at_epoch BIGINT,
    revoked INTEGER NOT NULL DEFAULT 0,
    drain_until {real},
    scope TEXT,
    spec TEXT NOT NULL,
    PRIMARY KEY (agent, id),
    UNIQUE (agent, digest)
);

CREATE TABLE blobs (
    agent {text} NOT NULL,
    digest {text} NOT NULL,
    content {bytes} NOT NULL,
    PRIMARY KEY (agent, digest)
);

CREATE TABLE policies (
    agent {text} NOT NULL,
    id {text} NOT NULL,
    digest {text} NOT NULL,
    creator TEXT NOT NULL,
    created_at {real} NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (agent, id),
    UNIQUE (agent, digest)
);

CREATE TABLE evidence (
    id {serial},
    agent {text} NOT NULL,
    digest {text} NOT NULL,
    kind {text} NOT NULL,
    name {text} NOT NULL,
    actor TEXT NOT NULL,
    created_at {real} NOT NULL,
    summary TEXT NOT NULL,
    detail TEXT NOT NULL
);
CREATE INDEX evidence_by_digest ON evidence (agent, digest, kind, name);

CREATE TABLE drift (
    agent {text} NOT NULL,
    release {text} NOT NULL,
    source {text} NOT NULL,
    detail TEXT NOT NULL,
    created_at {real} NOT NULL,
    PRIMARY KEY (agent, release, source)
);

CREATE TABLE workers (
    agent {text} NOT NULL,
    id {text} NOT NULL,
    name TEXT NOT NULL,
    release {text},
    expires_at {real} NOT NULL,
    attestation TEXT NOT NULL,
    PRIMARY KEY (agent, id)
);

CREATE TABLE runs (
    agent {text} NOT NULL,
    id {text} NOT NULL,
    tenant {text},
    release {text} NOT NULL,
    status {text} NOT NULL,
    turn BIGINT NOT NULL DEFAULT 0,
    holder TEXT,
    worker {text},
    bound_epoch BIGINT NOT NULL,
    blocked TEXT,
    blocked_by TEXT,
    failed INTEGER NOT NULL DEFAULT 0,
    score {real},
    payload_release {text},
    payload_version BIGINT,
    created_at {real} NOT NULL,
    updated_at {real} NOT NULL,
    -- What a parked run goes back to, and the time of the snapshot whose restoring holds a run.
    parked_from TEXT,
    restored_to {real},
    PRIMARY KEY (agent, id)
){clustered};
CREATE INDEX runs_unfinished ON runs (agent, release, status) WHERE status NOT IN ('FINISHED', 'CANCELLED');
CREATE INDEX runs_blocked ON runs (agent) WHERE blocked IS NOT NULL;
CREATE INDEX runs_by_age ON runs (created_at);
CREATE INDEX runs_continued ON runs (agent) WHERE turn > 0;

-- Apart from runs, whose rows every call reads.
CREATE TABLE payloads (
    agent {text} NOT NULL,
    run {text} NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (agent, run)
);

CREATE TABLE states (
    agent {text} NOT NULL,
    run {text} NOT NULL,
    release {text} NOT NULL,
    version BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    saved_at {real} NOT NULL,
    unseen TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (agent, run)
);
-- A rollback looks again, under the lock, at only what was saved since it began.
CREATE INDEX states_by_age ON states (saved_at, agent);

-- Where each intent stands now. Its arguments, receipts and history are in events.
CREATE TABLE intents (
    agent {text} NOT NULL,
    id {text} NOT NULL,
    run {text},
    tenant {text},
    turn BIGINT NOT NULL,
    slot {text},
    hold {text},
    digest TEXT NOT NULL,
    keyed INTEGER NOT NULL,
    is_write INTEGER NOT NULL,
    tool {text} NOT NULL,
    release {text} NOT NULL,
    policy {text} NOT NULL,
    epoch BIGINT NOT NULL,
    outcome {text} NOT NULL,
    head TEXT NOT NULL,
    token TEXT NOT NULL,
    worker {text},
    idempotency_key TEXT NOT NULL,
    checkpoint BIGINT NOT NULL,
    attempts INTEGER NOT NULL,
    timeout {real} NOT NULL,
    created_at {real} NOT NULL,
    first_sent_at {real} NOT NULL,
    deadline {real} NOT NULL,
    returned_at {real},
    approval TEXT,
    approver TEXT,
    compensates {text},
    compensated_by {text},
    was_unknown INTEGER NOT NULL DEFAULT 0,
    holds_only_equal INTEGER NOT NULL DEFAULT 0,
    conflict INTEGER NOT NULL DEFAULT 0,
    -- Whether the MCP gateway's client got the answer. With no value it did, unless the write was once unknown.
    heard INTEGER,
    -- Attempts that had not returned when the effect was resent: a JSON object of their tokens and workers.
    overtaken TEXT,
    resend_refused INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (agent, id)
){clustered};
-- No full index but the primary key starts with the agent, or PostgreSQL may look a row up through the wrong one.
CREATE UNIQUE INDEX intents_by_request ON intents (run, agent, turn, slot);
CREATE UNIQUE INDEX intents_by_hold ON intents (hold, agent) WHERE hold IS NOT NULL;
CREATE INDEX intents_by_release ON intents (release, agent, id);
CREATE INDEX intents_open ON intents (agent, run)
    WHERE outcome IN ('AUTHORIZED', 'AWAITING_APPROVAL', 'SENDING', 'UNKNOWN');
CREATE INDEX intents_once_unknown ON intents (agent, run) WHERE was_unknown = 1;
CREATE INDEX intents_in_conflict ON intents (agent) WHERE conflict = 1;
CREATE INDEX intents_maybe_owed ON intents (digest) WHERE was_unknown = 1 OR heard = 0 OR approval IS NOT NULL;
-- For a large ledger. An ordinary write touches only the first, whose `> 0` keeps other queries off it.
CREATE INDEX intents_by_tool ON intents (release, tool, agent, id) WHERE is_write > 0;
CREATE INDEX intents_not_applied ON intents (outcome, agent, id)
    WHERE outcome IN ('FAILED', 'NOT_SENT', 'STALE', 'BLOCKED');
CREATE INDEX intents_in_undoing ON intents (agent) WHERE compensates IS NOT NULL OR compensated_by IS NOT NULL;

CREATE TABLE events (
    id {serial},
    agent {text} NOT NULL,
    subject {text} NOT NULL,
    kind {text} NOT NULL,
    at BIGINT NOT NULL,
    actor TEXT NOT NULL,
    facts TEXT NOT NULL,
    hash TEXT NOT NULL,
    -- Erasing replaces the salt and the payload with the seal that they made.
    seal TEXT,
    salt TEXT,
    payload TEXT
);
CREATE INDEX events_by_subject ON events (subject);

-- Holders that had to ask twice to enter a run. The first request may still arrive, and must then change nothing.
CREATE TABLE repeated_entries (
    agent {text} NOT NULL,
    holder {text} NOT NULL,
    PRIMARY KEY (agent, holder)
){clustered};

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

-- Effects that were handed to their owner. The notes that close them are in the effects' own events.
CREATE TABLE open_items (
    agent {text} NOT NULL,
    effect {text} NOT NULL,
    owner {text},
    status {text} NOT NULL,
    PRIMARY KEY (agent, effect)
){clustered};

-- What a chat's model had seen, for frameworks whose history has no room to say so.
CREATE TABLE chat_marks (
    agent {text} NOT NULL,
    run {text} NOT NULL,
    mark TEXT NOT NULL,
    PRIMARY KEY (agent, run)
);

CREATE TABLE tokens (
    id {text} PRIMARY KEY,
    -- The SHA-256 of the secret, which is 256 random bits and so needs no slow hash.
    digest {text} NOT NULL UNIQUE,
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    -- Names apart by spaces, or NULL for every agent.
    agents TEXT,
    creator TEXT NOT NULL,
    created_at {real} NOT NULL,
    expires_at {real},
    revoked_at {real}
);

-- How far each webhook has got through an agent's ledger, and which replica delivers it for now.
CREATE TABLE webhook_cursors (
    agent {text} NOT NULL,
    endpoint {text} NOT NULL,
    delivered BIGINT NOT NULL,
    replica TEXT NOT NULL,
    held_until {real} NOT NULL,
    PRIMARY KEY (agent, endpoint)
);

-- Sign-in links that have not been used yet. Like sessions, they are stored as the SHA-256 of their secret.
CREATE TABLE console_links (
    digest {text} PRIMARY KEY,
    actor TEXT NOT NULL,
    expires_at {real} NOT NULL
);

CREATE TABLE console_sessions (
    digest {text} PRIMARY KEY,
    token {text} NOT NULL,
    -- 1 if a link made the token for this session alone.
    owns_token INTEGER NOT NULL,
    expires_at {real} NOT NULL
);

-- The latest compensation that the console began for a release or an effect, so that any replica can show or stop it.
CREATE TABLE console_jobs (
    agent {text} NOT NULL,
    subject {text} NOT NULL,
    id {text} NOT NULL,
    actor TEXT NOT NULL,
    state TEXT NOT NULL,
    problem TEXT,
    held_until {real} NOT NULL,
    PRIMARY KEY (agent, subject)
);

-- Agents that were restored from a backup, until an operator accepts what the store has forgotten.
CREATE TABLE restores (
    agent {text} PRIMARY KEY,
    remembers_until {real} NOT NULL
);

-- Tokens that only a restore has revoked. An operator may trust them again.
CREATE TABLE suspended_tokens (
    id {text} PRIMARY KEY
);
