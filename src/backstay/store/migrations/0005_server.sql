CREATE TABLE tokens (
    id {text} PRIMARY KEY,
    -- The SHA-256 of the secret, which is 256 random bits and so needs no slow hash.
    digest {text} NOT NULL UNIQUE,
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    -- Names apart by spaces, or NULL for every agent.
    agents TEXT,
    creator TEXT NOT NULL,
    created_at {real} NOT NULL,
    expires_at {real},
    revoked_at {real}
);

-- How far each webhook has got through an agent's ledger, and which replica delivers it for now.
CREATE TABLE webhook_cursors (
    agent {text} NOT NULL,
    endpoint {text} NOT NULL,
    delivered BIGINT NOT NULL,
    replica TEXT NOT NULL,
    held_until {real} NOT NULL,
    PRIMARY KEY (agent, endpoint)
);
