SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

SET default_tablespace = '';

SET default_table_access_method = heap;

CREATE TABLE public.sluiceway_api_keys (
    id text NOT NULL,
    digest text NOT NULL,
    account text NOT NULL,
    name text,
    routes text,
    max_priority smallint NOT NULL,
    created_at double precision NOT NULL,
    expires_at double precision,
    revoked_at double precision
);


CREATE TABLE public.sluiceway_attempts (
    job_id text NOT NULL,
    number integer NOT NULL,
    started_at double precision NOT NULL,
    day text NOT NULL,
    account text NOT NULL,
    run text NOT NULL,
    entity text,
    prompt_version text,
    provider text NOT NULL,
    model text NOT NULL,
    billing text NOT NULL,
    hold bigint DEFAULT '0'::bigint NOT NULL,
    cost bigint DEFAULT '0'::bigint NOT NULL,
    input_tokens bigint DEFAULT '0'::bigint NOT NULL,
    cached_tokens bigint DEFAULT '0'::bigint NOT NULL,
    cache_write_tokens bigint DEFAULT '0'::bigint NOT NULL,
    output_tokens bigint DEFAULT '0'::bigint NOT NULL,
    reasoning_tokens bigint DEFAULT '0'::bigint NOT NULL,
    latency_ms integer,
    price text,
    error text,
    error_message text,
    request text,
    response text,
    settled_at double precision,
    request_id text,
    batch text,
    discount bigint DEFAULT '0'::bigint NOT NULL,
    CONSTRAINT sluiceway_only_billed_costs CHECK (((billing = 'billed'::text) OR ((billing = ANY (ARRAY['held'::text, 'uncertain'::text, 'rejected'::text, 'unsent'::text])) AND (cost = 0))))
);


CREATE TABLE public.sluiceway_batch_lines (
    batch text NOT NULL,
    "position" integer NOT NULL,
    job_id text NOT NULL,
    number integer,
    size bigint DEFAULT '0'::bigint NOT NULL
);


CREATE TABLE public.sluiceway_batches (
    id text NOT NULL,
    scope text NOT NULL,
    provider text NOT NULL,
    model text NOT NULL,
    packed_with text NOT NULL,
    state text NOT NULL,
    created_at double precision NOT NULL,
    deadline_at double precision,
    lines bigint DEFAULT '0'::bigint NOT NULL,
    done bigint DEFAULT '0'::bigint NOT NULL,
    input_tokens bigint DEFAULT '0'::bigint NOT NULL,
    output_tokens bigint DEFAULT '0'::bigint NOT NULL,
    enqueued_tokens bigint DEFAULT '0'::bigint NOT NULL,
    provider_id text,
    sent_at double precision,
    withdrawn_at double precision,
    withdrawn_for text,
    ending text,
    error text,
    error_kind text,
    error_since double precision,
    ended_at double precision
);


CREATE TABLE public.sluiceway_budgets (
    period text NOT NULL,
    scope text NOT NULL,
    cap bigint,
    spent bigint DEFAULT '0'::bigint NOT NULL,
    uncertain bigint DEFAULT '0'::bigint NOT NULL,
    held bigint DEFAULT '0'::bigint NOT NULL,
    warned boolean DEFAULT false NOT NULL,
    exhausted boolean DEFAULT false NOT NULL
);


CREATE TABLE public.sluiceway_jobs (
    id text NOT NULL,
    state text NOT NULL,
    scope text NOT NULL,
    priority smallint NOT NULL,
    account text NOT NULL,
    run text NOT NULL,
    key text,
    entity text,
    prompt_version text,
    route text NOT NULL,
    request text,
    canvas text,
    fingerprint text NOT NULL,
    live_key text,
    conversation text,
    occurrence integer,
    retry_of text,
    created_at double precision NOT NULL,
    deadline_at double precision,
    line text NOT NULL,
    turn bigint,
    due_at double precision,
    waiting_for text,
    input_estimate integer NOT NULL,
    max_tokens integer,
    hold_needed bigint DEFAULT '0'::bigint NOT NULL,
    released_at double precision,
    published_at double precision,
    lease text,
    lease_until double precision,
    passes bigint DEFAULT '0'::bigint NOT NULL,
    deaths bigint DEFAULT '0'::bigint NOT NULL,
    attempts bigint DEFAULT '0'::bigint NOT NULL,
    cost bigint DEFAULT '0'::bigint NOT NULL,
    progress text,
    cache_key text,
    finished_at double precision,
    reply text,
    provider text,
    model text,
    source text,
    degraded boolean DEFAULT false NOT NULL,
    saved bigint DEFAULT '0'::bigint NOT NULL,
    error text,
    error_message text,
    trace text,
    has_fallback boolean,
    vectors bytea,
    CONSTRAINT sluiceway_only_waiting_waits CHECK (((state = 'waiting'::text) OR ((turn IS NULL) AND (due_at IS NULL)))),
    CONSTRAINT sluiceway_state_has_its_mark CHECK (
CASE state
    WHEN 'queued'::text THEN (published_at IS NOT NULL)
    WHEN 'waiting'::text THEN ((turn IS NOT NULL) OR (due_at IS NOT NULL))
    WHEN 'running'::text THEN (lease_until IS NOT NULL)
    WHEN 'succeeded'::text THEN (source IS NOT NULL)
    ELSE (error IS NOT NULL)
END),
    CONSTRAINT sluiceway_state_is_known CHECK (
CASE
    WHEN (finished_at IS NULL) THEN (state = ANY (ARRAY['queued'::text, 'waiting'::text, 'running'::text]))
    ELSE (state = ANY (ARRAY['succeeded'::text, 'failed'::text, 'cancelled'::text]))
END)
)
WITH (toast_tuple_target='800', autovacuum_vacuum_scale_factor='0.02');
ALTER TABLE ONLY public.sluiceway_jobs ALTER COLUMN vectors SET STORAGE EXTERNAL;


CREATE TABLE public.sluiceway_overrides (
    subject text NOT NULL,
    name text NOT NULL,
    value text NOT NULL
);


CREATE TABLE public.sluiceway_run_providers (
    run text NOT NULL,
    since double precision NOT NULL,
    providers text NOT NULL
);


CREATE TABLE public.sluiceway_totals (
    day_start double precision NOT NULL,
    digest text NOT NULL,
    day text NOT NULL,
    account text NOT NULL,
    run text,
    provider text,
    model text,
    prompt_version text,
    calls bigint DEFAULT '0'::bigint NOT NULL,
    input_tokens bigint DEFAULT '0'::bigint NOT NULL,
    output_tokens bigint DEFAULT '0'::bigint NOT NULL,
    cached_tokens bigint DEFAULT '0'::bigint NOT NULL,
    reasoning_tokens bigint DEFAULT '0'::bigint NOT NULL,
    cost bigint DEFAULT '0'::bigint NOT NULL,
    uncertain bigint DEFAULT '0'::bigint NOT NULL,
    saved bigint DEFAULT '0'::bigint NOT NULL,
    batched_calls bigint DEFAULT '0'::bigint NOT NULL,
    batch_saved bigint DEFAULT '0'::bigint NOT NULL
);


