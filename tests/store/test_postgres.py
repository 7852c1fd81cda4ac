"""What the store does on PostgreSQL alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from sqlalchemy import func, literal, select, text, update

from sluiceway import Unavailable
from sluiceway.models import jobs
from sluiceway.sql.database import POOL, Database
from sluiceway.sql.rows import given_rows, ids
from tests.support.relay import Relay
from tests.support.waiting import wait_until

_given = given_rows(jobs.c.id)
STATE = select(jobs.c.state).where(jobs.c.id == _given.c.id)


@pytest.fixture
def db(stack, database_url):
    with closing(Database(database_url)) as db:
        yield db


def rows_read(connection, job_id):
    read = text("SELECT pg_stat_get_xact_tuples_returned('sluiceway_jobs_pkey'::regclass)")
    before = connection.scalar(read)
    assert connection.scalars(STATE, ids([job_id])).all() == ["waiting"]
    return connection.scalar(read) - before


def test_a_batch_reads_only_its_own_rows_of_a_small_table(stack, db):
    stack.client.map(dict.fromkeys(range(300), "Hello"), timeout=0)
    with db.transaction() as connection:
        assert rows_read(connection, stack.client.jobs(limit=1)[0].id) == 1


def test_no_plan_made_for_an_empty_table_is_kept(stack, db):
    stack.sql("ANALYZE sluiceway_jobs")
    with db.transaction() as connection:
        for _ in range(15):  # By now psycopg would prepare it, and the server keep its plan.
            connection.execute(STATE, ids(["nobody"]))
    stack.client.map(dict.fromkeys(range(300), "Hello"), timeout=0)

    with db.transaction() as connection:
        assert rows_read(connection, stack.client.jobs(limit=1)[0].id) == 1


def test_a_session_that_ends_inside_a_transaction_is_an_outage(db):
    with pytest.raises(Unavailable, match="terminating"), db.transaction() as connection:
        connection.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))

    with db.transaction() as connection:
        assert connection.scalar(STATE, ids([])) is None


def test_a_pool_with_no_free_connection_is_an_outage(db):
    with ExitStack() as taken:
        for _ in range(POOL["pool_size"]):
            taken.enter_context(db.outside_transaction())

        with pytest.raises(Unavailable, match="database is unavailable: no connection came free"):
            db.now()


def test_a_client_that_freezes_in_a_transaction_loses_its_locks(stack, db):
    job = stack.client.submit("Hello")

    with pytest.raises(Unavailable), db.transaction() as connection:
        connection.execute(text("UPDATE sluiceway_jobs SET account = 'frozen'"))
        assert job.cancel()  # It waits for the row.

    assert (job.info().state, job.info().account) == ("cancelled", "default")


COUNT_AN_ATTEMPT = update(jobs).values(attempts=jobs.c.attempts + 1).returning(jobs.c.attempts)


def test_a_lone_statement_has_its_options_and_leaves_none_behind(db):
    options = select(func.current_setting("lock_timeout"), literal("it's 100%; \\"))
    db.now()

    assert db.execute(options) == [("4s", "it's 100%; \\")]
    with db.outside_transaction() as connection:
        assert connection.execute(options).one()[0] == "0"


def test_a_lone_statement_runs_again_if_its_connection_was_lost(stack):
    stack.client.submit("Hello")
    with Relay(stack.database_url) as link, closing(Database(link.url)) as db:
        db.now()
        link.refuse()
        link.heal()

        assert db.execute(COUNT_AN_ATTEMPT) == [(1,)]


def test_a_lone_write_waits_for_another_whatever_the_databases_isolation_level(stack, db):
    stack.client.submit("Hello")
    name = stack.database_url.rpartition("/")[2]
    stack.sql(f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'")
    db.now()

    with ThreadPoolExecutor() as threads, stack.connect() as other:
        other.execute("UPDATE sluiceway_jobs SET attempts = 10")
        writing = threads.submit(db.execute, COUNT_AN_ATTEMPT)
        wait_until(lambda: stack.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        other.commit()

        assert writing.result() == [(11,)]
