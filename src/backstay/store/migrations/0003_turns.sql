-- The latest turn of its run that began while this intent was pending, unknown or not seen to succeed.
ALTER TABLE intents ADD COLUMN carried_to BIGINT;
-- The `begin_call` whose answer first showed this success. That answer may get lost, and be asked for again.
ALTER TABLE intents ADD COLUMN delivered_to {text};
CREATE INDEX intents_by_delivery ON intents (delivered_to) WHERE delivered_to IS NOT NULL;
CREATE INDEX intents_unseen ON intents (run) WHERE was_unknown = 1 AND heard IS NULL;

-- Of an outgoing release: what becomes of its unfinished runs, and since when its workers' leases have all lapsed.
ALTER TABLE releases ADD COLUMN in_flight TEXT;
ALTER TABLE releases ADD COLUMN idle_since {real};

-- Turns that were refused, or that raised in a run which then moved to another release. `came_from` is the release
-- that the run had. `epoch` and `at` are those of the latest.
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