CREATE TABLE public.sluiceway_version (
    version_num character varying(32) NOT NULL
);


INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-33c8-7613-98b2-16dfeaf1b48c', 1, 1798693926.1484046, '2026-12-31', 'default', '', NULL, NULL, 'main', 'sim', 'billed', 2076000, 14600, 100, 60, 0, 20, 5, 62, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"Reuse me"}],"max_completion_tokens":4096}', '{"id":"chatcmpl-662997ea8909401990382716abe6bfdf","object":"chat.completion","created":1798693926,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":"Simulated answer to: Reuse me","refusal":null},"finish_reason":"stop"}],"usage":{"prompt_tokens":100,"completion_tokens":20,"total_tokens":120,"prompt_tokens_details":{"cached_tokens":60,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":5}}}', NULL, 'req_662997ea8909401990382716abe6bfdf', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-37a7-7406-926f-6ff091fd48a4', 1, 1798693927.0570493, '2026-12-31', 'acme', 'fields', 'ticket:7', 'v2', 'main', 'sim', 'billed', 168100, 11000, 10, 0, 0, 20, 0, 67, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"system","content":"Be brief"},{"role":"user","content":"Triage"}],"seed":7,"temperature":0.5,"max_completion_tokens":50,"response_format":{"type":"json_schema","json_schema":{"name":"answer","strict":true,"schema":{"type":"object","properties":{"team":{"type":"string"}},"required":["team"],"additionalProperties":false}}},"stream":true,"stream_options":{"include_usage":true}}', '{"object":"chat.completion","id":"chatcmpl-101a72c04bb94ed7a442de5da243f570","created":1798693927,"model":"sim","service_tier":"default","usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}},"choices":[{"index":0,"message":{"content":"{\"team\": \"river lantern\"}","role":"assistant"},"finish_reason":"stop"}]}', NULL, 'req_101a72c04bb94ed7a442de5da243f570', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-3a2c-770a-b6d6-c12501e4e4b1', 1, 1798693927.5697055, '2026-12-31', 'Café & Co', '', NULL, NULL, 'main', 'sim', 'billed', 2078200, 11000, 10, 0, 0, 20, 0, 40, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"It''s \\ \"ж\" \u0000 🌊\n-- %s :name"}],"max_completion_tokens":4096}', '{"id":"chatcmpl-7ddb9b357f494072af4b37c644022072","object":"chat.completion","created":1798693927,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":"Simulated answer to: It''s \\ \"ж\" \u0000 🌊\n-- %s :name","refusal":null},"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_7ddb9b357f494072af4b37c644022072', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-3b56-75d5-929c-7114018e4bb8', 1, 1798693927.8439097, '2026-12-31', 'default', '', NULL, NULL, 'main', 'sim', 'billed', 2186100, 11000, 10, 0, 0, 20, 0, 5, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"Weather?"}],"tools":[{"type":"function","function":{"name":"weather","parameters":{}}}],"max_completion_tokens":4096}', '{"id":"chatcmpl-8cb8c9f3150f45d28395f8c63d5c368e","object":"chat.completion","created":1798693927,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":null,"refusal":null,"tool_calls":[{"id":"call_0","type":"function","function":{"name":"weather","arguments":"{\"city\": \"Oslo\"}"}}]},"finish_reason":"tool_calls"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_8cb8c9f3150f45d28395f8c63d5c368e', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-3bec-77f2-afd1-064a7fafe8f5', 1, 1798693928.0076756, '2026-12-31', 'default', '', 'chat:1', NULL, 'main', 'sim', 'billed', 2076000, 11000, 10, 0, 0, 20, 0, 6, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"I am Ada"}],"max_completion_tokens":4096}', '{"id":"chatcmpl-59809af915b0499792ed8ab0eef3dd5b","object":"chat.completion","created":1798693928,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":"Simulated answer to: I am Ada","refusal":null},"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_59809af915b0499792ed8ab0eef3dd5b', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-3c98-73e3-91d0-2b678959ca90', 1, 1798693928.2001429, '2026-12-31', 'default', '', 'chat:1', NULL, 'main', 'sim', 'billed', 2083000, 11000, 10, 0, 0, 20, 0, 8, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"I am Ada"},{"role":"assistant","content":"Simulated answer to: I am Ada"},{"role":"user","content":"Who am I?"}],"max_completion_tokens":4096}', '{"id":"chatcmpl-0447663ef7454184af4393c0258d841a","object":"chat.completion","created":1798693928,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":"Simulated answer to: Who am I?","refusal":null},"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_0447663ef7454184af4393c0258d841a', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-3dd6-7386-b119-f9f34c6c2dff', 1, 1798693928.5399432, '2026-12-31', 'default', '', NULL, NULL, 'main', 'sim', 'billed', 2075800, 11000, 10, 0, 0, 20, 0, 28, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', 'refusal', 'The model refused: I cannot help with that.', '{"model":"sim","messages":[{"role":"user","content":"Refuse"}],"max_completion_tokens":4096}', '{"id":"chatcmpl-582f587b3e7047b3b0802dc804d7ac55","object":"chat.completion","created":1798693928,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":null,"refusal":"I cannot help with that."},"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_582f587b3e7047b3b0802dc804d7ac55', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-3f0c-7247-aeb1-5880f3b05e30', 1, 1798693928.9414623, '2026-12-31', 'default', '', NULL, NULL, 'once', 'sim', 'uncertain', 2075500, 0, 0, 0, 0, 0, 0, 29, NULL, 'network', 'ClientPayloadError: Response payload is not completed: <TransferEncodingError: 400, message=''Not enough data to satisfy transfer length header.''>', '{"model":"sim","messages":[{"role":"user","content":"Cut"}],"max_completion_tokens":4096}', NULL, NULL, NULL, NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-4073-76bb-9cf6-4366a2a504e1', 1, 1798693929.2619548, '2026-12-31', 'broke', '', NULL, NULL, 'once', 'sim', 'uncertain', 2075500, 0, 0, 0, 0, 0, 0, 2, NULL, 'network', 'ClientPayloadError: Response payload is not completed: <TransferEncodingError: 400, message=''Not enough data to satisfy transfer length header.''>', '{"model":"sim","messages":[{"role":"user","content":"Cut"}],"max_completion_tokens":4096}', NULL, NULL, NULL, NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-430b-732d-a439-6c8cfb04885f', 1, 1798693929.8556566, '2026-12-31', 'default', '', NULL, NULL, 'main', 'sim', 'billed', 2113200, 11000, 10, 0, 0, 20, 0, 9, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"\u005bthe job''s text c9677fc4dd0dc1db990f2bd7]"}],"max_completion_tokens":4096}', '{"id":"chatcmpl-57db712f8b62493ab281cebbd20aeae8","object":"chat.completion","created":1798693929,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":"\u005bthe job''s text ee4ab306dede8c1546900096]","refusal":null},"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_57db712f8b62493ab281cebbd20aeae8', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-41ed-70a9-ac70-35c91623ce8f', 1, 1798693929.5313683, '2026-12-31', 'default', '', NULL, NULL, 'main', 'sim', 'billed', 2076100, 11000, 10, 0, 0, 20, 0, 16, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, NULL, NULL, NULL, 'req_15c6c25f74334e6ca5f467a7c9617a80', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-52f0-7539-a785-bf57204055cb', 1, 1798693933.8635275, '2026-12-31', 'default', '', NULL, NULL, 'slow', 'sim', 'billed', 2075700, 11000, 10, 0, 0, 20, 0, 7, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"Ahead"}],"max_completion_tokens":4096}', '{"id":"chatcmpl-12ac1e15a9374867a0b7a492a499e1c9","object":"chat.completion","created":1798693933,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":"Simulated answer to: Ahead","refusal":null},"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_12ac1e15a9374867a0b7a492a499e1c9', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-5365-736e-bc2a-d8808e8bc718', 1, 1798693934.0012143, '2026-12-31', 'default', '', NULL, NULL, 'main', 'sim', 'held', 2075600, 0, 0, 0, 0, 0, 0, NULL, NULL, NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"Hang"}],"max_completion_tokens":4096}', NULL, NULL, NULL, NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-5624-7693-bd75-91901e0feadd', 1, 1798693934.726085, '2026-12-31', 'default', '', NULL, NULL, 'main', 'sim', 'rejected', 2075700, 0, 0, 0, 0, 0, 0, 15, NULL, 'server', 'HTTP 500: The server had an error with your request.', '{"model":"sim","messages":[{"role":"user","content":"Flaky"}],"max_completion_tokens":4096}', '{"error":{"message":"The server had an error with your request.","type":"server_error","param":null,"code":null}}', NULL, NULL, NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-5758-7202-a897-1f127cb74c36', 1, 1798693935.005484, '2026-12-31', 'default', '', NULL, NULL, 'main', 'sim', 'billed', 2075800, 11000, 10, 0, 0, 20, 0, 3007, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"Untold"}],"max_completion_tokens":4096}', '{"id":"chatcmpl-efb75dbe15b54cc98fd84c12ebc62f57","object":"chat.completion","created":1798693938,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":"Simulated answer to: Untold","refusal":null},"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_efb75dbe15b54cc98fd84c12ebc62f57', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-43c8-7051-808b-950fb9ce26f3', 1, 1798693929.9988132, '2026-12-31', 'default', '', NULL, NULL, 'embeddings', 'sim', 'billed', 1400, 1000, 10, 0, 0, 0, 0, 7, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"encoding_format":"base64","dimensions":4,"model":"sim","input":["One","Two"]}', '{"object":"list","model":"sim","usage":{"prompt_tokens":10,"total_tokens":10}}', NULL, 'req_09e7a54d87bdc1f70442027aaf1fa95b', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-444e-7486-a3b8-86f1df35ac3b', 1, 1798693930.473556, '2026-12-31', 'default', '', NULL, NULL, 'main', 'sim', 'billed', 1038250, 5500, 10, 0, 0, 20, 0, NULL, '{"tier":"batch","input":"0.05","output":"0.25","cached_input":"0.005","cache_write":"0.05","reasoning":"0.25"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"At half price"}],"max_completion_tokens":4096}', '{"id":"chatcmpl-b9f858af42404b528101319d7a8b0745","object":"chat.completion","created":1798693930,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":"Simulated answer to: At half price","refusal":null},"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_e945375a48864e748c9bf7de0041f0aa-0', 'e945375a48864e748c9bf7de0041f0aa', 5500);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-4e3b-70c5-a6af-a870265f225b', 1, 1798693932.7469463, '2026-12-31', 'default', 'monday', NULL, NULL, 'main', 'sim', 'billed', 2075700, 11000, 10, 0, 0, 20, 0, 8, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"Row a"}],"max_completion_tokens":4096}', '{"id":"chatcmpl-e181e5d8f789484eb354cb0d868c0049","object":"chat.completion","created":1798693932,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":"Simulated answer to: Row a","refusal":null},"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_e181e5d8f789484eb354cb0d868c0049', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-4e3b-70c5-a6af-a871413a4e05', 1, 1798693932.7848167, '2026-12-31', 'default', 'monday', NULL, NULL, 'main', 'sim', 'billed', 2075700, 11000, 10, 0, 0, 20, 0, 33, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"Row b"}],"max_completion_tokens":4096}', '{"id":"chatcmpl-12959887051845029414c751ac210771","object":"chat.completion","created":1798693932,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":"Simulated answer to: Row b","refusal":null},"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_12959887051845029414c751ac210771', NULL, 0);
INSERT INTO public.sluiceway_attempts VALUES ('01a2ca83-4775-70b9-8cb1-64a4d897c37f', 1, 1798693930.976334, '2026-12-31', 'default', '', NULL, NULL, 'main', 'sim', 'billed', 2185800, 11000, 10, 0, 0, 20, 0, 6, '{"tier":"default","input":"0.1","output":"0.5","cached_input":"0.01","cache_write":"0.1","reasoning":"0.5"}', NULL, NULL, '{"model":"sim","messages":[{"role":"user","content":"Named"}],"max_completion_tokens":4096,"response_format":{"type":"json_schema","json_schema":{"name":"label","schema":{"type":"object","properties":{"team":{"type":"string"}},"required":["team"]}}}}', '{"id":"chatcmpl-38c7454790ff4e0a9b8da246eda40b65","object":"chat.completion","created":1798693931,"model":"sim","service_tier":"default","choices":[{"index":0,"message":{"role":"assistant","content":"{\"team\": \"mill ferry\"}","refusal":null},"finish_reason":"stop"}],"usage":{"prompt_tokens":10,"completion_tokens":20,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}', NULL, 'req_38c7454790ff4e0a9b8da246eda40b65', NULL, 0);


INSERT INTO public.sluiceway_batches VALUES ('e945375a48864e748c9bf7de0041f0aa', '', 'main', 'sim', '{"settings":{"kind":"openai","api":null,"vendor":"generic"},"prices":{"tiers":{"default":[{"start":0,"input":"0.10","cached_input":"0.01","cache_write":"0.10","output":"0.50","reasoning":"0.50"}],"batch":[{"start":0,"input":"0.050","cached_input":"0.005","cache_write":"0.050","output":"0.250","reasoning":"0.250"}],"flex":[{"start":0,"input":"0.050","cached_input":"0.005","cache_write":"0.050","output":"0.250","reasoning":"0.250"}],"priority":[{"start":0,"input":"0.20","cached_input":"0.02","cache_write":"0.20","output":"1.00","reasoning":"1.00"}]},"reasoning_allowance":0,"low_detail_tokens":3000}}', 'ended', 1798693930.4235222, NULL, 1, 1, 4, 4096, 4, 'batch_39ad208ed4274d71a1d81cd6d38d997a', 1798693930.6603165, NULL, NULL, 'read', NULL, NULL, NULL, 1798693931.0123942);


INSERT INTO public.sluiceway_budgets VALUES ('2026-12-31', 'account:frozen', 0, 0, 0, 0, false, false);
INSERT INTO public.sluiceway_budgets VALUES ('2026-12-31', 'account:broke', 3000000, 0, 2075500, 0, false, true);
INSERT INTO public.sluiceway_budgets VALUES ('2026-12', 'account:acme', NULL, 11000, 0, 0, false, false);
INSERT INTO public.sluiceway_budgets VALUES ('2026-12-31', 'account:acme', NULL, 11000, 0, 0, false, false);
INSERT INTO public.sluiceway_budgets VALUES ('total', 'run:fields', NULL, 11000, 0, 0, false, false);
INSERT INTO public.sluiceway_budgets VALUES ('2026-12', 'account:Café & Co', NULL, 11000, 0, 0, false, false);
INSERT INTO public.sluiceway_budgets VALUES ('2026-12-31', 'account:Café & Co', NULL, 11000, 0, 0, false, false);
INSERT INTO public.sluiceway_budgets VALUES ('2026-12', 'account:default', NULL, 142100, 2075500, 2075600, false, false);
INSERT INTO public.sluiceway_budgets VALUES ('2026-12-31', 'account:default', NULL, 142100, 2075500, 2075600, false, false);
INSERT INTO public.sluiceway_budgets VALUES ('2026-12', 'overall', 200000000000, 164100, 4151000, 2075600, false, false);
INSERT INTO public.sluiceway_budgets VALUES ('2026-12-31', 'overall', 10000000000, 164100, 4151000, 2075600, false, false);
INSERT INTO public.sluiceway_budgets VALUES ('2026-12', 'account:broke', NULL, 0, 2075500, 0, false, false);
INSERT INTO public.sluiceway_budgets VALUES ('total', 'run:monday', 5000000000, 22000, 0, 0, false, false);


INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-33c8-7613-98b2-16dfeaf1b48c', 'succeeded', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Reuse me"}]}', NULL, '30799eb8b58e4f634278695baa5a81cb', NULL, NULL, NULL, NULL, 1798693925.8309734, NULL, 'quota:main', NULL, NULL, NULL, 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 14600, NULL, '8d0c7734e147307f6cf60350c1968b57', 1798693926.4303598, '{"job_id":"01a2ca83-33c8-7613-98b2-16dfeaf1b48c","text":"Simulated answer to: Reuse me","finish_reason":"stop","provider":"main","model":"sim","source":"provider","input_tokens":100,"cached_tokens":60,"output_tokens":20,"reasoning_tokens":5,"latency_ms":62,"attempts":1,"cost_usd":"0.0000146","request_id":"req_662997ea8909401990382716abe6bfdf"}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-36cd-7170-ade1-874fd71b79f0', 'succeeded', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Reuse me"}]}', NULL, '30799eb8b58e4f634278695baa5a81cb', NULL, NULL, NULL, NULL, 1798693926.6043098, NULL, 'quota:main', NULL, NULL, NULL, 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 0, 0, NULL, '8d0c7734e147307f6cf60350c1968b57', 1798693926.6509314, '{"job_id":"01a2ca83-36cd-7170-ade1-874fd71b79f0","text":"Simulated answer to: Reuse me","finish_reason":"stop","provider":"main","model":"sim","source":"cache","input_tokens":100,"cached_tokens":60,"output_tokens":20,"reasoning_tokens":5,"latency_ms":62,"request_id":"req_662997ea8909401990382716abe6bfdf"}', 'main', 'sim', 'cache', false, 14600, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-37a7-7406-926f-6ff091fd48a4', 'succeeded', '', 0, 'acme', 'fields', 'every-field', 'ticket:7', 'v2', 'main', '{"messages":[{"role":"system","content":"Be brief"},{"role":"user","content":"Triage"}],"priority":"high","route":"main","max_tokens":50,"temperature":0.5,"params":{"seed":7},"schema":{"type":"object","properties":{"team":{"type":"string"}},"required":["team"]},"fallback":{"team":"none"},"account":"acme","run":"fields","key":"every-field","entity":"ticket:7","history":2,"prompt_version":"v2","metadata":{"order":7},"deadline":1000000000.0,"cache":false,"stream":true}', NULL, 'a10c1c87ce7b31585a93197e452bcdea', 'd880eb80598f5f09895f46a434ea45a1', 'e18c378fb488ff1c74bbc8c73a1f511f', NULL, NULL, 1798693926.8221698, NULL, 'quota:main', NULL, NULL, NULL, 23, 50, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, NULL, 1798693927.4088593, '{"job_id":"01a2ca83-37a7-7406-926f-6ff091fd48a4","text":"{\"team\": \"river lantern\"}","data":{"team":"river lantern"},"finish_reason":"stop","provider":"main","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"latency_ms":67,"attempts":1,"cost_usd":"0.000011","request_id":"req_101a72c04bb94ed7a442de5da243f570"}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, true, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-3a2c-770a-b6d6-c12501e4e4b1', 'succeeded', '', 1, 'Café & Co', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"It''s \\ \"ж\" \u0000 🌊\n-- %s :name"}],"account":"Café & Co"}', NULL, '70e290e990620e9c53c5ef500e6ddbf2', NULL, NULL, NULL, NULL, 1798693927.467624, NULL, 'quota:main', NULL, NULL, NULL, 8, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, '9da7b049dcbfb791d7c57a98e9b14d0c', 1798693927.661044, '{"job_id":"01a2ca83-3a2c-770a-b6d6-c12501e4e4b1","text":"Simulated answer to: It''s \\ \"ж\" \u0000 🌊\n-- %s :name","finish_reason":"stop","provider":"main","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"latency_ms":40,"attempts":1,"cost_usd":"0.000011","request_id":"req_7ddb9b357f494072af4b37c644022072"}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-3b56-75d5-929c-7114018e4bb8', 'succeeded', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Weather?"}],"params":{"tools":[{"type":"function","function":{"name":"weather","parameters":{}}}]}}', NULL, '5c4c30d4473a5b0d3ec5f5dce56357dc', NULL, NULL, NULL, NULL, 1798693927.7653675, NULL, 'quota:main', NULL, NULL, NULL, 19, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, 'c9bb678f6a3e472e747fc0b5ecc2708e', 1798693927.8875449, '{"job_id":"01a2ca83-3b56-75d5-929c-7114018e4bb8","text":"","tool_calls":[{"id":"call_0","type":"function","function":{"name":"weather","arguments":"{\"city\": \"Oslo\"}"}}],"finish_reason":"tool_calls","provider":"main","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"latency_ms":5,"attempts":1,"cost_usd":"0.000011","request_id":"req_8cb8c9f3150f45d28395f8c63d5c368e"}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-3bec-77f2-afd1-064a7fafe8f5', 'succeeded', '', 1, 'default', '', NULL, 'chat:1', NULL, 'default', '{"messages":[{"role":"user","content":"I am Ada"}],"entity":"chat:1","history":5}', NULL, '2da964856ddef65e5f77cca013d67e4b', NULL, 'ea05b8908f2f3ad282e478081e13bead', NULL, NULL, 1798693927.9150949, NULL, 'quota:main', NULL, NULL, NULL, 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, NULL, 1798693928.0335917, '{"job_id":"01a2ca83-3bec-77f2-afd1-064a7fafe8f5","text":"Simulated answer to: I am Ada","finish_reason":"stop","provider":"main","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"latency_ms":6,"attempts":1,"cost_usd":"0.000011","request_id":"req_59809af915b0499792ed8ab0eef3dd5b"}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-3c98-73e3-91d0-2b678959ca90', 'succeeded', '', 1, 'default', '', NULL, 'chat:1', NULL, 'default', '{"messages":[{"role":"user","content":"Who am I?"}],"entity":"chat:1","history":5}', NULL, '131ccb3dce4c6e37ce2a28425967f1bf', NULL, 'ea05b8908f2f3ad282e478081e13bead', NULL, NULL, 1798693928.0867789, NULL, 'quota:main', NULL, NULL, NULL, 12, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, NULL, 1798693928.3037834, '{"job_id":"01a2ca83-3c98-73e3-91d0-2b678959ca90","text":"Simulated answer to: Who am I?","finish_reason":"stop","provider":"main","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"latency_ms":8,"attempts":1,"cost_usd":"0.000011","request_id":"req_0447663ef7454184af4393c0258d841a"}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-3dd6-7386-b119-f9f34c6c2dff', 'failed', '', 1, 'default', '', 'refused', NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Refuse"}],"key":"refused"}', NULL, '01206693239e0bbde1d45300337f8799', '5de8c8678d69b77527208ee157b4a92e', NULL, NULL, NULL, 1798693928.4054956, NULL, 'quota:main', NULL, NULL, NULL, 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, '2a8c015759d63d0ffa0d19385e598c5f', 1798693928.6274734, NULL, 'main', NULL, NULL, false, 0, 'refusal', 'main: The model refused: I cannot help with that.', NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-3f0c-7247-aeb1-5880f3b05e30', 'succeeded', '', 1, 'default', '', NULL, NULL, NULL, 'once', '{"messages":[{"role":"user","content":"Cut"}],"route":"once","fallback":"Later"}', NULL, 'd0c11e776a7a17a840333d2f837610ac', NULL, NULL, NULL, NULL, 1798693928.7147875, NULL, 'quota:once', NULL, NULL, NULL, 1, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 0, NULL, '4173534af0e4b35c4f0be54b754a2a4f', 1798693929.0260282, '{"job_id":"01a2ca83-3f0c-7247-aeb1-5880f3b05e30","text":"Later","source":"fallback","degraded":true,"cause":"network","attempts":1}', NULL, NULL, 'fallback', true, 0, NULL, NULL, NULL, true, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-4073-76bb-9cf6-4366a2a504e1', 'failed', '', 1, 'broke', '', NULL, NULL, NULL, 'once', '{"messages":[{"role":"user","content":"Cut"}],"route":"once","account":"broke"}', NULL, 'd0c11e776a7a17a840333d2f837610ac', NULL, NULL, NULL, NULL, 1798693929.0747294, NULL, 'quota:once', NULL, NULL, NULL, 1, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 0, NULL, 'da540899ac40eaef9b3d332e8c04c926', 1798693929.281367, NULL, 'once', NULL, NULL, false, 0, 'network', 'once: ClientPayloadError: Response payload is not completed: <TransferEncodingError: 400, message=''Not enough data to satisfy transfer length header.''>', NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-415e-722e-875e-236d7250711e', 'waiting', '', 1, 'broke', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Too dear"}],"account":"broke"}', NULL, '92dfe2e8b00cfbdfe8d43c35838807d3', NULL, NULL, NULL, NULL, 1798693929.3091931, NULL, 'quota:main', NULL, 1798761600, 'budget', 2, NULL, 2076000, NULL, NULL, NULL, NULL, 1, 0, 0, 0, '{"failures":{},"dropped":[],"correction":[],"detour":"budget","cause":"budget","message":"the budget account:broke (2026-12-31) has used $0.00208 of $0.003, and this call could cost $0.00208","provider":null,"outage_since":null}', '8b8322b7232873c2f22afac61092b465', NULL, NULL, NULL, NULL, NULL, false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-552f-7512-91db-07b9a24e4d5d', 'waiting', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Some day"}]}', NULL, '2ae0f073bd26d4e0babd4a10a4c06003', NULL, NULL, NULL, NULL, 1798693934.3841164, NULL, 'quota:main', NULL, 7258118400.000326, 'countdown', 2, NULL, 0, NULL, NULL, NULL, NULL, 0, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-41ed-70a9-ac70-35c91623ce8f', 'succeeded', '', 1, 'default', '', NULL, NULL, NULL, 'default', NULL, NULL, '31ab64f8b296ac70b5274070f5eaa7e3', NULL, NULL, NULL, NULL, 1798693929.4522424, NULL, 'quota:main', NULL, NULL, NULL, 3, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, NULL, 1798693929.6338313, NULL, 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-430b-732d-a439-6c8cfb04885f', 'succeeded', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. It is stored once. "}]}', NULL, '91125a3737a23303a2fd70206f37814c', NULL, NULL, NULL, NULL, 1798693929.7380688, NULL, 'quota:main', NULL, NULL, NULL, 95, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, '01854e8f43af60167dcba32ea1e447b1', 1798693929.883369, '{"job_id":"01a2ca83-430b-732d-a439-6c8cfb04885f","text":"Simulated answer to: It is stored once. It is stored once. It is stored once. It is stored once. It i","finish_reason":"stop","provider":"main","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"latency_ms":9,"attempts":1,"cost_usd":"0.000011","request_id":"req_57db712f8b62493ab281cebbd20aeae8"}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-43c8-7051-808b-950fb9ce26f3', 'succeeded', '', 1, 'default', '', NULL, NULL, NULL, 'embeddings', '{"messages":[],"route":"embeddings","texts":["One","Two"],"dimensions":4}', NULL, '202bf0e409823146a51750cb5b172248', NULL, NULL, NULL, NULL, 1798693929.9269302, NULL, 'quota:embeddings', NULL, NULL, NULL, 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 1000, NULL, '594960c35f2251c6defcaf4f4b36b5ba', 1798693930.0258546, '{"job_id":"01a2ca83-43c8-7051-808b-950fb9ce26f3","text":"","provider":"embeddings","model":"sim","source":"provider","input_tokens":10,"latency_ms":7,"attempts":1,"cost_usd":"0.000001","request_id":"req_09e7a54d87bdc1f70442027aaf1fa95b","embedding":{"dimensions":4}}', 'embeddings', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, '\xdc31343fdc31343f2ff5c13d5fc7333cfa82fdbd1f33323f1f33323fa7b1ff3d');
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-444e-7486-a3b8-86f1df35ac3b', 'succeeded', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"At half price"}],"batch":true}', NULL, 'aa2d737e011d984218ffa70347f66109', NULL, NULL, NULL, NULL, 1798693930.0614805, NULL, 'batch:main+e945375a48864e748c9bf7de0041f0aa', NULL, NULL, NULL, 4, NULL, 0, NULL, NULL, NULL, NULL, 2, 0, 1, 5500, NULL, '39c5cd0642b3941a18e84589a7eec4ae', 1798693930.803883, '{"job_id":"01a2ca83-444e-7486-a3b8-86f1df35ac3b","text":"Simulated answer to: At half price","finish_reason":"stop","provider":"main","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"attempts":1,"cost_usd":"0.0000055","request_id":"req_e945375a48864e748c9bf7de0041f0aa-0","batched":true}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-4775-70b9-8cb1-64a4d897c37f', 'succeeded', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Named"}],"schema":{"type":"object","properties":{"team":{"type":"string"}},"required":["team"]},"schema_options":{"name":"label"}}', NULL, 'c134864ddeab3a71e28cf5115560024f', NULL, NULL, NULL, NULL, 1798693930.8685427, NULL, 'quota:main', NULL, NULL, NULL, 21, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, '431fa74fbd0bfaa3a787a3c9587c76e9', 1798693931.017839, '{"job_id":"01a2ca83-4775-70b9-8cb1-64a4d897c37f","text":"{\"team\": \"mill ferry\"}","data":{"team":"mill ferry"},"finish_reason":"stop","provider":"main","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"latency_ms":6,"attempts":1,"cost_usd":"0.000011","request_id":"req_38c7454790ff4e0a9b8da246eda40b65"}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-4b9f-771a-9315-aec3d9f7fc44', 'cancelled', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Never"}]}', NULL, 'cfbf8116d14f09a38f62acdb1a7ae3ff', NULL, NULL, NULL, NULL, 1798693931.935417, NULL, 'quota:main', NULL, NULL, 'countdown', 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 0, 0, NULL, NULL, 1798693931.9707518, NULL, NULL, NULL, NULL, false, 0, 'cancelled', 'it was cancelled', NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-4e3b-70c5-a6af-a870265f225b', 'succeeded', '', 2, 'default', 'monday', 'a', NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Row a"}],"priority":"low","run":"monday","key":"a"}', NULL, '90862186b6ad0364b2ea447be2f4ea60', 'f6fd195186e733f9dd805a361e4dee74', NULL, NULL, NULL, 1798693932.6041396, NULL, 'quota:main', NULL, NULL, NULL, 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, '7938c2dc359990e999dfb859ab15692c', 1798693932.8365946, '{"job_id":"01a2ca83-4e3b-70c5-a6af-a870265f225b","text":"Simulated answer to: Row a","finish_reason":"stop","provider":"main","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"latency_ms":8,"attempts":1,"cost_usd":"0.000011","request_id":"req_e181e5d8f789484eb354cb0d868c0049"}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-4e3b-70c5-a6af-a871413a4e05', 'succeeded', '', 2, 'default', 'monday', 'row-153ef004f8febd219f9b059d59ec1c72-1', NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Row b"}],"priority":"low","run":"monday","key":"row-153ef004f8febd219f9b059d59ec1c72-1"}', NULL, 'bec903474986d2cb4c65baea0945d0a8', 'dce8b4d1cbbae8d20601753a5c1da90c', NULL, NULL, NULL, 1798693932.6042738, NULL, 'quota:main', NULL, NULL, NULL, 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, 'b0b681f5fa3c7a7076f085d36cc17938', 1798693932.8857763, '{"job_id":"01a2ca83-4e3b-70c5-a6af-a871413a4e05","text":"Simulated answer to: Row b","finish_reason":"stop","provider":"main","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"latency_ms":33,"attempts":1,"cost_usd":"0.000011","request_id":"req_12959887051845029414c751ac210771"}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-52f0-7539-a785-bf57204055cb', 'succeeded', '', 1, 'default', '', NULL, NULL, NULL, 'slow', '{"messages":[{"role":"user","content":"Ahead"}],"route":"slow"}', NULL, '04bdb8056e6ee301f606859977b2d49e', NULL, NULL, NULL, NULL, 1798693933.807596, NULL, 'quota:slow', NULL, NULL, NULL, 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 11000, NULL, '3d620c3e1c7217138d3f8bc1f99136da', 1798693933.8778899, '{"job_id":"01a2ca83-52f0-7539-a785-bf57204055cb","text":"Simulated answer to: Ahead","finish_reason":"stop","provider":"slow","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"latency_ms":7,"attempts":1,"cost_usd":"0.000011","request_id":"req_12ac1e15a9374867a0b7a492a499e1c9"}', 'slow', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-537f-77a3-98f2-d1600b96b61d', 'waiting', '', 1, 'default', '', NULL, NULL, NULL, 'spare', '{"messages":[{"role":"user","content":"Paused"}],"route":"spare"}', NULL, '5e63344c255e018b9bba499934cdff3a', NULL, NULL, NULL, NULL, 1798693933.9500604, NULL, 'quota:spare', 1798693933950060, NULL, 'paused', 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 0, 0, '{"failures":{},"dropped":[],"correction":[],"detour":null,"cause":null,"message":"","provider":null,"outage_since":null}', '24e5285e4d32113b9a46611246562ce2', NULL, NULL, NULL, NULL, NULL, false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-5417-7781-af3d-1818cc889830', 'waiting', '', 2, 'default', '', NULL, NULL, NULL, 'slow', '{"messages":[{"role":"user","content":"Behind"}],"priority":"low","route":"slow"}', NULL, '6753069216628f62af79f004fb913a08', NULL, NULL, NULL, NULL, 1798693934.1021867, NULL, 'quota:slow', 1798693934102187, NULL, 'rpm', 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 0, 0, '{"failures":{},"dropped":[],"correction":[],"detour":null,"cause":null,"message":"","provider":null,"outage_since":null}', '0e04794d73baddfd6b09323697319f44', NULL, NULL, NULL, NULL, NULL, false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-5505-76e3-8ae4-b2a28e9d9a05', 'waiting', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Soon"}]}', '{"link": [{"task": "host.note", "args": [], "kwargs": {"label": "countdown"}, "options": {"queue": "host"}, "subtask_type": null, "immutable": false}], "link_error": null, "group_id": null, "group_index": null, "root_id": null}', '2a93441433d810314b8ce9cb249f8cc6', NULL, NULL, NULL, NULL, 1798693934.3420672, NULL, 'quota:main', NULL, 1798693994.3420672, 'countdown', 1, NULL, 0, NULL, NULL, NULL, NULL, 0, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-554f-75fc-acde-09aa1f3e8ebe', 'waiting', '', 1, 'default', '', NULL, NULL, NULL, 'spare', '{"messages":[{"role":"user","content":"Too late"}],"route":"spare"}', '{"link_error": [{"task": "host.note", "args": [], "kwargs": {"label": "expired"}, "options": {"queue": "host"}, "subtask_type": null, "immutable": false}], "link": null, "group_id": null, "group_index": null, "root_id": null}', '98da50a26cc54090d9db28e85a5ec7b7', NULL, NULL, NULL, NULL, 1798693934.4155133, 1798693984.4155133, 'quota:spare', 1798693934415513, NULL, 'turn', 2, NULL, 0, NULL, NULL, NULL, NULL, 0, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-5576-7747-9684-644221471fb6', 'waiting', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Hang"}]}', NULL, '21aaf12ce0e6ceb10213989cd212cd69', NULL, NULL, NULL, NULL, 1798693934.4532168, NULL, 'twin:ff6d81e836e9c832b1e677a931532aa8', 1798693934453217, NULL, 'twin', 1, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 0, 0, '{"failures":{},"dropped":[],"correction":[],"detour":null,"cause":null,"message":"","provider":null,"outage_since":null}', 'ff6d81e836e9c832b1e677a931532aa8', NULL, NULL, NULL, NULL, NULL, false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-5624-7693-bd75-91901e0feadd', 'waiting', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Flaky"}]}', NULL, '936a7e2c1b0648ab4f8831bf3b0c8a7a', NULL, NULL, NULL, NULL, 1798693934.6271148, NULL, 'quota:main', NULL, 1798693993.2944481, 'backoff', 2, NULL, 0, NULL, NULL, NULL, NULL, 1, 0, 1, 0, '{"failures":{"main":1},"dropped":[],"correction":[],"detour":null,"cause":"server","message":"HTTP 500: The server had an error with your request.","provider":"main","outage_since":null}', 'a284e48b372619c03d5b33d2be905fda', NULL, NULL, NULL, NULL, NULL, false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-5365-736e-bc2a-d8808e8bc718', 'running', '', 1, 'default', '', 'hang', NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Hang"}],"key":"hang"}', '{"link": [{"task": "host.note", "args": [], "kwargs": {"label": "running"}, "options": {"queue": "host"}, "subtask_type": null, "immutable": false}], "link_error": null, "group_id": null, "group_index": null, "root_id": null}', '21aaf12ce0e6ceb10213989cd212cd69', '2e8d465e2a5f63fb6ea8a912172a3b7b', NULL, NULL, NULL, 1798693933.9260564, NULL, 'quota:main', NULL, NULL, NULL, 1, NULL, 0, NULL, NULL, '51ddf1969c5e144221', 1798693950.121794, 1, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-5758-7202-a897-1f127cb74c36', 'succeeded', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Untold"}]}', '{"link": [{"task": "host.note", "args": [], "kwargs": {"label": "callback unsent"}, "options": {"queue": "host"}, "subtask_type": null, "immutable": false}], "link_error": null, "group_id": null, "group_index": null, "root_id": null}', '2774403aaf22f8beac717bab3e1c988a', NULL, NULL, NULL, NULL, 1798693934.9365463, NULL, 'quota:main', NULL, NULL, NULL, 2, NULL, 0, NULL, NULL, '51ddf1969c5e144226', 1798693953.0331585, 1, 0, 1, 11000, NULL, 'd45f0d9443fc04e9eb42ed62a54900e9', 1798693938.0331585, '{"job_id":"01a2ca83-5758-7202-a897-1f127cb74c36","text":"Simulated answer to: Untold","finish_reason":"stop","provider":"main","model":"sim","source":"provider","input_tokens":10,"output_tokens":20,"latency_ms":3007,"attempts":1,"cost_usd":"0.000011","request_id":"req_efb75dbe15b54cc98fd84c12ebc62f57"}', 'main', 'sim', 'provider', false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('743fa962-41d5-474c-8c49-5d4ab409a807', 'queued', '', 1, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"First step"}]}', '{"chain": [{"task": "sluiceway.generate", "args": [], "kwargs": {"system": "Go on"}, "options": {"queue": "sluiceway.medium", "task_id": "cc7e36d1-eb1e-4b12-93b9-12da1f68daf5", "reply_to": "c0d3424f-86b7-3532-918e-2e89eccba06b"}, "subtask_type": null, "immutable": false}], "link": null, "link_error": null, "group_id": null, "group_index": null, "root_id": null}', '6b031119c274683896a5ae33ebb949bd', NULL, NULL, NULL, NULL, 1798693938.1711001, NULL, 'quota:main', NULL, NULL, NULL, 3, NULL, 0, NULL, 1798693938.175068, NULL, NULL, 0, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, NULL, NULL, false, NULL);
INSERT INTO public.sluiceway_jobs VALUES ('01a2ca83-63ec-7375-8a16-1e25d81b2749', 'queued', '', 0, 'default', '', NULL, NULL, NULL, 'default', '{"messages":[{"role":"user","content":"Queued"}],"priority":"high","deadline":1000000000.0}', NULL, '64fc63e1cc0f2a419d25595b4563c146', NULL, NULL, NULL, NULL, 1798693938.155127, 2798693938.155127, 'quota:main', NULL, NULL, NULL, 2, NULL, 0, NULL, 1798693938.1607158, NULL, NULL, 0, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, NULL, NULL, false, NULL);


