"""PostgreSQL is there but unwell: read-only, locked, silent, or behind a slow link."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from sluiceway import Unavailable
from sluiceway.tasks import generate
from sluiceway.testing.simulator import Answer
from tests.support.relay import Relay
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

KEEPALIVE = 2  # The kind of timer, in Linux's table of connections.
OURS = "FROM pg_stat_activity WHERE application_name = 'sluiceway' AND datname = current_database()"


@contextmanager
def read_only(stack):
    """As after a demotion: sessions that begin meanwhile stay read-only for good."""
    name = stack.database_url.rpartition("/")[2]
    with stack.connect(autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        admin.execute(f"SELECT pg_terminate_backend(pid) {OURS}")
        yield
        admin.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")


def test_a_read_only_spell_buys_nothing_again(stack):
    lease = 3
    stack.sim.configure(held=True)
    stack.sim.on("timer", Answer(delay=2 * lease))
    stack.configure(worker={"lease": lease})
    stack.worker("--queues", "high")  # It is idle, leads, and would take the jobs.
    stack.worker()
    jobs = [stack.client.submit(text) for text in ("timer", *(f"paid {n}" for n in range(19)))]
    wait_until(lambda: stack.sim.totals.calls == 20)

    with read_only(stack):
        stack.sim.configure(held=False)
        with pytest.raises(Unavailable, match="read-only"):
            stack.client.submit("Hello")
        assert stack.client.usage().calls == 20  # Reports still run.
        wait_until(lambda: not stack.sim.totals.in_flight)

    assert [job.result(40).attempts for job in jobs] == [1] * 20
    assert stack.sim.totals.calls == 20
    assert stack.client.submit("After").result(30).attempts == 1


def test_a_held_lock_piles_up_no_connections(stack):
    def submit(number):
        with pytest.raises(Unavailable):
            stack.client.submit("Hello")

    with stack.connect() as holder, ThreadPoolExecutor(5) as threads:
        holder.execute("LOCK sluiceway_jobs IN SHARE MODE")
        list(threads.map(submit, range(10)))

        states = stack.sql(f"SELECT state {OURS}")
        assert len(states) <= 5 and set(states) == {("idle",)}

    assert stack.client.jobs() == []  # None was left waiting, to be stored behind our back.


def test_a_pooled_connection_that_died_silently_costs_the_caller_nothing(stack):
    with Relay(stack.database_url) as sql_link, Relay(stack.redis_url) as redis_link:
        stack.configure(database_url=sql_link.url, redis_url=redis_link.url)
        stack.client.submit("Before")
        sql_link.silence_open()
        redis_link.refuse()
        redis_link.heal()

        assert stack.client.submit("After").status() == "queued"


def test_a_link_that_goes_silent_in_a_statement_is_given_up(stack):
    job = stack.client.submit("Hello")
    with Relay(stack.database_url) as link, stack.connect() as holder, ThreadPoolExecutor() as pool:
        stack.configure(database_url=link.url)
        holder.execute("LOCK sluiceway_jobs IN SHARE MODE")
        submitting = pool.submit(stack.client.submit, "Lost")
        wait_until(lambda: stack.sql(f"SELECT 1 {OURS} AND wait_event_type = 'Lock'"))
        link.silence_open()
        holder.rollback()

        assert isinstance(submitting.exception(60), Unavailable)
        assert [each.id for each in stack.client.jobs()] == [job.id]


def test_the_largest_prompt_goes_through_a_slow_link(stack):
    stack.sim.on("x", Answer("Read"))
    with Relay(stack.database_url) as link:
        link.slow(bytes_per_second=4_000_000)
        client = stack.start({"price": "free"}, database_url=link.url)

        reply = client.submit("x" * 19_900_000).result(90)

        assert (reply.text, reply.attempts) == ("Read", 1)
        assert "unavailable" not in stack.logs


@pytest.mark.skipif(not psutil.LINUX, reason="It reads /proc")
def test_every_connection_of_a_worker_is_probed_within_a_minute(
    stack, redis_server, postgres_server
):
    worker = stack.worker()
    stack.client.submit("Hello").result(30)
    servers = {redis_server.port, postgres_server.port}
    opened = psutil.Process(worker.pid).net_connections()
    ports = {each.laddr.port for each in opened if each.raddr and each.raddr.port in servers}
    probed = set()

    def all_are_probed():
        for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
            _, local, _, _, _, timer = line.split()[:6]
            kind, hundredths = (int(part, 16) for part in timer.split(":"))
            if kind == KEEPALIVE and hundredths <= 6000:
                probed.add(int(local.partition(":")[2], 16))
        return ports <= probed

    assert len(ports) > 4
    wait_until(all_are_probed)


def test_a_wait_keeps_its_timeout_while_the_table_is_locked(stack):
    job = stack.client.submit("Hello")
    with stack.connect() as holder, ThreadPoolExecutor() as pool:
        holder.execute("LOCK sluiceway_jobs")
        waiting = pool.submit(job.result, 0.1)
        try:
            assert isinstance(waiting.exception(60), TimeoutError)
        finally:
            holder.rollback()


def test_rows_that_someone_keeps_locked_hold_up_no_other_job(stack):
    """As by an UPDATE that an operator has not committed, or a client lost in mid-statement."""
    stack.configure({"rpm": 600})
    client = stack.client

    def one_of_each_kind():
        lost = client.submit("Its message is lost", priority="high", cache=False)
        stack.redis.delete("sluiceway.high", "sluiceway.medium", "sluiceway.low")
        return [
            lost.id,
            client.submit("Overdue", priority="low", deadline=0.01).id,
            generate.apply_async(["Timed"], {"cache": False}, countdown=0.1).id,
        ]

    locked, free = one_of_each_kind(), one_of_each_kind()
    client.map(dict.fromkeys(range(25), "In the backlog"), timeout=0)
    waiting = [row.id for row in stack.sql("SELECT id FROM sluiceway_jobs WHERE turn IS NOT NULL")]
    locked, free = [*locked, min(waiting)], [*free, max(waiting)]

    def have_ended(job_ids):
        return all(client.job(each).info().finished_at for each in job_ids)

    with stack.connect() as holder:
        holder.execute("SELECT FROM sluiceway_jobs WHERE id = ANY(%s) FOR UPDATE", [locked])
        stack.worker()
        wait_until(lambda: have_ended(free), 30)

    wait_until(lambda: have_ended(locked), 30)
