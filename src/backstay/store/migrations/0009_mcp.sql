-- Whether the gateway's client got a write's answer. With no value it did, unless the write was once unknown.
ALTER TABLE intents ADD COLUMN heard INTEGER;
CREATE INDEX intents_maybe_owed ON intents (digest) WHERE was_unknown = 1 OR heard = 0 OR approval IS NOT NULL;