INSERT INTO public.sluiceway_overrides VALUES ('account:frozen', 'daily_usd', '0');
INSERT INTO public.sluiceway_overrides VALUES ('overall', 'monthly_usd', '200');
INSERT INTO public.sluiceway_overrides VALUES ('run:monday', 'total_usd', '5');
INSERT INTO public.sluiceway_overrides VALUES ('paused', 'spare', 'yes');
INSERT INTO public.sluiceway_overrides VALUES ('cut_off', 'sluiceway-8006@vm:8006', '["Redis is unavailable: Error 111 connecting to 127.0.0.1:38215. Connection refused.", 1798693952.9668856]');


INSERT INTO public.sluiceway_run_providers VALUES ('monday', 1798693932.5931337, '{"main": {"model": "sim", "params": {}}, "spare": {"model": "sim", "params": {}}, "once": {"model": "sim", "params": {}}, "slow": {"model": "sim", "params": {}}, "embeddings": {"model": "sim", "params": {}}}');


INSERT INTO public.sluiceway_version VALUES ('0010');


ALTER TABLE ONLY public.sluiceway_api_keys
    ADD CONSTRAINT sluiceway_api_keys_pkey PRIMARY KEY (id);


ALTER TABLE ONLY public.sluiceway_attempts
    ADD CONSTRAINT sluiceway_attempts_pkey PRIMARY KEY (job_id, number);


