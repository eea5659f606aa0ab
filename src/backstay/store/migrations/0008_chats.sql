-- What a chat's model had seen, for frameworks whose history has no room to say so.
CREATE TABLE chat_marks (
    agent {text} NOT NULL,
    run {text} NOT NULL,
    mark TEXT NOT NULL,
    PRIMARY KEY (agent, run)
);
