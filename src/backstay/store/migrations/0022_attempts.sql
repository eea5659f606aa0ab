-- Attempts that had not returned when the effect was resent: a JSON object of their tokens and workers.
ALTER TABLE intents ADD COLUMN overtaken TEXT;
-- The provider refused the latest resend.
ALTER TABLE intents ADD COLUMN resend_refused INTEGER NOT NULL DEFAULT 0;

-- Holders that had to ask twice to enter a run. The first request may still arrive, and must then change nothing.
CREATE TABLE repeated_entries (
    agent {text} NOT NULL,
    holder {text} NOT NULL,
    PRIMARY KEY (agent, holder)
){clustered};
