-- Sign-in links that have not been used yet. Like sessions, they are stored as the SHA-256 of their secret.
CREATE TABLE console_links (
    digest {text} PRIMARY KEY,
    actor TEXT NOT NULL,
    expires_at {real} NOT NULL
);

CREATE TABLE console_sessions (
    digest {text} PRIMARY KEY,
    token {text} NOT NULL,
    -- 1 if a link made the token for this session alone.
    owns_token INTEGER NOT NULL,
    expires_at {real} NOT NULL
);

-- The latest compensation that the console began for a release or an effect, so that any replica can show or stop it.
CREATE TABLE console_jobs (
    agent {text} NOT NULL,
    subject {text} NOT NULL,
    id {text} NOT NULL,
    actor TEXT NOT NULL,
    state TEXT NOT NULL,
    problem TEXT,
    held_until {real} NOT NULL,
    PRIMARY KEY (agent, subject)
);
