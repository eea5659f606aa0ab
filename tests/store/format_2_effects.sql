-- A store as 0.2.0 wrote it, with a business key in run `keyed` and an unknown effect in run `chat-1`.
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
INSERT INTO "agents" VALUES('eval-ops',2,NULL,'p0',0,'31e2910394dfe87955cc8069d383319c7ddc45154f963b0df2630490ec57bccd',0,0.0);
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
INSERT INTO "events" VALUES(1,'eval-ops','','release_created',1798909434733826,'operator','{"release":"r1","digest":"sha256:a2671abf1679941c62c44bac06b935ac634544d99b93cdc5c77bbfd2389929f9","parent":null,"reason":"a test"}','7d4ea1344756cfb2fe30f28fc967ec9aa6bedd1f1861d78741b736665b7aee87',NULL,NULL,NULL);
INSERT INTO "events" VALUES(2,'eval-ops','','evidence',1798909434766791,'operator','{"digest":"sha256:a2671abf1679941c62c44bac06b935ac634544d99b93cdc5c77bbfd2389929f9","kind":"eval","name":"junit:reruns","summary":{"passed":1,"failed":0,"errored":0,"skipped":0,"format":"junit","attested":true},"detail":"sha256:44d43b4a0e43bdba053b40b183db5793737630a1459cb4c9368b623ab369906c"}','692b318c7794de39d6e42a8adcfe1065babccef2dedbc4b53409ce53545fd6e1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(3,'eval-ops','','evidence',1798909435133485,'operator','{"digest":"sha256:a2671abf1679941c62c44bac06b935ac634544d99b93cdc5c77bbfd2389929f9","kind":"validation","name":"validation","summary":{"passed":true,"failed":[]},"detail":"sha256:171afd90f30b7e6ff85190e1d4c8f608173ca177518630c0d1142479e1d39f81"}','ac991c6485270d9ce95e8b3682f30e35ced48c44620ce160e16d9ddc2fcc9348',NULL,NULL,NULL);
INSERT INTO "events" VALUES(4,'eval-ops','','promoted',1798909435139066,'operator','{"release":"r1","stage":"active","previous":null,"epoch":1,"waived":["probe"],"gates_off":[],"reason":"a test","in_flight":"replan"}','e3e97ff787f3f0a2b3a8b82df015c2e97b6f67fba7dc06fa6d5a8d29d4e57272',NULL,NULL,NULL);
INSERT INTO "events" VALUES(5,'eval-ops','1a2d75b9d3c2389df8fc1','cleared',1798909435196426,'operator','{"outcome":"SENDING","run":"keyed","tool":"launch","release":"r1","policy":"p0","epoch":1,"worker":"1a2d75b9d322389df8fbf"}','afe387906fc4a6cde14fc1a7805bb7f386c6a1a9137e2581bc0cc2b893294940',NULL,'82210dd0f6d215a1855677ea58f9c71d','{"args":{"case_ids":["keyed"]},"key":"rerun:[\"keyed\"]"}');
INSERT INTO "events" VALUES(6,'eval-ops','1a2d75b9d3c2389df8fc1','settled',1798909435197941,'operator','{"outcome":"SUCCEEDED"}','703b5e3c4478334881941ab8c5d84cb4b5d12bb3041af9ab36a28ee26ea13ef1',NULL,'62e27e6205b2153aaaf6b7fd57993450','{"receipt":{"job":"job-1"}}');
INSERT INTO "events" VALUES(7,'eval-ops','','release_created',1798909435210640,'operator','{"release":"r2","digest":"sha256:dcd41a0cb928daa27ba2c2c3c3713b2af4b6c80af96af7efae51d8f6fc468112","parent":"r1","reason":"a test"}','657c75d64f3fb4b8827993208c6f31f4ac070864258467e12be988fa4991f289',NULL,NULL,NULL);
INSERT INTO "events" VALUES(8,'eval-ops','','evidence',1798909435218626,'operator','{"digest":"sha256:dcd41a0cb928daa27ba2c2c3c3713b2af4b6c80af96af7efae51d8f6fc468112","kind":"eval","name":"junit:reruns","summary":{"passed":1,"failed":0,"errored":0,"skipped":0,"format":"junit","attested":true},"detail":"sha256:44d43b4a0e43bdba053b40b183db5793737630a1459cb4c9368b623ab369906c"}','688356aa5ab1e3564f2530dfb4c69d99a8b53a1fbcf666c87abe8374d04665c1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(9,'eval-ops','','evidence',1798909435226402,'operator','{"digest":"sha256:dcd41a0cb928daa27ba2c2c3c3713b2af4b6c80af96af7efae51d8f6fc468112","kind":"validation","name":"validation","summary":{"passed":true,"failed":[]},"detail":"sha256:bdf0cf40fdf8835306cc3826f99a2e5e7878d4c68e5737fd40521ac4de5aaaf5"}','67f3df920c7d4ef5d93bfce09cf08d1cd2e5ace20fca00a3519fb676634cca2d',NULL,NULL,NULL);
INSERT INTO "events" VALUES(10,'eval-ops','','promoted',1798909435231599,'operator','{"release":"r2","stage":"active","previous":"r1","epoch":2,"waived":["probe"],"gates_off":[],"reason":"a test","in_flight":"replan"}','31e2910394dfe87955cc8069d383319c7ddc45154f963b0df2630490ec57bccd',NULL,NULL,NULL);
INSERT INTO "events" VALUES(11,'eval-ops','1a2d75b9d692389df8fc5','cleared',1798909435241940,'operator','{"outcome":"SENDING","run":"chat-1","tool":"launch","release":"r2","policy":"p0","epoch":2,"worker":"1a2d75b9d612389df8fc3"}','9e4ad5a23b84b6d4b74ba8e273a54cec60bd6beb63f080a4472dad5591ecfb98',NULL,'35d5b525dc3e9bcb7854c32c38fbf60f','{"args":{"case_ids":["unknown"]}}');
INSERT INTO "events" VALUES(12,'eval-ops','1a2d75b9d692389df8fc5','settled',1798909435243610,'operator','{"outcome":"UNKNOWN"}','8c25f96e83c04f8a2cf87a560b9bd241b62dd37fc17f2bde3d5275c4124cce1e',NULL,'ce5430583dda107054c7468ac75d46ca','{"reason":"RemoteDisconnected: Remote end closed connection without response"}');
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
INSERT INTO "evidence" VALUES(1,'eval-ops','sha256:a2671abf1679941c62c44bac06b935ac634544d99b93cdc5c77bbfd2389929f9','eval','junit:reruns','operator',1798909434.766,'{"passed":1,"failed":0,"errored":0,"skipped":0,"format":"junit","attested":true}','[["flaky case","passed",""]]');
INSERT INTO "evidence" VALUES(2,'eval-ops','sha256:a2671abf1679941c62c44bac06b935ac634544d99b93cdc5c77bbfd2389929f9','validation','validation','operator',1798909435.133,'{"passed":true,"failed":[]}','{"digest":"sha256:a2671abf1679941c62c44bac06b935ac634544d99b93cdc5c77bbfd2389929f9","checks":[{"name":"schemas","status":"passed","detail":"1 tool; schemas, defaults and keys are sound","fix":null},{"name":"code","status":"passed","detail":"2 functions imported","fix":null},{"name":"context","status":"passed","detail":"111 tokens (a cautious estimate: prompts 9, tools 102, max_tokens 0) fit the window of 200,000 (genai-prices)","fix":null},{"name":"runtime","status":"passed","detail":"loads on Python 3.11.7","fix":null}],"credentials":[]}');
INSERT INTO "evidence" VALUES(3,'eval-ops','sha256:dcd41a0cb928daa27ba2c2c3c3713b2af4b6c80af96af7efae51d8f6fc468112','eval','junit:reruns','operator',1798909435.218,'{"passed":1,"failed":0,"errored":0,"skipped":0,"format":"junit","attested":true}','[["flaky case","passed",""]]');
INSERT INTO "evidence" VALUES(4,'eval-ops','sha256:dcd41a0cb928daa27ba2c2c3c3713b2af4b6c80af96af7efae51d8f6fc468112','validation','validation','operator',1798909435.226,'{"passed":true,"failed":[]}','{"digest":"sha256:dcd41a0cb928daa27ba2c2c3c3713b2af4b6c80af96af7efae51d8f6fc468112","checks":[{"name":"schemas","status":"passed","detail":"1 tool; schemas, defaults and keys are sound","fix":null},{"name":"code","status":"passed","detail":"2 functions imported","fix":null},{"name":"context","status":"passed","detail":"111 tokens (a cautious estimate: prompts 9, tools 102, max_tokens 0) fit the window of 200,000 (genai-prices)","fix":null},{"name":"runtime","status":"passed","detail":"loads on Python 3.11.7","fix":null}],"credentials":[]}');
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
INSERT INTO "intents" VALUES('eval-ops','1a2d75b9d3c2389df8fc1','keyed',NULL,0,'430b40c7d201206ccb1fd4ce303f2c80:e7b4bc09839aefba5ce78c0273b908e6','430b40c7d201206ccb1fd4ce303f2c80','e7b4bc09839aefba5ce78c0273b908e6',1,1,'launch','r1','p0',1,'SUCCEEDED','703b5e3c4478334881941ab8c5d84cb4b5d12bb3041af9ab36a28ee26ea13ef1','1a2d75b9d3c2389df8fc1','1a2d75b9d322389df8fbf','1a2d75b9d3c2389df8fc1',0,1,30.0,1798909435.196,1798909435.196,1798909465.196,1798909435.198,NULL,NULL,NULL,NULL,0,0,0,NULL,NULL,0);
INSERT INTO "intents" VALUES('eval-ops','1a2d75b9d692389df8fc5','chat-1',NULL,0,'ee0f1ed215b99067721d366599a169bb.0','ee0f1ed215b99067721d366599a169bb','d02dc4df9cec7b7f1a186bdab5e0b316',0,1,'launch','r2','p0',2,'UNKNOWN','8c25f96e83c04f8a2cf87a560b9bd241b62dd37fc17f2bde3d5275c4124cce1e','1a2d75b9d692389df8fc5','1a2d75b9d612389df8fc3','1a2d75b9d692389df8fc5',0,1,30.0,1798909435.242,1798909435.242,1798909465.242,1798909435.243,NULL,NULL,NULL,NULL,1,0,0,NULL,NULL,0);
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
INSERT INTO "releases" VALUES('eval-ops','r1',1,'sha256:a2671abf1679941c62c44bac06b935ac634544d99b93cdc5c77bbfd2389929f9',NULL,'operator','a test',1798909434.733,1,'retired',NULL,1,0,NULL,NULL,'{"agent":"eval-ops","tools":{"launch":{"schema":{"type":"object","properties":{"case_ids":{"type":"array","items":{"type":"string"}}},"required":["case_ids"],"additionalProperties":false},"schema_path":null,"schema_inline":true,"description":"","code":{"cluster.py":"sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db"},"packages":[],"python":"cluster:launch","effect":"write","key":"rerun:{case_ids}","idempotent":false,"key_lifetime":null,"reconcile":null,"compensate":"cluster:cancel","reconcile_compensation":null,"owner":"eval-infra","approval":false,"destinations":[],"credentials":{},"timeout":null,"on_error":"unknown"}},"model":{"id":"anthropic/claude-sonnet-4-5-20250929","pinned":null,"context_window":null,"tokenizer":null,"retires":null,"fallbacks":[]},"sampling":{},"prompts":{"system":{"path":"system.md","text":"Re-run the flaky cases."}},"limits":{"timeout":30.0,"retries":2,"queue":1000},"runtime":{"python":null,"packages":[],"check":[],"watch":[],"openclaw":null,"credentials":[]},"environment":{"workspace":null,"browser_profile":null,"network":null,"state_path":null},"files":{},"contract":{"state":{"writes":1,"reads":[1],"schema":null,"schema_path":null,"reader":null},"queue":{"writes":1,"reads":[1],"schema":null,"schema_path":null,"reader":null},"checks":{},"code":{},"migrations":[],"in_flight":"replan","independent":[]}}');
INSERT INTO "releases" VALUES('eval-ops','r2',2,'sha256:dcd41a0cb928daa27ba2c2c3c3713b2af4b6c80af96af7efae51d8f6fc468112','r1','operator','a test',1798909435.21,1,'active',2,2,0,NULL,NULL,'{"agent":"eval-ops","tools":{"launch":{"schema":{"type":"object","properties":{"case_ids":{"type":"array","items":{"type":"string"}}},"required":["case_ids"],"additionalProperties":false},"schema_path":null,"schema_inline":true,"description":"","code":{"cluster.py":"sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db"},"packages":[],"python":"cluster:launch","effect":"write","key":null,"idempotent":false,"key_lifetime":null,"reconcile":null,"compensate":"cluster:cancel","reconcile_compensation":null,"owner":"eval-infra","approval":false,"destinations":[],"credentials":{},"timeout":null,"on_error":"unknown"}},"model":{"id":"anthropic/claude-sonnet-4-5-20250929","pinned":null,"context_window":null,"tokenizer":null,"retires":null,"fallbacks":[]},"sampling":{},"prompts":{"system":{"path":"system.md","text":"Re-run the flaky cases."}},"limits":{"timeout":30.0,"retries":2,"queue":1000},"runtime":{"python":null,"packages":[],"check":[],"watch":[],"openclaw":null,"credentials":[]},"environment":{"workspace":null,"browser_profile":null,"network":null,"state_path":null},"files":{},"contract":{"state":{"writes":1,"reads":[1],"schema":null,"schema_path":null,"reader":null},"queue":{"writes":1,"reads":[1],"schema":null,"schema_path":null,"reader":null},"checks":{},"code":{},"migrations":[],"in_flight":"replan","independent":[]}}');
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
INSERT INTO "runs" VALUES('eval-ops','chat-1',NULL,'r2','WAITING',0,NULL,'1a2d75b9d612389df8fc3',2,NULL,NULL,0,NULL,NULL,NULL,1798909435.241,1798909435.244,NULL,NULL);
INSERT INTO "runs" VALUES('eval-ops','keyed',NULL,'r1','FINISHED',0,NULL,'1a2d75b9d322389df8fbf',1,NULL,NULL,0,NULL,NULL,NULL,1798909435.195,1798909435.198,NULL,NULL);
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
INSERT INTO "workers" VALUES('eval-ops','1a2d75b9d322389df8fbf','worker','r1',1798909435.198,'{"files":{"cluster.py":"sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db"},"python":"3.11.7","packages":{},"environment":{"workspace":null,"browser_profile":null,"network":null,"state_path":null},"migrations":[],"credentials":[],"refusals":{},"supervises":false}');
INSERT INTO "workers" VALUES('eval-ops','1a2d75b9d612389df8fc3','worker','r2',1798909435.244,'{"files":{"cluster.py":"sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db"},"python":"3.11.7","packages":{},"environment":{"workspace":null,"browser_profile":null,"network":null,"state_path":null},"migrations":[],"credentials":[],"refusals":{},"supervises":false}');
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
