"""A job submitted with `connection=` exists if and only if that transaction commits."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from sluiceway import AsyncClient, Client, InvalidRequest, JobNotFound, QueueFull, Settings
from sluiceway.sql.database import Database
from tests.support.operator import fetch, free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


class Abort(Exception):
    pass


@pytest.fixture(scope="module")
def stack(shared_stack):
    shared_stack.start(queues={"max_total": 1000}, accounts={"*": {"max_depth": 1500}})
    return shared_stack


def engine_on(url):
    return create_engine(Settings(database_url=url).database_url, poolclass=NullPool)


@pytest.fixture
def engine(stack):
    return engine_on(stack.database_url)


def calls_for(stack, prompt):
    return sum(each.prompt == prompt for each in stack.sim.requests)


OPENERS = {
    "connection": lambda engine: engine.connect(),
    "session": Session,
    "scoped_session": lambda engine: scoped_session(sessionmaker(engine)),
}


@pytest.mark.parametrize("kind", OPENERS)
def test_only_a_commit_makes_the_job(stack, engine, kind):
    client, own = stack.client, OPENERS[kind](engine)

    dropped = client.submit(f"dropped {kind}", connection=own, key=kind)
    own.rollback()
    kept = client.submit(f"kept {kind}", connection=own, key=kind)
    with suppress(Abort), own.begin_nested():
        nested = client.submit(f"nested {kind}", connection=own)
        raise Abort
    client.submit(f"A later job, {kind}").result(20)
    assert calls_for(stack, f"kept {kind}") == 0
    with pytest.raises(JobNotFound, match="not committed"):
        kept.result()  # It would wait for ever.
    own.commit()
    own.close()

    assert kept.result(20).source == "provider"
    for job in (dropped, nested):
        with pytest.raises(JobNotFound):
            job.result()
    assert calls_for(stack, f"dropped {kind}") == calls_for(stack, f"nested {kind}") == 0


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_asynchronous_sessions_and_connections(stack, driver):
    url = make_url(stack.database_url).set(drivername=f"postgresql+{driver}")
    engine = create_async_engine(url, poolclass=NullPool)

    async def main():
        async with AsyncClient() as client:
            async with AsyncSession(engine) as session, session.begin():
                job = await client.submit("Hello", connection=session, key=driver)
                jobs = await client.map({"a": "One", "b": "Two"}, connection=session)
                with pytest.raises(InvalidRequest, match="need AsyncClient"):
                    stack.client.submit("Hello", connection=session)
            async with engine.connect() as connection:
                dropped = await client.submit("Dropped", connection=connection)
            with pytest.raises(JobNotFound):
                await dropped.result()
            return [(await each.result(20)).job_id == each.id for each in (job, *jobs.values())]

    assert asyncio.run(main()) == [True] * 3


def test_map_returns_jobs_and_a_refusal_stores_none_of_them(stack, engine):
    client = stack.client
    client.set_limits("mapper", max_depth=3)
    with engine.begin() as connection:
        with pytest.raises(QueueFull):
            client.map(dict.fromkeys(range(4), "Hi"), connection=connection, account="mapper")
        with pytest.raises(InvalidRequest, match="timeout"):
            client.map({"a": "Hi"}, connection=connection, timeout=5)
        jobs = client.map({"a": "One", "b": "Two"}, connection=connection, account="mapper")

    assert {name: job.result(20).source for name, job in jobs.items()} == {
        "a": "provider",
        "b": "provider",
    }
    assert len(client.jobs(account="mapper")) == 2


def test_an_open_transaction_holds_no_lock_that_others_need(stack, engine):
    with engine.connect() as slow:
        stack.client.submit("First", connection=slow, account="busy", key="first")
        stack.client.submit("Again", connection=slow, account="busy", replay="some run")

        assert (
            stack.sql(
                "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND pid = :pid",
                pid=slow.scalar(text("SELECT pg_backend_pid()")),
            )
            == []
        )
        assert stack.client.submit("Second", account="busy", key="second").result(20).text
        assert slow.scalar(text("SHOW statement_timeout")) == "0"


def test_two_transactions_with_one_key_share_the_job(stack, engine):
    items = {"own": "Only here", "same": {"prompt": "Shared", "key": "race", "entity": None}}

    def second():
        with engine.begin() as connection:
            return stack.client.map(items, connection=connection, run="race")

    with ThreadPoolExecutor(1) as pool:
        with engine.begin() as connection:
            first = stack.client.submit("Shared", key="race", run="race", connection=connection)
            pending = pool.submit(second)
            wait_until(lambda: stack.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        jobs = pending.result()

    assert jobs["same"].id == first.id
    assert {job.id for job in stack.client.jobs(run="race")} == {first.id, jobs["own"].id}


@pytest.mark.parametrize("is_migrated", [False, True])
def test_another_database_is_an_error_that_leaves_the_transaction_usable(
    stack, postgres_server, tmp_path, is_migrated
):
    for url in (postgres_server.new_database(), f"sqlite:///{tmp_path}/other.db"):
        if is_migrated:
            (other := Database(Settings(database_url=url).database_url)).migrate()
            other.close()
        with engine_on(url).begin() as connection:
            with pytest.raises(InvalidRequest, match="not on Sluiceway's database"):
                stack.client.submit("Hello", connection=connection)
            assert connection.scalar(text("SELECT 1")) == 1


def test_what_is_not_a_session_is_refused(stack, engine):
    with pytest.raises(InvalidRequest, match=r"connection: .* not Engine"):
        stack.client.submit("Hello", connection=engine)


def test_on_sqlite_a_rollback_drops_a_job_that_was_the_first_write(stack, tmp_path):
    url = f"sqlite:///{tmp_path}/app.db"
    (database := Database(url)).migrate()
    database.close()
    with Client(Settings(database_url=url)) as client, Session(engine_on(url)) as session:
        client.submit("Dropped", connection=session, key="k")
        session.rollback()
        kept = client.submit("Kept", connection=session, key="k")
        session.commit()

        assert [job.id for job in client.jobs()] == [kept.id]


DJANGO_APP = """
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import transaction
from django.http import HttpResponse
from django.urls import path