ALTER TABLE ONLY public.sluiceway_batch_lines
    ADD CONSTRAINT sluiceway_batch_lines_pkey PRIMARY KEY (batch, "position", job_id);


ALTER TABLE ONLY public.sluiceway_batches
    ADD CONSTRAINT sluiceway_batches_pkey PRIMARY KEY (id);


ALTER TABLE ONLY public.sluiceway_budgets
    ADD CONSTRAINT sluiceway_budgets_pkey PRIMARY KEY (period, scope);


ALTER TABLE ONLY public.sluiceway_jobs
    ADD CONSTRAINT sluiceway_jobs_pkey PRIMARY KEY (id);


ALTER TABLE ONLY public.sluiceway_overrides
    ADD CONSTRAINT sluiceway_overrides_pkey PRIMARY KEY (subject, name);


ALTER TABLE ONLY public.sluiceway_run_providers
    ADD CONSTRAINT sluiceway_run_providers_pkey PRIMARY KEY (run, since);


ALTER TABLE ONLY public.sluiceway_totals
    ADD CONSTRAINT sluiceway_totals_pkey PRIMARY KEY (day_start, digest);


ALTER TABLE ONLY public.sluiceway_version
    ADD CONSTRAINT sluiceway_version_pkc PRIMARY KEY (version_num);


