-- Effects that were handed to their owner. The notes that close them are in the effects' own events.
CREATE TABLE open_items (
    agent {text} NOT NULL,
    effect {text} NOT NULL,
    owner {text},
    status {text} NOT NULL,
    PRIMARY KEY (agent, effect)
){clustered};
