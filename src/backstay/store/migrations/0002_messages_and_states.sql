-- The turns in which a chat took each message that has an id, so that a redelivery replays them.
-- `message` is a digest of the id.
CREATE TABLE chat_messages (
    agent {text} NOT NULL,
    run {text} NOT NULL,
    message {text} NOT NULL,
    turn BIGINT NOT NULL,
    -- Whether it had come before, in an earlier turn or in this one.
    again INTEGER NOT NULL,
    PRIMARY KEY (agent, run, message, turn)
){clustered};

-- With the agent in it, PostgreSQL could plan to find a run's state by reading the whole of this index.
DROP INDEX states_by_age;
CREATE INDEX states_by_age ON states (saved_at);