CREATE INDEX sluiceway_account_backlogs ON public.sluiceway_jobs USING btree (account, created_at) WHERE (state = ANY (ARRAY['queued'::text, 'waiting'::text]));


CREATE INDEX sluiceway_account_ledgers ON public.sluiceway_attempts USING btree (account, started_at);


CREATE INDEX sluiceway_account_totals ON public.sluiceway_totals USING btree (account, day_start);


CREATE INDEX sluiceway_accounts ON public.sluiceway_jobs USING btree (account, created_at);


CREATE UNIQUE INDEX sluiceway_api_key_digests ON public.sluiceway_api_keys USING btree (digest);


CREATE INDEX sluiceway_batched ON public.sluiceway_attempts USING btree (batch) WHERE (batch IS NOT NULL);


CREATE INDEX sluiceway_conversations ON public.sluiceway_jobs USING btree (conversation, created_at) WHERE (conversation IS NOT NULL);


CREATE INDEX sluiceway_deadlines ON public.sluiceway_jobs USING btree (deadline_at) WHERE (deadline_at IS NOT NULL);


CREATE INDEX sluiceway_due ON public.sluiceway_jobs USING btree (due_at) WHERE (due_at IS NOT NULL);


CREATE INDEX sluiceway_entities ON public.sluiceway_jobs USING btree (entity, created_at) WHERE (entity IS NOT NULL);


