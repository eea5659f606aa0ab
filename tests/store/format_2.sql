-- A store as format 2 wrote it. Never regenerate it: add a file for each new format.
PRAGMA journal_mode = WAL;
BEGIN TRANSACTION;
CREATE TABLE agents (
    agent TEXT PRIMARY KEY,
    epoch BIGINT NOT NULL DEFAULT 0,
    halted TEXT,
    policy TEXT NOT NULL DEFAULT 'p0',
    policy_since BIGINT NOT NULL DEFAULT 0,
    head TEXT NOT NULL DEFAULT '',
    -- Never less than the number of queued runs, so they are counted only when the queue may be full.
    queued_at_most BIGINT NOT NULL DEFAULT 0,
    -- Until then no state is saved and no work queued, so that a rollback's check can catch up with the workers.
    saves_wait_until REAL NOT NULL DEFAULT 0
) WITHOUT ROWID;
INSERT INTO "agents" VALUES('eval-ops',2,NULL,'p1',2,'82c1d45d64fcb053974b85858292016cf4db0b91cd2e10b4a26a89431440316a',1,0.0);
CREATE TABLE blobs (
    agent TEXT NOT NULL,
    digest TEXT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (agent, digest)
);
INSERT INTO "blobs" VALUES('eval-ops','sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db',X'22222254686520746F6F6C73206F6620746865206167656E7420756E64657220746573742E20456163682070726F6A6563742067657473206120636F70792E2222220A0A696D706F7274206173796E63696F0A696D706F7274206A736F6E0A696D706F7274206F730A696D706F7274207369676E616C0A66726F6D20687474702E636C69656E7420696D706F72742048545450436F6E6E656374696F6E0A0A696D706F7274206261636B737461790A0A0A646566205F706F737428706174682C20626F6479293A0A20202020636F6E6E656374696F6E203D2048545450436F6E6E656374696F6E286F732E656E7669726F6E5B22434C55535445525F55524C225D2E72656D6F76657072656669782822687474703A2F2F22292C2074696D656F75743D3630290A202020207472793A0A20202020202020207472793A0A202020202020202020202020636F6E6E656374696F6E2E636F6E6E65637428290A202020202020202065786365707420436F6E6E656374696F6E526566757365644572726F72206173206572726F723A0A2020202020202020202020207261697365206261636B737461792E4E6F7453656E74282274686520636C757374657220697320646F776E22292066726F6D206572726F720A2020202020202020636F6E6E656374696F6E2E726571756573742822504F5354222C20706174682C206A736F6E2E64756D707328626F647929290A2020202020202020726573706F6E7365203D20636F6E6E656374696F6E2E676574726573706F6E736528290A2020202020202020616E73776572203D206A736F6E2E6C6F616428726573706F6E7365290A2020202066696E616C6C793A0A2020202020202020636F6E6E656374696F6E2E636C6F736528290A20202020696620726573706F6E73652E73746174757320213D203230303A0A20202020202020207261697365206261636B737461792E4661696C656428616E737765725B226572726F72225D290A2020202072657475726E20616E737765720A0A0A646566205F7369676E616C5F73656C665F617428706F696E74293A0A202020206E616D652C205F2C207369676E616C5F6E616D65203D206F732E656E7669726F6E2E67657428224449455F4154222C202222292E706172746974696F6E28223A22290A202020206966206E616D65203D3D20706F696E743A0A20202020202020206F732E6B696C6C286F732E67657470696428292C2067657461747472287369676E616C2C207369676E616C5F6E616D65206F7220225349474B494C4C2229290A0A0A646566206C61756E6368282A2A61726773293A0A202020205F7369676E616C5F73656C665F617428226265666F72655F7265717565737422290A2020202072656365697074203D205F706F737428222F6C61756E6368222C207B226B6579223A206261636B737461792E63757272656E7428292E6964656D706F74656E63795F6B65792C202261726773223A20617267737D290A202020205F7369676E616C5F73656C665F6174282261667465725F7265717565737422290A2020202072657475726E20726563656970740A0A0A6173796E6320646566206C61756E63685F6173796E63282A2A61726773293A0A2020202072657475726E206177616974206173796E63696F2E746F5F746872656164286C61756E63682C202A2A61726773290A0A0A6465662066696E6428656666656374293A0A2020202072656365697074203D205F706F737428222F66696E64222C207B226B6579223A206566666563742E6964656D706F74656E63795F6B65797D290A2020202072657475726E206261636B737461792E466F756E64287265636569707429206966207265636569707420656C7365206261636B737461792E416273656E7428290A0A0A6465662063616E63656C28656666656374293A0A2020202072657475726E205F706F737428222F63616E63656C222C207B226A6F62223A206566666563742E726563656970745B226A6F62225D7D290A');
CREATE TABLE bridges (
    agent TEXT NOT NULL,
    id TEXT NOT NULL,
    number BIGINT NOT NULL,
    target TEXT NOT NULL,
    in_use INTEGER NOT NULL,
    body TEXT NOT NULL,
    files TEXT NOT NULL,
    PRIMARY KEY (agent, id)
);
CREATE TABLE chat_marks (
    agent TEXT NOT NULL,
    run TEXT NOT NULL,
    mark TEXT NOT NULL,
    PRIMARY KEY (agent, run)
);
CREATE TABLE chat_messages (
    agent TEXT NOT NULL,
    run TEXT NOT NULL,
    message TEXT NOT NULL,
    turn BIGINT NOT NULL,
    -- Whether it had come before, in an earlier turn or in this one.
    again INTEGER NOT NULL,
    PRIMARY KEY (agent, run, message, turn)
) WITHOUT ROWID;
INSERT INTO "chat_messages" VALUES('eval-ops','nightly','00000000000000000000000000000000',0,0);
CREATE TABLE console_jobs (
    agent TEXT NOT NULL,
    subject TEXT NOT NULL,
    id TEXT NOT NULL,
    actor TEXT NOT NULL,
    state TEXT NOT NULL,
    problem TEXT,
    held_until REAL NOT NULL,
    PRIMARY KEY (agent, subject)
);
CREATE TABLE console_links (
    digest TEXT PRIMARY KEY,
    actor TEXT NOT NULL,
    expires_at REAL NOT NULL
);
CREATE TABLE console_sessions (
    digest TEXT PRIMARY KEY,
    token TEXT NOT NULL,
    -- 1 if a link made the token for this session alone.
    owns_token INTEGER NOT NULL,
    expires_at REAL NOT NULL
);
CREATE TABLE drift (
    agent TEXT NOT NULL,
    release TEXT NOT NULL,
    source TEXT NOT NULL,
    detail TEXT NOT NULL,
    created_at REAL NOT NULL,
    PRIMARY KEY (agent, release, source)
);
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    agent TEXT NOT NULL,
    subject TEXT NOT NULL,
    kind TEXT NOT NULL,
    at BIGINT NOT NULL,
    actor TEXT NOT NULL,
    facts TEXT NOT NULL,
    hash TEXT NOT NULL,
    -- Erasing replaces the salt and the payload with the seal that they made.
    seal TEXT,
    salt TEXT,
    payload TEXT
);
INSERT INTO "events" VALUES(1,'eval-ops','','release_created',1798895216011954,'operator','{"release":"r1","digest":"sha256:4d6f7d56441ede9acdc55efcc7f12a734831ef0522859001a32c0ca66304b753","parent":null,"reason":"a test"}','8be0123dda44b2535cbf30af2b026f541c24a5f1e5d6a22a46d5070ced7485c3',NULL,NULL,NULL);
INSERT INTO "events" VALUES(2,'eval-ops','','evidence',1798895216054121,'operator','{"digest":"sha256:4d6f7d56441ede9acdc55efcc7f12a734831ef0522859001a32c0ca66304b753","kind":"eval","name":"junit:reruns","summary":{"passed":1,"failed":0,"errored":0,"skipped":0,"format":"junit","attested":true},"detail":"sha256:44d43b4a0e43bdba053b40b183db5793737630a1459cb4c9368b623ab369906c"}','f9ce04d1ca5dc721ba8db3152f1f1570dd863f631a5d6cb652b92e431522619a',NULL,NULL,NULL);
INSERT INTO "events" VALUES(3,'eval-ops','','evidence',1798895216342242,'operator','{"digest":"sha256:4d6f7d56441ede9acdc55efcc7f12a734831ef0522859001a32c0ca66304b753","kind":"validation","name":"validation","summary":{"passed":true,"failed":[]},"detail":"sha256:86d526f5a74bf89cc3558c1e6e7db67eb61f5467c371c3c629fa61d88d0e608f"}','ea60527092114525415fc5f2a5081ab70694c9bcda947bb994b4ab3986e5926b',NULL,NULL,NULL);
INSERT INTO "events" VALUES(4,'eval-ops','','promoted',1798895216346929,'operator','{"release":"r1","stage":"active","previous":null,"epoch":1,"waived":["probe"],"gates_off":[],"reason":"a test","in_flight":"replan"}','886bd42941d0e620ac9ad51f901d06dd87c55ae2b152c89bd1eed479d08add31',NULL,NULL,NULL);
INSERT INTO "events" VALUES(5,'eval-ops','','policy_set',1798895216355770,'operator','{"policy":"p1","digest":"sha256:53b54e2810a50f02ea204787e09d2777995bf305e563fb896cead79d3ccf7170","epoch":2,"reason":null}','82c1d45d64fcb053974b85858292016cf4db0b91cd2e10b4a26a89431440316a',NULL,NULL,NULL);
INSERT INTO "events" VALUES(6,'eval-ops','1a2d682a70b94bd73b648','cleared',1798895216395958,'operator','{"outcome":"SENDING","run":"nightly","tool":"launch","release":"r1","policy":"p1","epoch":2,"worker":"1a2d682a70394bd73b646"}','eae3357215860bab6bf090117f7304a2dbdd9c2e31849f105a38f3c7bb126e15',NULL,'226d84a62409d794d084f1828f60f069','{"args":{"case_ids":["c-1"]}}');
INSERT INTO "events" VALUES(7,'eval-ops','1a2d682a70b94bd73b648','settled',1798895216398114,'operator','{"outcome":"SUCCEEDED"}','99c2aabd70cbdc666cc2a598d5937ad4388cae39b23d886a4428dcd9189d51b6',NULL,'0d160db1ac16f705c57fe32e0cf9545f','{"receipt":{"job":"job-1"}}');
INSERT INTO "events" VALUES(8,'eval-ops','1a2d682a70f94bd73b649','cleared',1798895216399125,'operator','{"outcome":"SENDING","run":"nightly","tool":"launch","release":"r1","policy":"p1","epoch":2,"worker":"1a2d682a70394bd73b646"}','c402aad5d7a7d128baaf50f7c5324ce77a5a0347f6ee8cff4cc0a89db84dcfc2',NULL,'7a98b81c2ab3a1aa1d25a6a19bbb2844','{"args":{"case_ids":["c-2"]}}');
INSERT INTO "events" VALUES(9,'eval-ops','1a2d682a70f94bd73b649','settled',1798895216400605,'operator','{"outcome":"UNKNOWN"}','8ef6113a63ca88d881e4dd982152846e3e348ac91440610ac6f8afa0b05d82e0',NULL,'bc144998b05c3a91f032689d2099642f','{"reason":"RemoteDisconnected: Remote end closed connection without response"}');
CREATE TABLE evidence (
    id INTEGER PRIMARY KEY,
    agent TEXT NOT NULL,
    digest TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    actor TEXT NOT NULL,
    created_at REAL NOT NULL,
    summary TEXT NOT NULL,
    detail TEXT NOT NULL
);
INSERT INTO "evidence" VALUES(1,'eval-ops','sha256:4d6f7d56441ede9acdc55efcc7f12a734831ef0522859001a32c0ca66304b753','eval','junit:reruns','operator',1798895216.054,'{"passed":1,"failed":0,"errored":0,"skipped":0,"format":"junit","attested":true}','[["flaky case","passed",""]]');
INSERT INTO "evidence" VALUES(2,'eval-ops','sha256:4d6f7d56441ede9acdc55efcc7f12a734831ef0522859001a32c0ca66304b753','validation','validation','operator',1798895216.342,'{"passed":true,"failed":[]}','{"digest":"sha256:4d6f7d56441ede9acdc55efcc7f12a734831ef0522859001a32c0ca66304b753","checks":[{"name":"schemas","status":"passed","detail":"1 tool; schemas, defaults and keys are sound","fix":null},{"name":"code","status":"passed","detail":"2 functions imported","fix":null},{"name":"context","status":"passed","detail":"111 tokens (a cautious estimate: prompts 9, tools 102, max_tokens 0) fit the window of 200,000 (genai-prices)","fix":null},{"name":"runtime","status":"passed","detail":"loads on Python 3.11.7","fix":null}],"credentials":[]}');
CREATE TABLE intents (
    agent TEXT NOT NULL,
    id TEXT NOT NULL,
    run TEXT,
    tenant TEXT,
    turn BIGINT NOT NULL,
    slot TEXT,
    hold TEXT,
    digest TEXT NOT NULL,
    keyed INTEGER NOT NULL,
    is_write INTEGER NOT NULL,
    tool TEXT NOT NULL,
    release TEXT NOT NULL,
    policy TEXT NOT NULL,
    epoch BIGINT NOT NULL,
    outcome TEXT NOT NULL,
    head TEXT NOT NULL,
    token TEXT NOT NULL,
    worker TEXT,
    idempotency_key TEXT NOT NULL,
    checkpoint BIGINT NOT NULL,
    attempts INTEGER NOT NULL,
    timeout REAL NOT NULL,
    created_at REAL NOT NULL,
    first_sent_at REAL NOT NULL,
    deadline REAL NOT NULL,
    returned_at REAL,
    approval TEXT,
    approver TEXT,
    compensates TEXT,
    compensated_by TEXT,
    was_unknown INTEGER NOT NULL DEFAULT 0,
    holds_only_equal INTEGER NOT NULL DEFAULT 0,
    conflict INTEGER NOT NULL DEFAULT 0,
    -- Whether the MCP gateway's client got the answer. With no value it did, unless the write was once unknown.
    heard INTEGER,
    -- Attempts that had not returned when the effect was resent: a JSON object of their tokens and workers.
    overtaken TEXT,
    resend_refused INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (agent, id)
) WITHOUT ROWID;
INSERT INTO "intents" VALUES('eval-ops','1a2d682a70b94bd73b648','nightly',NULL,0,'0b40864628bfd0177185764cf084cb2c.0',NULL,'dd22dedf6ef92c147be695fc87323b64',0,1,'launch','r1','p1',2,'SUCCEEDED','99c2aabd70cbdc666cc2a598d5937ad4388cae39b23d886a4428dcd9189d51b6','1a2d682a70b94bd73b648','1a2d682a70394bd73b646','1a2d682a70b94bd73b648',0,1,30.0,1798895216.396,1798895216.396,1798895246.396,1798895216.398,NULL,NULL,NULL,NULL,0,0,0,NULL,NULL,0);
INSERT INTO "intents" VALUES('eval-ops','1a2d682a70f94bd73b649','nightly',NULL,0,'21bd23834d2b2a478d4c21540939c8d2.0','21bd23834d2b2a478d4c21540939c8d2','4d0605909750f7f947793215ea6545ed',0,1,'launch','r1','p1',2,'UNKNOWN','8ef6113a63ca88d881e4dd982152846e3e348ac91440610ac6f8afa0b05d82e0','1a2d682a70f94bd73b649','1a2d682a70394bd73b646','1a2d682a70f94bd73b649',1,1,30.0,1798895216.399,1798895216.399,1798895246.399,1798895216.4,NULL,NULL,NULL,NULL,1,0,0,NULL,NULL,0);
CREATE TABLE open_items (
    agent TEXT NOT NULL,
    effect TEXT NOT NULL,
    owner TEXT,
    status TEXT NOT NULL,
    PRIMARY KEY (agent, effect)
) WITHOUT ROWID;
CREATE TABLE payloads (
    agent TEXT NOT NULL,
    run TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (agent, run)
);
INSERT INTO "payloads" VALUES('eval-ops','nightly','{"suite":"x"}');
CREATE TABLE policies (
    agent TEXT NOT NULL,
    id TEXT NOT NULL,
    digest TEXT NOT NULL,
    creator TEXT NOT NULL,
    created_at REAL NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (agent, id),
    UNIQUE (agent, digest)
);
INSERT INTO "policies" VALUES('eval-ops','p1','sha256:53b54e2810a50f02ea204787e09d2777995bf305e563fb896cead79d3ccf7170','operator',1798895216.355,'{"tools":["launch"],"destinations":null,"credentials":null,"limits":{"timeout":null,"retries":null,"queue":null},"arguments":{},"approval":{},"evals":{"min_passed":1,"max_failed":null,"max_errored":0,"min_pass_rate":null,"suites":[]},"gates":{"eval":true,"pinned":true,"probe":true,"workers":true},"canary":{"failed_margin":0.05,"unknown_margin":0.03,"score_margin":0.05,"min_seconds":0.0},"drain_timeout":3600.0,"mode":"enforce"}');
CREATE TABLE readings (
    agent TEXT NOT NULL,
    run TEXT NOT NULL,
    release TEXT NOT NULL,
    kind TEXT NOT NULL,
    stamp TEXT NOT NULL,
    verdict TEXT NOT NULL,
    bridge TEXT,
    detail TEXT NOT NULL,
    PRIMARY KEY (agent, run, release, kind)
);
CREATE TABLE rehearsals (
    agent TEXT NOT NULL,
    release TEXT NOT NULL,
    read_until REAL NOT NULL,
    checked_at REAL NOT NULL,
    checks TEXT NOT NULL,
    PRIMARY KEY (agent, release)
);
CREATE TABLE releases (
    agent TEXT NOT NULL,
    id TEXT NOT NULL,
    number BIGINT NOT NULL,
    digest TEXT NOT NULL,
    parent TEXT,
    creator TEXT NOT NULL,
    reason TEXT NOT NULL,
    created_at REAL NOT NULL,
    manifest_version INTEGER NOT NULL,
    stage TEXT NOT NULL DEFAULT 'candidate',
    live_since BIGINT,
    activated_at_epoch BIGINT,
    revoked INTEGER NOT NULL DEFAULT 0,
    drain_until REAL,
    scope TEXT,
    spec TEXT NOT NULL,
    PRIMARY KEY (agent, id),
    UNIQUE (agent, digest)
);
INSERT INTO "releases" VALUES('eval-ops','r1',1,'sha256:4d6f7d56441ede9acdc55efcc7f12a734831ef0522859001a32c0ca66304b753',NULL,'operator','a test',1798895216.011,1,'active',1,1,0,NULL,NULL,'{"agent":"eval-ops","tools":{"launch":{"schema":{"type":"object","properties":{"case_ids":{"type":"array","items":{"type":"string"}}},"required":["case_ids"],"additionalProperties":false},"schema_path":null,"schema_inline":true,"description":"","code":{"cluster.py":"sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db"},"packages":[],"python":"cluster:launch","effect":"write","key":null,"idempotent":false,"key_lifetime":null,"reconcile":null,"compensate":"cluster:cancel","reconcile_compensation":null,"owner":"eval-infra","approval":false,"destinations":[],"credentials":{},"timeout":null,"on_error":"unknown"}},"model":{"id":"anthropic/claude-sonnet-4-5-20250929","pinned":null,"context_window":null,"tokenizer":null,"retires":null,"fallbacks":[]},"sampling":{"temperature":0.2},"prompts":{"system":{"path":"system.md","text":"Re-run the flaky cases."}},"limits":{"timeout":30.0,"retries":2,"queue":1000},"runtime":{"python":null,"packages":[],"check":[],"watch":[],"openclaw":null,"credentials":[]},"environment":{"workspace":null,"browser_profile":null,"network":null,"state_path":null},"files":{},"contract":{"state":{"writes":1,"reads":[1],"schema":null,"schema_path":null,"reader":null},"queue":{"writes":1,"reads":[1],"schema":null,"schema_path":null,"reader":null},"checks":{},"code":{},"migrations":[],"in_flight":"replan","independent":[]}}');
CREATE TABLE repeated_entries (
    agent TEXT NOT NULL,
    holder TEXT NOT NULL,
    PRIMARY KEY (agent, holder)
) WITHOUT ROWID;
CREATE TABLE restores (
    agent TEXT PRIMARY KEY,
    remembers_until REAL NOT NULL
);
CREATE TABLE runs (
    agent TEXT NOT NULL,
    id TEXT NOT NULL,
    tenant TEXT,
    release TEXT NOT NULL,
    status TEXT NOT NULL,
    turn BIGINT NOT NULL DEFAULT 0,
    holder TEXT,
    worker TEXT,
    bound_epoch BIGINT NOT NULL,
    blocked TEXT,
    blocked_by TEXT,
    failed INTEGER NOT NULL DEFAULT 0,
    score REAL,
    payload_release TEXT,
    payload_version BIGINT,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    -- What a parked run goes back to, and the time of the snapshot whose restoring holds a run.
    parked_from TEXT,
    restored_to REAL,
    PRIMARY KEY (agent, id)
) WITHOUT ROWID;
INSERT INTO "runs" VALUES('eval-ops','nightly',NULL,'r1','WAITING',0,NULL,'1a2d682a70394bd73b646',2,NULL,NULL,0,NULL,'r1',1,1798895216.394,1798895216.401,NULL,NULL);
CREATE TABLE snapshot_states (
    agent TEXT NOT NULL,
    run TEXT NOT NULL,
    snapshot TEXT NOT NULL,
    release TEXT,
    version BIGINT,
    revision BIGINT,
    saved_at REAL,
    unseen TEXT,
    body TEXT,
    PRIMARY KEY (agent, run, snapshot)
);
CREATE TABLE snapshots (
    agent TEXT NOT NULL,
    id TEXT NOT NULL,
    number BIGINT NOT NULL,
    origin TEXT NOT NULL,
    whole INTEGER NOT NULL,
    release TEXT,
    reason TEXT NOT NULL,
    states BIGINT NOT NULL,
    created_at REAL NOT NULL,
    PRIMARY KEY (agent, id)
);
CREATE TABLE states (
    agent TEXT NOT NULL,
    run TEXT NOT NULL,
    release TEXT NOT NULL,
    version BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    saved_at REAL NOT NULL,
    unseen TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (agent, run)
);
INSERT INTO "states" VALUES('eval-ops','nightly','r1',1,1,1798895216.398,'[]','{"done":1}');
CREATE TABLE store_format (version INTEGER NOT NULL);
INSERT INTO "store_format" VALUES(1);
INSERT INTO "store_format" VALUES(2);
CREATE TABLE suspended_tokens (
    id TEXT PRIMARY KEY
);
CREATE TABLE tokens (
    id TEXT PRIMARY KEY,
    -- The SHA-256 of the secret, which is 256 random bits and so needs no slow hash.
    digest TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    -- Names apart by spaces, or NULL for every agent.
    agents TEXT,
    creator TEXT NOT NULL,
    created_at REAL NOT NULL,
    expires_at REAL,
    revoked_at REAL
);
CREATE TABLE webhook_cursors (
    agent TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    delivered BIGINT NOT NULL,
    replica TEXT NOT NULL,
    held_until REAL NOT NULL,
    PRIMARY KEY (agent, endpoint)
);
CREATE TABLE workers (
    agent TEXT NOT NULL,
    id TEXT NOT NULL,
    name TEXT NOT NULL,
    release TEXT,
    expires_at REAL NOT NULL,
    attestation TEXT NOT NULL,
    PRIMARY KEY (agent, id)
);
INSERT INTO "workers" VALUES('eval-ops','1a2d682a70394bd73b646','worker','r1',1798895216.403,'{"files":{"cluster.py":"sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db"},"python":"3.11.7","packages":{},"environment":{"workspace":null,"browser_profile":null,"network":null,"state_path":null},"migrations":[],"credentials":[],"refusals":{},"supervises":false}');
CREATE INDEX evidence_by_digest ON evidence (agent, digest, kind, name);
CREATE INDEX runs_unfinished ON runs (agent, release, status) WHERE status NOT IN ('FINISHED', 'CANCELLED');
CREATE INDEX runs_blocked ON runs (agent) WHERE blocked IS NOT NULL;
CREATE INDEX runs_by_age ON runs (created_at);
CREATE INDEX runs_continued ON runs (agent) WHERE turn > 0;
CREATE UNIQUE INDEX intents_by_request ON intents (run, agent, turn, slot);
CREATE UNIQUE INDEX intents_by_hold ON intents (hold, agent) WHERE hold IS NOT NULL;
CREATE INDEX intents_by_release ON intents (release, agent, id);
CREATE INDEX intents_open ON intents (agent, run)
    WHERE outcome IN ('AUTHORIZED', 'AWAITING_APPROVAL', 'SENDING', 'UNKNOWN');
CREATE INDEX intents_once_unknown ON intents (agent, run) WHERE was_unknown = 1;
CREATE INDEX intents_in_conflict ON intents (agent) WHERE conflict = 1;
CREATE INDEX intents_maybe_owed ON intents (digest) WHERE was_unknown = 1 OR heard = 0 OR approval IS NOT NULL;
CREATE INDEX intents_by_tool ON intents (release, tool, agent, id) WHERE is_write > 0;
CREATE INDEX intents_not_applied ON intents (outcome, agent, id)
    WHERE outcome IN ('FAILED', 'NOT_SENT', 'STALE', 'BLOCKED');
CREATE INDEX intents_in_undoing ON intents (agent) WHERE compensates IS NOT NULL OR compensated_by IS NOT NULL;
CREATE INDEX events_by_subject ON events (subject);
CREATE INDEX states_by_age ON states (saved_at);
COMMIT;
