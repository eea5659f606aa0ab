-- Agents that were restored from a backup, until an operator accepts what the store has forgotten.
CREATE TABLE restores (
    agent {text} PRIMARY KEY,
    remembers_until {real} NOT NULL
);

-- Tokens that only a restore has revoked. An operator may trust them again.
CREATE TABLE suspended_tokens (
    id {text} PRIMARY KEY
);
