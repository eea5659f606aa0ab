-- For listing and counting a large ledger. An ordinary write touches only the first, whose `> 0` keeps other queries off it.
CREATE INDEX intents_by_tool ON intents (release, tool, agent, id) WHERE is_write > 0;
CREATE INDEX intents_not_applied ON intents (outcome, agent, id)
    WHERE outcome IN ('FAILED', 'NOT_SENT', 'STALE', 'BLOCKED');
CREATE INDEX intents_in_undoing ON intents (agent) WHERE compensates IS NOT NULL OR compensated_by IS NOT NULL;
