"""Identical requests in flight share one call."""

from collections import Counter

import pytest

from sluiceway import JobFailed
from sluiceway.testing.simulator import Answer, Raw
from tests.support.backlog import count, submit_many
from tests.support.relay import Relay
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


def followers(stack, number, **fields):
    """Twins of a leader whose call is under way, once they all wait for it."""
    wait_until(lambda: stack.sim.totals.in_flight == 1)
    jobs = [stack.client.submit("same", **fields) for _ in range(number)]
    wait_until(lambda: all(job.status() == "waiting" for job in jobs))
    return jobs


def sources(jobs):
    return Counter(job.result(40).source for job in jobs)


@pytest.mark.on_both_databases
def test_a_hundred_at_once_make_one_call_for_each_account(stack):
    stack.sim.configure(held=True)
    client = stack.start()
    stack.worker()

    items = {n: {"prompt": "same", "account": "ab"[n % 2]} for n in range(200)}
    client.map(items, entity=None, timeout=0)
    wait_until(lambda: count(stack, "waiting_for = 'twin' AND state = 'waiting'") >= 10)
    stack.sim.configure(held=False)
    replies = [job.result(60) for job in client.jobs(limit=200)]

    assert stack.sim.totals.calls == 2
    assert Counter(reply.source for reply in replies).keys() >= {"provider", "shared"}
    assert sum(reply.cost_usd > 0 for reply in replies) == 2
    assert len({reply.job_id for reply in replies}) == 200


def test_a_degraded_answer_is_shared_as_degraded_and_never_cached(stack):
    refusing = stack.simulator(default="bad_request")
    stack.sim.configure(held=True)
    client = stack.start(providers={"a": stack.provider(refusing), "b": stack.provider()})
    client.submit("same")
    (follower,) = followers(stack, 1)

    assert follower.info().waiting.reason == "twin"
    stack.sim.configure(held=False)
    reply = follower.result(20)
    assert (reply.source, reply.degraded, reply.cause) == ("shared", True, "bad_request")
    assert client.submit("same").result(20).source == "provider"


@pytest.mark.real_workers
@pytest.mark.parametrize("fate", ["fails", "is cancelled", "dies"])
def test_a_follower_takes_over_when_the_leader(stack, fate):
    stack.sim.script(Raw(400, "no") if fate == "fails" else "timeout")
    stack.sim.configure(default=Answer(delay=0.3), held=True)
    leader = stack.start(worker={"lease": 3}).submit("same")
    jobs = followers(stack, 5)

    stack.sim.configure(held=False)
    if fate == "is cancelled":
        leader.cancel()
    if fate == "dies":
        stack.processes[0].kill()
        stack.worker()
        jobs.append(leader)
    else:
        with pytest.raises(JobFailed):
            leader.result(20)

    assert sources(jobs)["provider"] == 1
    assert stack.sim.totals.calls == 2


@pytest.mark.slow
@pytest.mark.real_workers
@pytest.mark.parametrize("confirmation", ["late", "lost"])
def test_followers_get_an_answer_whose_commit_is_not_confirmed_in_time(stack, confirmation):
    """A renewal that comes meanwhile finds the leader's lease gone, as if it had been cancelled."""
    stack.sim.configure(default=Answer("The one answer"), held=True)
    stack.configure(worker={"lease": 3})
    link = stack.enter_context(Relay(stack.database_url))
    stack.worker(SLUICEWAY_DATABASE_URL=link.url)
    leader = stack.client.submit("same")
    jobs = followers(stack, 3)
    stack.sim.script("timeout")
    other = stack.client.submit("other", priority="high")
    wait_until(lambda: stack.sim.totals.in_flight == 2)

    def renewed_until():
        return stack.sql("SELECT lease_until FROM sluiceway_jobs WHERE id = :id", id=other.id)

    link.silence_after(b"The one answer", b"COMMIT")
    stack.sim.configure(held=False)
    wait_until(lambda: leader.status() == "succeeded")
    for _ in range(3):
        wait_until(lambda earlier=renewed_until(): renewed_until() != earlier)  # noqa: B008
    if confirmation == "lost":
        link.refuse()
    link.heal()

    assert sources(jobs) == {"shared": 3}
    assert stack.sim.totals.calls == 2


def test_a_high_job_does_not_wait_for_an_identical_low_job_in_the_backlog(stack):
    client = stack.start({"rpm": 60})
    submit_many(client, 600, "low", priority="low")
    low = client.submit("same", priority="low")
    wait_until(lambda: low.status() == "waiting")

    assert client.submit("same", priority="high").result(20).source == "provider"
    assert low.status() == "waiting"
