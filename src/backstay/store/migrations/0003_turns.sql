-- The latest turn of its run that began while this intent was pending, unknown or not seen to succeed.
ALTER TABLE intents ADD COLUMN carried_to BIGINT;
