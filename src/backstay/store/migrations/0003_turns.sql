-- The latest turn of its run that began while this intent was pending, unknown or not seen to succeed.
ALTER TABLE intents ADD COLUMN carried_to BIGINT;
-- The `begin_call` whose answer first showed this success. That answer may get lost, and be asked for again.
ALTER TABLE intents ADD COLUMN delivered_to {text};
CREATE INDEX intents_by_delivery ON intents (delivered_to) WHERE delivered_to IS NOT NULL;
CREATE INDEX intents_unseen ON intents (run) WHERE was_unknown = 1 AND heard IS NULL;