CREATE UNIQUE INDEX sluiceway_keys ON public.sluiceway_jobs USING btree (live_key) WHERE (live_key IS NOT NULL);


CREATE INDEX sluiceway_leases ON public.sluiceway_jobs USING btree (lease_until) WHERE (lease_until IS NOT NULL);


CREATE INDEX sluiceway_ledger ON public.sluiceway_attempts USING btree (started_at);


CREATE INDEX sluiceway_line ON public.sluiceway_jobs USING btree (scope, line, priority, turn, created_at) WHERE (turn IS NOT NULL);


CREATE INDEX sluiceway_newest ON public.sluiceway_jobs USING btree (created_at);


CREATE INDEX sluiceway_newest_batches ON public.sluiceway_batches USING btree (created_at);


CREATE INDEX sluiceway_open_batches ON public.sluiceway_batches USING btree (provider) WHERE (ended_at IS NULL);


CREATE INDEX sluiceway_published ON public.sluiceway_jobs USING btree (published_at) WHERE (published_at IS NOT NULL);


CREATE INDEX sluiceway_recordings ON public.sluiceway_jobs USING btree (fingerprint, run, created_at) WHERE (run <> ''::text);


CREATE INDEX sluiceway_released ON public.sluiceway_jobs USING btree (released_at) WHERE (released_at IS NOT NULL);


