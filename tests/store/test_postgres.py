"""What the store does on PostgreSQL alone."""

from contextlib import ExitStack, closing

import pytest
from sqlalchemy import select, text

from sluiceway import Unavailable
from sluiceway.models import jobs
from sluiceway.sql.database import POOL, Database
from sluiceway.sql.rows import given_rows, ids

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
