-- The latest turn of its run that began while this intent was pending, unknown or not seen to succeed.
ALTER TABLE intents ADD COLUMN carried_to BIGINT;
-- The `begin_call` whose answer first showed this success. That answer may get lost, and be asked for again.
ALTER TABLE intents ADD COLUMN delivered_to {text};
CREATE INDEX intents_by_delivery ON intents (delivered_to) WHERE delivered_to IS NOT NULL;
CREATE INDEX intents_unseen ON intents (run) WHERE was_unknown = 1 AND heard IS NULL;

-- Of an outgoing release: what becomes of its unfinished runs, and since when its workers' leases have all lapsed.
ALTER TABLE releases ADD COLUMN in_flight TEXT;
ALTER TABLE releases ADD COLUMN idle_since {real};

-- Turns that were refused. `came_from` is the release that the run had.
-- `epoch` and `at` are those of the latest.
CREATE TABLE failed_turns (
    agent {text} NOT NULL,
    release {text} NOT NULL,
    run {text} NOT NULL,
    cause {text} NOT NULL,
    came_from {text},
    turns BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    at {real} NOT NULL,
    PRIMARY KEY (agent, release, run, cause)
){clustered};
CREATE INDEX failed_turns_by_epoch ON failed_turns (epoch);

-- What a call takes from budgets while it may stand, and the arguments that they sum. Both are JSON.
ALTER TABLE intents ADD COLUMN charges TEXT;
ALTER TABLE intents ADD COLUMN amounts TEXT;

-- What the policy's budgets count. A counter's name starts with its meter's id.
CREATE TABLE budget_meters (
    agent {text} NOT NULL,
    definition {text} NOT NULL,
    id {text} NOT NULL,
    PRIMARY KEY (agent, id)
);

CREATE TABLE budget_counters (
    agent {text} NOT NULL,
    counter {text} NOT NULL,
    -- In milliseconds. The row with 0 is the counter's total.
    frees_at BIGINT NOT NULL,
    units BIGINT NOT NULL,
    PRIMARY KEY (agent, {counter_key})
){clustered};
{counter_index}

-- Counters that have had no room for a call under the policy in force.
CREATE TABLE budget_exhaustions (
    agent {text} NOT NULL,
    budget INTEGER NOT NULL,
    scope {text} NOT NULL,
    announced_at {real} NOT NULL,
    last_at {real} NOT NULL,
    calls BIGINT NOT NULL,
    needed BIGINT NOT NULL,
    rollback_of TEXT,
    halt_reason TEXT,
    PRIMARY KEY (agent, budget, scope)
){clustered};
CREATE INDEX budget_rollbacks ON budget_exhaustions (rollback_of) WHERE rollback_of IS NOT NULL;

-- For `begin_call`, whose every call may be a turn of its own: the run's first turn since its calls last paused.
ALTER TABLE runs ADD COLUMN first_turn BIGINT;

-- The last turn of the run whose records `ledger prune` may have removed.
ALTER TABLE runs ADD COLUMN pruned_turn BIGINT;

-- The hashes of pruned events, which the ledger's head still covers.
CREATE TABLE pruned_events (
    id BIGINT NOT NULL,
    agent {text} NOT NULL,
    hash {bytes} NOT NULL,
    PRIMARY KEY (id)
){clustered};

-- Not null while health has yet to count a change to the run: a JSON array and a comma for each turn that has ended,
-- and a space for any other change.
ALTER TABLE runs ADD COLUMN uncounted TEXT DEFAULT '';
CREATE INDEX runs_uncounted ON runs (agent) WHERE uncounted IS NOT NULL;

-- What has been counted of a run under a release, so that a later change can replace its part of the totals.
CREATE TABLE run_health (
    agent {text} NOT NULL,
    run {text} NOT NULL,
    release {text} NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (agent, run, release)
){clustered};

-- Sums by name, for a slice of time: of the runs that came to a release at an epoch or, with epoch 0, of its calls.
CREATE TABLE health_totals (
    agent {text} NOT NULL,
    at BIGINT NOT NULL,
    release {text} NOT NULL,
    epoch BIGINT NOT NULL,
    counts TEXT NOT NULL,
    PRIMARY KEY (agent, at, release, epoch)
);

CREATE TABLE health_progress (
    agent {text} PRIMARY KEY,
    version BIGINT NOT NULL,
    last_event BIGINT NOT NULL,
    counted_at {real} NOT NULL,
    is_behind INTEGER NOT NULL
);

CREATE INDEX runs_by_tenant ON runs (tenant) WHERE tenant IS NOT NULL;

-- The SHA-256 of a random name in a cookie. Signing out ends every session that has the same one.
ALTER TABLE console_sessions ADD COLUMN browser {text};

-- Forms that the console has taken up, so that one which is sent twice is carried out once. The answer is empty until
-- then.
CREATE TABLE console_forms (
    digest {text} PRIMARY KEY,
    answer TEXT NOT NULL,
    expires_at {real} NOT NULL
);

-- The same rows as before. For a list of more than two values, SQLite builds a temporary index at every write.
DROP INDEX intents_open;
CREATE INDEX intents_open ON intents (agent, run)
    WHERE outcome IN ('AUTHORIZED', 'AWAITING_APPROVAL') OR outcome IN ('SENDING', 'UNKNOWN');
DROP INDEX intents_not_applied;
CREATE INDEX intents_not_applied ON intents (outcome, agent, id)
    WHERE outcome IN ('FAILED', 'NOT_SENT') OR outcome IN ('STALE', 'BLOCKED');

-- So that the table can forget old requests.
ALTER TABLE repeated_entries ADD COLUMN noted_at {real} NOT NULL DEFAULT 0;
CREATE INDEX repeated_entries_by_age ON repeated_entries (noted_at);

-- A worker of 0.2.0 that is still running knows nothing of budgets. It can't read the agent's row without this column,
-- so it clears no call once the epoch has risen, as it does when a policy is set.
ALTER TABLE agents RENAME COLUMN policy_since TO policy_epoch;
