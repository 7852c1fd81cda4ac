"""The manual's upgrade: stop the workers, migrate while apps go on submitting, and start again."""

import json
from contextlib import closing
from itertools import count

import openai
import psycopg
import pytest

from sluiceway.models import REVISION, VERSION_TABLE
from tests.conftest import require
from tests.release import check_out, fixtures_of, start_released
from tests.store.test_migrations import schema
from tests.support.operator import free_port
from tests.support.pooler import PgBouncer
from tests.support.stack import Stack
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

# A waiting job as release 0.1 stored it, with nothing that says whether it has a fallback.
NEW_JOB = """
INSERT INTO sluiceway_jobs (id, state, scope, priority, account, run, route, fingerprint, line,
    turn, waiting_for, created_at, input_estimate, request)
VALUES (:id, 'waiting', '', 1, 'new', '', 'default', :id, 'quota:main', 1, 'turn', 1, 0, :request)
"""
HISTORY = """
INSERT INTO sluiceway_jobs (id, state, scope, priority, account, run, route, fingerprint, line,
    created_at, finished_at, input_estimate, source, request)
SELECT 'old-' || n, 'succeeded', '', 1, 'old', '', 'default', '', '', n, n, 0, 'provider',
    repeat(' ', 1000) FROM generate_series(1, 2000) n;
INSERT INTO sluiceway_attempts (job_id, number, started_at, day, account, run, provider, model,
    billing, request)
SELECT id, 1, created_at, '1970-01-01', 'old', '', 'main', 'sim', 'unsent', request
FROM sluiceway_jobs WHERE account = 'old'
"""
BUILDERS = "SELECT pid FROM pg_stat_progress_create_index WHERE phase LIKE 'waiting for old%'"
INVALID = "SELECT count(*) FROM pg_index WHERE NOT indisvalid"


@pytest.fixture
def bare(tmp_path, redis_server, database_url):
    with Stack(tmp_path, redis_server.url, database_url) as stack:
        yield stack


def test_a_migration_lets_writers_by_and_can_be_interrupted(
    bare, postgres_server, _migrated_database
):
    require(PgBouncer.available(), "PgBouncer")
    stack, numbers, plain_url = bare, count(), bare.database_url.replace("+psycopg", "")
    with psycopg.connect(plain_url) as connection:
        connection.execute((fixtures_of("0.1.0") / "postgres.sql").read_text())
    stack.sql(HISTORY)
    pooler = stack.enter_context(PgBouncer(postgres_server, pool_size=2))
    pooled = {"SLUICEWAY_DATABASE_URL": pooler.url_for(stack.database_url)}

    def store_a_job(**fields):
        request = json.dumps({"messages": [{"role": "user", "content": "Hi"}], **fields})
        stack.sql(NEW_JOB, id=f"new-{next(numbers)}", request=request)

    with closing(psycopg.connect(plain_url)) as backup:
        # An index waits for an old snapshot, and writers do not wait for the index.
        backup.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        backup.execute("SELECT 1")
        interrupted = stack.spawn("migrate", **pooled)
        ((builder,),) = wait_until(lambda: stack.sql(BUILDERS), 60, "an index to be built")
        store_a_job(fallback="Later")
        stack.sql("SELECT pg_cancel_backend(:pid)", pid=builder)
        assert (interrupted.wait(60), stack.sql(INVALID)) == (2, [(1,)]), interrupted.log
        backup.rollback()

        # A column waits for a reader, and lets writers by.
        backup.execute("SELECT count(*) FROM sluiceway_attempts")
        migrations = [stack.spawn("migrate", **pooled) for _ in range(2)]
        wait_until(lambda: "Trying again" in stack.logs, 60, "the migration to give way")
        store_a_job()
        assert stack.sql(f"SELECT * FROM {VERSION_TABLE}") == [("0001",)]
        backup.rollback()
        assert [each.wait(120) for each in migrations] == [0, 0], stack.logs

    assert stack.sql(f"SELECT * FROM {VERSION_TABLE}") == [(REVISION,)]
    assert stack.sql(INVALID) == [(0,)]
    assert schema(stack.database_url) == schema(_migrated_database)
    flags = stack.sql("SELECT has_fallback FROM sluiceway_jobs WHERE account = 'new' ORDER BY id")
    assert flags == [(True,), (False,)]
    client = stack.start()
    assert [client.job(f"new-{n}").result(60).degraded for n in range(2)] == [False, False]


def test_an_open_batch_and_a_key_of_the_last_release_go_on(bare):
    """No fixture can hold these: the provider has the batch, and a key is stored as a hash."""
    stack = bare
    require(source := check_out("0.2.0", stack.folder), "The history with release 0.2.0")
    stack.sim.configure(batch_latency=3600)
    stack.configure(batches={"linger": 0, "poll": 0.1})
    (stack.folder / "in.jsonl").write_text('{"prompt": "One"}\n{"prompt": "Two"}\n')

    def released(*arguments):
        return start_released(source, "sluiceway", *arguments, cwd=stack.folder, stdout=-1)

    with released("migrate") as process:
        assert process.wait(60) == 0
    with released("keys", "create", "--account", "shop", "--json") as process:
        key = json.loads(process.communicate(timeout=60)[0])["key"]
    with released("worker") as worker, released("run", "in.jsonl", "--run", "night", "--batch"):
        lines = "SELECT sum(lines) FROM sluiceway_batches WHERE state = 'running'"
        wait_until(lambda: stack.sql(lines) == [(2,)], 90, "the provider to have both lines")
        worker.terminate()
        worker.wait(60)

    stack.migrate()
    stack.worker()
    stack.sim.advance(3600)

    replies = [stack.client.job(job.id).result(60) for job in stack.client.jobs(run="night")]
    assert [(reply.batched, reply.attempts) for reply in replies] == [(True, 1)] * 2
    assert stack.client.usage().held_usd == 0
    server = stack.spawn("serve", "--port", port := free_port())
    wait_until(lambda: str(port) in server.log, 60, "the server")
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=8) as api:
        api.chat.completions.create(model="default", messages=[{"role": "user", "content": "Hi"}])
    assert stack.client.usage(account="shop").calls == 1
