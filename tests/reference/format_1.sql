-- Data as format 1 wrote it. It must go on opening, so a new format gets a new file.
CREATE TABLE sema_journal_format (version INTEGER);
CREATE TABLE sema_runs_format (version INTEGER);
CREATE TABLE sema_checkpoints_format (version INTEGER);
CREATE TABLE sema_agents_format (version INTEGER);
CREATE TABLE sema_tool_results_format (version INTEGER);
INSERT INTO sema_journal_format VALUES (1);
INSERT INTO sema_runs_format VALUES (1);
INSERT INTO sema_checkpoints_format VALUES (1);
INSERT INTO sema_agents_format VALUES (1);
INSERT INTO sema_tool_results_format VALUES (1);

CREATE TABLE sema_journal_entries (scope TEXT, run_id TEXT, ordinal BIGINT, entry TEXT, PRIMARY KEY (scope, run_id, ordinal));
INSERT INTO sema_journal_entries VALUES ('s', 'r', 3, '{"callKey":"3:h","result":{"result":"é\u0000"}}');
CREATE TABLE sema_journal_claims (scope TEXT, source_run_id TEXT, holder TEXT, expires_at BIGINT, PRIMARY KEY (scope, source_run_id));
INSERT INTO sema_journal_claims VALUES ('s', 'source', 'A', 32503680000000);

CREATE TABLE sema_runs (id TEXT PRIMARY KEY, scope TEXT, rev BIGINT, status TEXT, created_at BIGINT, session TEXT, summary TEXT, run TEXT);
INSERT INTO sema_runs VALUES ('r', 's', 2, 'failed', 1, '"x"', '{"id":"r","tokens":7}', '{"id":"r","scope":"s"}');

CREATE TABLE sema_checkpoints (token TEXT PRIMARY KEY, scope TEXT, status TEXT, decision TEXT, record TEXT);
INSERT INTO sema_checkpoints VALUES ('t', 's', 'resolved', '{"ok":true}', '{"token":"t","status":"pending"}');

CREATE TABLE sema_agents (scope TEXT, handle TEXT, rev BIGINT, record TEXT, PRIMARY KEY (scope, handle));
INSERT INTO sema_agents VALUES ('s', 'h', 2, '{"handle":"h","rev":2}');

CREATE TABLE sema_tool_results (ref TEXT PRIMARY KEY, output TEXT);
INSERT INTO sema_tool_results VALUES ('ref', '"text"');
