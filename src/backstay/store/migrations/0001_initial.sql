-- Written once for both stores; each dialect fills in the names in braces. Times are seconds on the store's clock.

CREATE TABLE agents (
    agent {text} PRIMARY KEY,
    epoch BIGINT NOT NULL DEFAULT 0,
    halted TEXT,
    policy {text} NOT NULL DEFAULT 'p0',
    policy_since BIGINT NOT NULL DEFAULT 0,
    head TEXT NOT NULL DEFAULT '',
    -- Never less than the number of queued runs, so they are counted only when the queue may be full.
    queued_at_most BIGINT NOT NULL DEFAULT 0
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
    PRIMARY KEY (agent, id)
){clustered};
CREATE INDEX runs_unfinished ON runs (agent, release, status) WHERE status NOT IN ('FINISHED', 'CANCELLED');
CREATE INDEX runs_blocked ON runs (agent) WHERE blocked IS NOT NULL;
CREATE INDEX runs_by_age ON runs (created_at);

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
