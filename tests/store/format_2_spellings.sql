-- A store that 0.2.0 wrote, with arguments that are not in normal form. Never regenerate it.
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
INSERT INTO "agents" VALUES('eval-ops',1,NULL,'p0',0,'cd8824be06a69f5e62ac46c4ba015c7d240d215c96b91233d3a6f057dd0bfc00',0,0.0);
CREATE TABLE blobs (
    agent TEXT NOT NULL,
    digest TEXT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (agent, digest)
);
INSERT INTO "blobs" VALUES('eval-ops','sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db',X'22222254686520746F6F6C73206F6620746865206167656E7420756E64657220746573742E20456163682070726F6A6563742067657473206120636F70792E2222220A0A696D706F7274206173796E63696F0A696D706F7274206A736F6E0A696D706F7274206F730A696D706F7274207369676E616C0A66726F6D20687474702E636C69656E7420696D706F72742048545450436F6E6E656374696F6E0A0A696D706F7274206261636B737461790A0A0A646566205F706F737428706174682C20626F6479293A0A20202020636F6E6E656374696F6E203D2048545450436F6E6E656374696F6E286F732E656E7669726F6E5B22434C55535445525F55524C225D2E72656D6F76657072656669782822687474703A2F2F22292C2074696D656F75743D3630290A202020207472793A0A20202020202020207472793A0A202020202020202020202020636F6E6E656374696F6E2E636F6E6E65637428290A202020202020202065786365707420436F6E6E656374696F6E526566757365644572726F72206173206572726F723A0A2020202020202020202020207261697365206261636B737461792E4E6F7453656E74282274686520636C757374657220697320646F776E22292066726F6D206572726F720A2020202020202020636F6E6E656374696F6E2E726571756573742822504F5354222C20706174682C206A736F6E2E64756D707328626F647929290A2020202020202020726573706F6E7365203D20636F6E6E656374696F6E2E676574726573706F6E736528290A2020202020202020616E73776572203D206A736F6E2E6C6F616428726573706F6E7365290A2020202066696E616C6C793A0A2020202020202020636F6E6E656374696F6E2E636C6F736528290A20202020696620726573706F6E73652E73746174757320213D203230303A0A20202020202020207261697365206261636B737461792E4661696C656428616E737765725B226572726F72225D290A2020202072657475726E20616E737765720A0A0A646566205F7369676E616C5F73656C665F617428706F696E74293A0A202020206E616D652C205F2C207369676E616C5F6E616D65203D206F732E656E7669726F6E2E67657428224449455F4154222C202222292E706172746974696F6E28223A22290A202020206966206E616D65203D3D20706F696E743A0A20202020202020206F732E6B696C6C286F732E67657470696428292C2067657461747472287369676E616C2C207369676E616C5F6E616D65206F7220225349474B494C4C2229290A0A0A646566206C61756E6368282A2A61726773293A0A202020205F7369676E616C5F73656C665F617428226265666F72655F7265717565737422290A2020202072656365697074203D205F706F737428222F6C61756E6368222C207B226B6579223A206261636B737461792E63757272656E7428292E6964656D706F74656E63795F6B65792C202261726773223A20617267737D290A202020205F7369676E616C5F73656C665F6174282261667465725F7265717565737422290A2020202072657475726E20726563656970740A0A0A6173796E6320646566206C61756E63685F6173796E63282A2A61726773293A0A2020202072657475726E206177616974206173796E63696F2E746F5F746872656164286C61756E63682C202A2A61726773290A0A0A6465662066696E6428656666656374293A0A2020202072656365697074203D205F706F737428222F66696E64222C207B226B6579223A206566666563742E6964656D706F74656E63795F6B65797D290A2020202072657475726E206261636B737461792E466F756E64287265636569707429206966207265636569707420656C7365206261636B737461792E416273656E7428290A0A0A6465662063616E63656C28656666656374293A0A2020202072657475726E205F706F737428222F63616E63656C222C207B226A6F62223A206566666563742E726563656970745B226A6F62225D7D290A');
INSERT INTO "blobs" VALUES('eval-ops','sha256:968d7469dc3a1f7e2931fe1056385dcd9a5853b35c1d1023f65ab4fc5fb310e4',X'66726F6D206461746574696D6520696D706F7274206461746574696D650A66726F6D20646563696D616C20696D706F727420446563696D616C0A66726F6D207575696420696D706F727420555549440A0A696D706F727420636C75737465720A0A0A6465662070617928616D6F756E743A20446563696D616C2C206F726465723A2055554944207C204E6F6E65203D204E6F6E652C2061743A206461746574696D65207C204E6F6E65203D204E6F6E652C2063757272656E63793A20737472203D20227573642229202D3E20646963743A0A2020202072657475726E20636C75737465722E6C61756E636828616D6F756E743D73747228616D6F756E7429290A');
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
INSERT INTO "events" VALUES(1,'eval-ops','','release_created',1798909109248020,'operator','{"release":"r1","digest":"sha256:7f5286f4535d1c8de103dd2f274806df012847079db1eb2cceffc171ea5c98be","parent":null,"reason":"a test"}','7e915ae52d71fb3fa886d63ebc2d9c6d0534e4552d9971e241e4237cf36d0e17',NULL,NULL,NULL);
INSERT INTO "events" VALUES(2,'eval-ops','','evidence',1798909109311187,'operator','{"digest":"sha256:7f5286f4535d1c8de103dd2f274806df012847079db1eb2cceffc171ea5c98be","kind":"eval","name":"junit:reruns","summary":{"passed":1,"failed":0,"errored":0,"skipped":0,"format":"junit","attested":true},"detail":"sha256:44d43b4a0e43bdba053b40b183db5793737630a1459cb4c9368b623ab369906c"}','ab415f746f371a435e46b088e99d397c4b3a02a1f1b6fe39e43483d9241f7c13',NULL,NULL,NULL);
INSERT INTO "events" VALUES(3,'eval-ops','','evidence',1798909109902003,'operator','{"digest":"sha256:7f5286f4535d1c8de103dd2f274806df012847079db1eb2cceffc171ea5c98be","kind":"validation","name":"validation","summary":{"passed":true,"failed":[]},"detail":"sha256:210088bbdbe4b3d4e61de5e0ed00c719dbbc3c12070ea5b6367a4144f9c20948"}','0c4790a625db68750815feaef1bcdb4dca814ad82bdb6c4d250977ccb65f289b',NULL,NULL,NULL);
INSERT INTO "events" VALUES(4,'eval-ops','','promoted',1798909109912823,'operator','{"release":"r1","stage":"active","previous":null,"epoch":1,"waived":["probe"],"gates_off":[],"reason":"a test","in_flight":"replan"}','cd8824be06a69f5e62ac46c4ba015c7d240d215c96b91233d3a6f057dd0bfc00',NULL,NULL,NULL);
INSERT INTO "events" VALUES(5,'eval-ops','1a2d756a73011e41fed4c','cleared',1798909110065116,'operator','{"outcome":"SENDING","run":"interrupted","tool":"pay","release":"r1","policy":"p0","epoch":1,"worker":"1a2d756a70611e41fed4a"}','d8e9282877676f87210df4e8046ebfeb29f0e2d7cc486d81bcc5b26d3ef8bd1d',NULL,'e6df481e46805517e64a3782b4ce7018','{"args":{"amount":"1.50","currency":"usd"},"defaults":{"order":null,"at":null,"currency":"usd"}}');
INSERT INTO "events" VALUES(6,'eval-ops','1a2d756a73011e41fed4c','settled',1798909110076988,'operator','{"outcome":"SUCCEEDED"}','169c8f3cd0dc5e96586e47ab3c519d345bb2557e3c7773597b8ef1df00d6fcd3',NULL,'66a466cc1807eb4c34ebb0b500726c1f','{"receipt":{"job":"job-1"}}');
INSERT INTO "events" VALUES(7,'eval-ops','1a2d756a74011e41fed4d','cleared',1798909110080255,'operator','{"outcome":"SENDING","run":"interrupted","tool":"pay","release":"r1","policy":"p0","epoch":1,"worker":"1a2d756a70611e41fed4a"}','6251a08ddb00b68027b2d1c090978b37e2ea996ae6e336809f3936bd02a1c2a9',NULL,'c5c366150f38ae7183d7483b0ab3ff5c','{"args":{"amount":"1.50","currency":"usd"},"defaults":{"order":null,"at":null,"currency":"usd"}}');
INSERT INTO "events" VALUES(8,'eval-ops','1a2d756a74011e41fed4d','settled',1798909110088731,'operator','{"outcome":"SUCCEEDED"}','9cc7b6f9b96fc445a662cc3e623ce453f16c6905b56f7c153e49ffc231201708',NULL,'022cab0cab80d2a8cde019528b1567ce','{"receipt":{"job":"job-2"}}');
INSERT INTO "events" VALUES(9,'eval-ops','1a2d756a75011e41fed4f','cleared',1798909110096412,'operator','{"outcome":"SENDING","run":"unknown","tool":"pay","release":"r1","policy":"p0","epoch":1,"worker":"1a2d756a70611e41fed4a"}','f322b17a8825e1eeab818f4b43771e6ebf741304f3ff04f2cf0e3f93b10f70a3',NULL,'c05d418a597ff1ea778f8b456aed55ce','{"args":{"amount":"2.50","order":null},"defaults":{"order":null,"at":null,"currency":"usd"}}');
INSERT INTO "events" VALUES(10,'eval-ops','1a2d756a75011e41fed4f','settled',1798909110098684,'operator','{"outcome":"UNKNOWN"}','0189fba433f913fe497fa6cadba6249451ffbfddf6c59e3ee54809739f0a5d2d',NULL,'95b56f3410d9ecfe584ae49d60d45582','{"reason":"RemoteDisconnected: Remote end closed connection without response"}');
INSERT INTO "events" VALUES(11,'eval-ops','1a2d756a75c11e41fed51','cleared',1798909110108428,'operator','{"outcome":"SENDING","run":"keyed","tool":"once","release":"r1","policy":"p0","epoch":1,"worker":"1a2d756a70611e41fed4a"}','8daf3c3ed4525ed03b23aaaf6728e2cea962962afde792ec87464ed82087c5cd',NULL,'7b53bf5a6df4d3a24b9b76c257d5d80b','{"args":{"amount":"3.50","order":"6F9619FF-8B86-4011-B42D-00C04FC964FF","at":"2027-01-02T10:00:00+01:00"},"key":"once:6F9619FF-8B86-4011-B42D-00C04FC964FF:2027-01-02T10:00:00+01:00","defaults":{"order":null,"at":null,"currency":"usd"}}');
INSERT INTO "events" VALUES(12,'eval-ops','1a2d756a75c11e41fed51','settled',1798909110115637,'operator','{"outcome":"SUCCEEDED"}','6a1bd3d2fc4333a45d5f7002665af5449e912e04cd275521eafba6597e5c146f',NULL,'595111075159f3a657884811ff79b80e','{"receipt":{"job":"job-4"}}');
INSERT INTO "events" VALUES(13,'eval-ops','1a2d756a76511e41fed52','cleared',1798909110117194,'operator','{"outcome":"SENDING","run":"keyed","tool":"once","release":"r1","policy":"p0","epoch":1,"worker":"1a2d756a70611e41fed4a"}','8a0b6f726484c0f0d2b8693a730eaa093fd79ae2e2f8f9e2928a0479d57e121f',NULL,'ac6b8a5e1918e67d679fa5da6328f6e3','{"args":{"amount":"3.50"},"key":"once:null:null","defaults":{"order":null,"at":null,"currency":"usd"}}');
INSERT INTO "events" VALUES(14,'eval-ops','1a2d756a76511e41fed52','settled',1798909110128740,'operator','{"outcome":"SUCCEEDED"}','0c090f0c4917ee7ca9c1532a53d71337e7d49490769ffb22e6f791e685df4ad2',NULL,'d0b2f0b4fcbe9923a7bad633bbe499f8','{"receipt":{"job":"job-5"}}');
INSERT INTO "events" VALUES(15,'eval-ops','1a2d756a77c11e41fed54','approval_wanted',1798909110141032,'operator','{"outcome":"AWAITING_APPROVAL","run":"asked","tool":"ask","release":"r1","policy":"p0","epoch":1,"worker":"1a2d756a70611e41fed4a"}','4ab9b183a29d3d125b69ee6f824e6de99c6a1ba8940e4c37670f6374fefd76bc',NULL,'e28811dcb94a5d591736dfcbf902ab9d','{"args":{"amount":"4.50"},"defaults":{"order":null,"at":null,"currency":"usd"}}');
INSERT INTO "events" VALUES(16,'eval-ops','1a2d756a78411e41fed55','approval_wanted',1798909110148438,'operator','{"outcome":"AWAITING_APPROVAL","run":"asked","tool":"ask","release":"r1","policy":"p0","epoch":1,"worker":"1a2d756a70611e41fed4a"}','4573e9a6813342fe21e43c1997d013c273bde8241ccccaf5436a6d42c68a3abe',NULL,'e90456dfb12d4c4124674619e2b5ae70','{"args":{"amount":"5.50"},"defaults":{"order":null,"at":null,"currency":"usd"}}');
INSERT INTO "events" VALUES(17,'eval-ops','1a2d756a77c11e41fed54','approved',1798909110173078,'operator','{"outcome":"AUTHORIZED","release":"r1","policy":"p0","arguments":"623b47f2a17f39a3508f88519841e89e"}','6b501aa644c4676e0a55fc3f23da9421022dfb7596b70d8f23d0fc303b6f8009',NULL,'9b15bec4aff11d5933c088565a67380e','{"note":null}');
INSERT INTO "events" VALUES(18,'eval-ops','1a2d756a78411e41fed55','rejected',1798909110188595,'operator','{"outcome":"BLOCKED","release":"r1","policy":"p0","arguments":"5486c4a1d7f5c36eac7e5b9a5b9b9e95"}','7e065822ea20fc1949b1117e896bb9bbf3732f2c1be09f744e5663fe22026fe4',NULL,'a0a0f5a2b23cddd6040359c3724aecc0','{"reason":"too much"}');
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
INSERT INTO "evidence" VALUES(1,'eval-ops','sha256:7f5286f4535d1c8de103dd2f274806df012847079db1eb2cceffc171ea5c98be','eval','junit:reruns','operator',1798909109.311,'{"passed":1,"failed":0,"errored":0,"skipped":0,"format":"junit","attested":true}','[["flaky case","passed",""]]');
INSERT INTO "evidence" VALUES(2,'eval-ops','sha256:7f5286f4535d1c8de103dd2f274806df012847079db1eb2cceffc171ea5c98be','validation','validation','operator',1798909109.901,'{"passed":true,"failed":[]}','{"digest":"sha256:7f5286f4535d1c8de103dd2f274806df012847079db1eb2cceffc171ea5c98be","checks":[{"name":"schemas","status":"passed","detail":"4 tools; schemas, defaults and keys are sound","fix":null},{"name":"code","status":"passed","detail":"4 functions imported","fix":null},{"name":"context","status":"passed","detail":"804 tokens (a cautious estimate: prompts 9, tools 795, max_tokens 0) fit the window of 200,000 (genai-prices)","fix":null},{"name":"runtime","status":"passed","detail":"loads on Python 3.11.7","fix":null}],"credentials":[]}');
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
INSERT INTO "intents" VALUES('eval-ops','1a2d756a73011e41fed4c','interrupted',NULL,0,'5af6d75b90db2bb0a1f287a9be80e746.0',NULL,'bdf046dd12ec62746f9b3451292edc37',0,1,'pay','r1','p0',1,'SUCCEEDED','169c8f3cd0dc5e96586e47ab3c519d345bb2557e3c7773597b8ef1df00d6fcd3','1a2d756a73011e41fed4c','1a2d756a70611e41fed4a','1a2d756a73011e41fed4c',0,1,30.0,1798909110.066,1798909110.066,1798909140.066,1798909110.077,NULL,NULL,NULL,NULL,0,0,0,NULL,NULL,0);
INSERT INTO "intents" VALUES('eval-ops','1a2d756a74011e41fed4d','interrupted',NULL,0,'5af6d75b90db2bb0a1f287a9be80e746.1',NULL,'bdf046dd12ec62746f9b3451292edc37',0,1,'pay','r1','p0',1,'SUCCEEDED','9cc7b6f9b96fc445a662cc3e623ce453f16c6905b56f7c153e49ffc231201708','1a2d756a74011e41fed4d','1a2d756a70611e41fed4a','1a2d756a74011e41fed4d',0,1,30.0,1798909110.08,1798909110.08,1798909140.08,1798909110.088,NULL,NULL,NULL,NULL,0,0,0,NULL,NULL,0);
INSERT INTO "intents" VALUES('eval-ops','1a2d756a75011e41fed4f','unknown',NULL,0,'39889fdd843208b4b3f604d0bd65ccaa.0','39889fdd843208b4b3f604d0bd65ccaa','e85e4ef85dc877b5dbe70c80e82c5cc7',0,1,'pay','r1','p0',1,'UNKNOWN','0189fba433f913fe497fa6cadba6249451ffbfddf6c59e3ee54809739f0a5d2d','1a2d756a75011e41fed4f','1a2d756a70611e41fed4a','1a2d756a75011e41fed4f',0,1,30.0,1798909110.096,1798909110.096,1798909140.096,1798909110.098,NULL,NULL,NULL,NULL,1,0,0,NULL,NULL,0);
INSERT INTO "intents" VALUES('eval-ops','1a2d756a75c11e41fed51','keyed',NULL,0,'13be533a3d3bf1fa4b503b1652543d2c:b869dbb19ba674a4fef8e294d9a7f97f','13be533a3d3bf1fa4b503b1652543d2c','b869dbb19ba674a4fef8e294d9a7f97f',1,1,'once','r1','p0',1,'SUCCEEDED','6a1bd3d2fc4333a45d5f7002665af5449e912e04cd275521eafba6597e5c146f','1a2d756a75c11e41fed51','1a2d756a70611e41fed4a','1a2d756a75c11e41fed51',0,1,30.0,1798909110.108,1798909110.108,1798909140.108,1798909110.115,NULL,NULL,NULL,NULL,0,0,0,NULL,NULL,0);
INSERT INTO "intents" VALUES('eval-ops','1a2d756a76511e41fed52','keyed',NULL,0,'868f63bd7182c2d0b3131af1119f3840:638e68387fe842b296ee377bb8990a28','868f63bd7182c2d0b3131af1119f3840','638e68387fe842b296ee377bb8990a28',1,1,'once','r1','p0',1,'SUCCEEDED','0c090f0c4917ee7ca9c1532a53d71337e7d49490769ffb22e6f791e685df4ad2','1a2d756a76511e41fed52','1a2d756a70611e41fed4a','1a2d756a76511e41fed52',0,1,30.0,1798909110.117,1798909110.117,1798909140.117,1798909110.128,NULL,NULL,NULL,NULL,0,0,0,NULL,NULL,0);
INSERT INTO "intents" VALUES('eval-ops','1a2d756a77c11e41fed54','asked',NULL,0,'ae69d12e5ba444dc1df870cb459dbe6a.0',NULL,'623b47f2a17f39a3508f88519841e89e',0,1,'ask','r1','p0',1,'AUTHORIZED','6b501aa644c4676e0a55fc3f23da9421022dfb7596b70d8f23d0fc303b6f8009','1a2d756a77c11e41fed54','1a2d756a70611e41fed4a','1a2d756a77c11e41fed54',0,0,30.0,1798909110.141,1798909110.141,1798909140.141,NULL,'approved','operator',NULL,NULL,0,0,0,NULL,NULL,0);
INSERT INTO "intents" VALUES('eval-ops','1a2d756a78411e41fed55','asked',NULL,0,'a8aa984621513f4273b330ffc685b7c7.0',NULL,'5486c4a1d7f5c36eac7e5b9a5b9b9e95',0,1,'ask','r1','p0',1,'BLOCKED','7e065822ea20fc1949b1117e896bb9bbf3732f2c1be09f744e5663fe22026fe4','1a2d756a78411e41fed55','1a2d756a70611e41fed4a','1a2d756a78411e41fed55',0,0,30.0,1798909110.148,1798909110.148,1798909140.148,NULL,'rejected','operator',NULL,NULL,0,0,0,NULL,NULL,0);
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
INSERT INTO "releases" VALUES('eval-ops','r1',1,'sha256:7f5286f4535d1c8de103dd2f274806df012847079db1eb2cceffc171ea5c98be',NULL,'operator','a test',1798909109.247,1,'active',1,1,0,NULL,NULL,'{"agent":"eval-ops","tools":{"launch":{"schema":{"type":"object","properties":{"case_ids":{"type":"array","items":{"type":"string"}}},"required":["case_ids"],"additionalProperties":false},"schema_path":null,"schema_inline":true,"description":"","code":{"cluster.py":"sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db"},"packages":[],"python":"cluster:launch","effect":"write","key":null,"idempotent":false,"key_lifetime":null,"reconcile":"cluster:find","compensate":"cluster:cancel","reconcile_compensation":null,"owner":"eval-infra","approval":false,"destinations":[],"credentials":{},"timeout":null,"on_error":"unknown"},"pay":{"schema":{"additionalProperties":false,"properties":{"amount":{"anyOf":[{"type":"number"},{"type":"string"}]},"order":{"anyOf":[{"format":"uuid","type":"string"},{"type":"null"}],"default":null},"at":{"anyOf":[{"format":"date-time","type":"string"},{"type":"null"}],"default":null},"currency":{"default":"usd","type":"string"}},"required":["amount"],"type":"object"},"schema_path":null,"schema_inline":false,"description":"","code":{"cluster.py":"sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db","payments.py":"sha256:968d7469dc3a1f7e2931fe1056385dcd9a5853b35c1d1023f65ab4fc5fb310e4"},"packages":[],"python":"payments:pay","effect":"write","key":null,"idempotent":false,"key_lifetime":null,"reconcile":null,"compensate":null,"reconcile_compensation":null,"owner":null,"approval":false,"destinations":[],"credentials":{},"timeout":null,"on_error":"unknown"},"once":{"schema":{"additionalProperties":false,"properties":{"amount":{"anyOf":[{"type":"number"},{"type":"string"}]},"order":{"anyOf":[{"format":"uuid","type":"string"},{"type":"null"}],"default":null},"at":{"anyOf":[{"format":"date-time","type":"string"},{"type":"null"}],"default":null},"currency":{"default":"usd","type":"string"}},"required":["amount"],"type":"object"},"schema_path":null,"schema_inline":false,"description":"","code":{"cluster.py":"sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db","payments.py":"sha256:968d7469dc3a1f7e2931fe1056385dcd9a5853b35c1d1023f65ab4fc5fb310e4"},"packages":[],"python":"payments:pay","effect":"write","key":"once:{order}:{at}","idempotent":false,"key_lifetime":null,"reconcile":null,"compensate":null,"reconcile_compensation":null,"owner":null,"approval":false,"destinations":[],"credentials":{},"timeout":null,"on_error":"unknown"},"ask":{"schema":{"additionalProperties":false,"properties":{"amount":{"anyOf":[{"type":"number"},{"type":"string"}]},"order":{"anyOf":[{"format":"uuid","type":"string"},{"type":"null"}],"default":null},"at":{"anyOf":[{"format":"date-time","type":"string"},{"type":"null"}],"default":null},"currency":{"default":"usd","type":"string"}},"required":["amount"],"type":"object"},"schema_path":null,"schema_inline":false,"description":"","code":{"cluster.py":"sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db","payments.py":"sha256:968d7469dc3a1f7e2931fe1056385dcd9a5853b35c1d1023f65ab4fc5fb310e4"},"packages":[],"python":"payments:pay","effect":"write","key":null,"idempotent":false,"key_lifetime":null,"reconcile":null,"compensate":null,"reconcile_compensation":null,"owner":null,"approval":true,"destinations":[],"credentials":{},"timeout":null,"on_error":"unknown"}},"model":{"id":"anthropic/claude-sonnet-4-5-20250929","pinned":null,"context_window":null,"tokenizer":null,"retires":null,"fallbacks":[]},"sampling":{},"prompts":{"system":{"path":"system.md","text":"Re-run the flaky cases."}},"limits":{"timeout":30.0,"retries":2,"queue":1000},"runtime":{"python":null,"packages":[],"check":[],"watch":[],"openclaw":null,"credentials":[]},"environment":{"workspace":null,"browser_profile":null,"network":null,"state_path":null},"files":{},"contract":{"state":{"writes":1,"reads":[1],"schema":null,"schema_path":null,"reader":null},"queue":{"writes":1,"reads":[1],"schema":null,"schema_path":null,"reader":null},"checks":{},"code":{},"migrations":[],"in_flight":"replan","independent":[]}}');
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
INSERT INTO "runs" VALUES('eval-ops','asked',NULL,'r1','WAITING',0,NULL,'1a2d756a70611e41fed4a',1,NULL,NULL,0,NULL,NULL,NULL,1798909110.135,1798909110.152,NULL,NULL);
INSERT INTO "runs" VALUES('eval-ops','interrupted',NULL,'r1','INTERRUPTED',0,NULL,'1a2d756a70611e41fed4a',1,NULL,NULL,1,NULL,NULL,NULL,1798909110.059,1798909110.092,NULL,NULL);
INSERT INTO "runs" VALUES('eval-ops','keyed',NULL,'r1','FINISHED',0,NULL,'1a2d756a70611e41fed4a',1,NULL,NULL,0,NULL,NULL,NULL,1798909110.104,1798909110.134,NULL,NULL);
INSERT INTO "runs" VALUES('eval-ops','unknown',NULL,'r1','WAITING',0,NULL,'1a2d756a70611e41fed4a',1,NULL,NULL,0,NULL,NULL,NULL,1798909110.095,1798909110.1,NULL,NULL);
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
INSERT INTO "workers" VALUES('eval-ops','1a2d756a70611e41fed4a','worker','r1',1798909110.225,'{"files":{"cluster.py":"sha256:949f954af3f9b63a1d4126893f21592b7cc53077bd7fdf387f5e3eeaa045a5db","payments.py":"sha256:968d7469dc3a1f7e2931fe1056385dcd9a5853b35c1d1023f65ab4fc5fb310e4"},"python":"3.11.7","packages":{},"environment":{"workspace":null,"browser_profile":null,"network":null,"state_path":null},"migrations":[],"credentials":[],"refusals":{},"supervises":false}');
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
