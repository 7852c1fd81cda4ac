"""A worker that cannot reach one server steps aside, says so, and comes back."""

import re

import pytest

from sluiceway.queue import dispatcher
from tests.support.backlog import count, submit_many
from tests.support.operator import report, sluiceway
from tests.support.relay import Relay
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def leader(stack):
    return (stack.redis.get("sluiceway:role:maintenance") or b"").decode()


def is_leader(stack, worker):
    return leader(stack).endswith(f":{worker.pid}")


@pytest.mark.parametrize(
    ("server", "fault"), [("database", "refuse"), ("database", "silence"), ("redis", "refuse")]
)
def test_a_leader_that_loses_one_server_is_replaced(stack, server, fault):
    stack.configure({"rpm": 1200})
    stack.sim.configure(models=("sim",))
    link = stack.enter_context(Relay(getattr(stack, f"{server}_url")))
    sick = stack.worker(**{f"SLUICEWAY_{server.upper()}_URL": link.url})
    wait_until(lambda: is_leader(stack, sick))
    healthy = stack.worker()
    submit_many(stack.client, 1500)
    wait_until(lambda: stack.sim.totals.calls > 20)

    getattr(link, fault)()

    wait_until(lambda: is_leader(stack, healthy), what="the other worker to lead")
    calls = stack.sim.totals.calls
    wait_until(lambda: stack.sim.totals.calls > calls + 40)
    wait_until(lambda: "takes no jobs" in sick.log, 30)
    (warning,) = wait_until(lambda: report("status", "--check")["warnings"], 30)
    assert f":{sick.pid} takes no jobs" in warning["message"]
    assert f"{server} is unavailable" in warning["message"].lower()
    assert re.search(f"warning  workers: .*:{sick.pid} takes no", sluiceway("doctor").stdout)

    link.heal()
    wait_until(lambda: "takes jobs again" in sick.log, 30)
    healthy.stop()
    answered = count(stack, "state = 'succeeded'")
    wait_until(lambda: count(stack, "state = 'succeeded'") > answered + 20, 30)
    assert count(stack, "state = 'failed'") == 0


def test_a_worker_without_its_database_takes_no_message(stack):
    link = stack.enter_context(Relay(stack.database_url))
    sick = stack.worker(SLUICEWAY_DATABASE_URL=link.url, SLUICEWAY_WORKER__LEASE="2")
    link.refuse()
    wait_until(lambda: "takes no jobs" in sick.log)
    wait_until(lambda: not any("b" in client["flags"] for client in stack.redis.client_list()))
    wait_until(lambda: not stack.redis.exists("sluiceway:offer"))

    job = stack.client.submit("Hello")
    checked_in = stack.redis.hvals("sluiceway:roster")
    wait_until(lambda: stack.redis.hvals("sluiceway:roster") != checked_in)

    assert stack.redis.llen("sluiceway.medium") == 1
    link.heal()
    assert job.result(20).attempts == 1


def break_the_dispatcher():
    dispatcher.Dispatcher.run_round = lambda *arguments: 1 / 0


def test_a_leader_that_meets_a_bug_resigns(stack):
    stack.configure({"rpm": 1200})
    broken = stack.worker(alter=break_the_dispatcher)
    wait_until(lambda: "sluiceway-maintenance failed" in broken.log)
    stack.worker()

    replies = stack.client.map({n: f"job {n}" for n in range(60)}, timeout=30)

    assert {reply.source for reply in replies.values()} == {"provider"}


def test_a_worker_on_a_slow_link_keeps_its_leases(stack):
    stack.configure(worker={"lease": 4})
    stack.worker("--queues", "high")  # It would take back any job whose lease ran out.
    link = stack.enter_context(Relay(stack.database_url))
    stack.worker(SLUICEWAY_DATABASE_URL=link.url)
    stack.sim.configure(latency=14)
    job = stack.client.submit("A long call")
    wait_until(lambda: stack.sim.totals.in_flight)

    link.slow(latency=0.5)

    job.result(60)
    assert len(job.attempts()) == stack.sim.totals.calls == 1


def test_a_worker_that_is_cut_off_while_it_packs_a_batch_does_not_keep_the_budget_locked(stack):
    stack.configure(batches={"linger": 0, "poll": 0.1})
    link = stack.enter_context(Relay(stack.database_url))
    stack.worker(SLUICEWAY_DATABASE_URL=link.url)
    stack.client.submit("So that the budgets have rows").result(20)
    link.silence_after(b"INSERT INTO sluiceway_batch_lines")
    stack.client.submit("At half price", batch=True)
    packing = "SELECT FROM pg_stat_activity WHERE query LIKE 'INSERT INTO sluiceway_batch_lines%'"
    wait_until(lambda: stack.sql(packing))

    with stack.connect() as other:  # As the next hold would.
        other.execute("SET lock_timeout = '20s'")
        held = other.execute("SELECT held FROM sluiceway_budgets FOR UPDATE").fetchall()
    assert set(held) == {(0,)}
