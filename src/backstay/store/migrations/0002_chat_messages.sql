-- The turns in which a chat took each message that has an id, so that a redelivery replays them.
-- `message` is a digest of the id.
CREATE TABLE chat_messages (
    agent {text} NOT NULL,
    run {text} NOT NULL,
    message {text} NOT NULL,
    turn BIGINT NOT NULL,
    PRIMARY KEY (agent, run, message, turn)
){clustered};