settings.configure(
    ROOT_URLCONF=__name__, SECRET_KEY="x", ALLOWED_HOSTS=["*"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}},
)
from sluiceway import Client, InvalidRequest
from sluiceway.tasks import generate

client = Client()


def order(request, how):
    try:
        with transaction.atomic():
            returned = generate.delay_on_commit(f"django {how}", run=how, priority=request.GET["p"])
            early = len(client.jobs(run=how))
            transaction.set_rollback(how == "rollback")
    except InvalidRequest as error:
        return HttpResponse(str(error), status=400)
    return HttpResponse(f"{returned} {early} {len(client.jobs(run=how))}")


urlpatterns = [path("<how>", order)]
application = get_wsgi_application()
"""


@pytest.mark.slow
def test_delay_on_commit_in_django_under_gunicorn(stack):
    (stack.folder / "shop.py").write_text(DJANGO_APP)
    address = f"127.0.0.1:{free_port()}"
    command = [sys.executable, "-m", "gunicorn", "--preload", "-w2", "-b", address, "shop"]

    def get(path):
        with suppress(OSError):
            return fetch(f"http://{address}/{path}")

    with subprocess.Popen(command, cwd=stack.folder, env=stack.environment) as server:
        try:
            assert wait_until(lambda: get("rollback?p=high"), 60) == (200, "None 0 0")
            assert get("commit?p=high") == (200, "None 0 1")
            status, message = get("mistake?p=urgent")
        finally:
            server.terminate()

    assert (status, message.partition(":")[0]) == (400, "priority")
    assert stack.client.jobs(run="commit")[0].result(20).source == "provider"
    assert calls_for(stack, "django rollback") == 0