CREATE INDEX sluiceway_retries ON public.sluiceway_jobs USING btree (retry_of) WHERE (retry_of IS NOT NULL);


CREATE INDEX sluiceway_run_ledgers ON public.sluiceway_attempts USING btree (run) WHERE (run <> ''::text);


CREATE INDEX sluiceway_run_totals ON public.sluiceway_totals USING btree (run);


CREATE INDEX sluiceway_runs ON public.sluiceway_jobs USING btree (run, created_at) WHERE (run <> ''::text);


CREATE INDEX sluiceway_savings ON public.sluiceway_jobs USING btree (finished_at) WHERE (saved > 0);


CREATE INDEX sluiceway_spent_budgets ON public.sluiceway_budgets USING btree (period) WHERE (warned OR exhausted);


CREATE INDEX sluiceway_troubled ON public.sluiceway_jobs USING btree (created_at) WHERE ((error IS NOT NULL) OR degraded);


CREATE INDEX sluiceway_turns ON public.sluiceway_jobs USING btree (account, scope, line, priority, turn) WHERE (turn IS NOT NULL);


CREATE INDEX sluiceway_unerased ON public.sluiceway_jobs USING btree (created_at) WHERE ((finished_at IS NOT NULL) AND (request IS NOT NULL));


CREATE INDEX sluiceway_unstarted ON public.sluiceway_jobs USING btree (priority, created_at) WHERE (state = ANY (ARRAY['queued'::text, 'waiting'::text]));


