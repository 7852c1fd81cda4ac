"""Workers with different routes or keys run side by side."""

import json

import pytest

from sluiceway import JobFailed
from tests.support.backlog import count, submit_many
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_a_new_route_works_while_an_old_worker_is_still_up(stack):
    """The manual's steps to add a route: start workers that have it, then use it."""
    old = stack.worker()
    added = stack.simulator()
    providers = {"main": stack.provider(), "added": stack.provider(added, rpm=3000)}
    client = stack.start(providers=providers, routes={"default": ["main"], "new": ["added"]})

    replies = client.map({n: f"job {n}" for n in range(200)}, route="new", timeout=60)

    assert {getattr(reply, "provider", reply) for reply in replies.values()} == {"added"}
    assert stack.sql("SELECT sum(passes) FROM sluiceway_jobs")[0][0] < 400

    stack.processes[-1].stop()
    with pytest.raises(JobFailed, match="no route 'new'"):
        client.submit("No live worker has it", route="new").result(20)
    assert old.exit_code is None


def test_a_stored_request_that_cannot_be_read_fails_alone(stack):
    broken, *others = [stack.client.submit(f"Job {n}") for n in range(10)]
    request = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "unknown_field": 1})
    stack.sql("UPDATE sluiceway_jobs SET request = :r WHERE id = :id", r=request, id=broken.id)
    stack.worker()

    assert [job.result(30).attempts for job in others] == [1] * 9
    with pytest.raises(JobFailed, match="not valid for this release"):
        broken.result(30)


def test_a_worker_with_a_new_key_serves_all_beside_one_whose_key_is_revoked(stack):
    """The manual's steps to rotate a key, but with the old one revoked too early."""
    stack.sim.configure(api_key="sk-old-0123456789")
    client = stack.start({"api_key": "sk-old-0123456789"})
    client.submit("Before").result(20)
    old = stack.processes[-1]
    client = stack.start({"api_key": "sk-new-0123456789"})

    stack.sim.configure(api_key="sk-new-0123456789")
    replies = [job.result(30) for job in [client.submit(f"Job {n}") for n in range(30)]]

    assert {(reply.source, reply.degraded) for reply in replies} == {("provider", False)}
    assert "refuses all calls" in old.log
    old.stop()
    assert client.submit("After").result(20).attempts == 1


def test_low_jobs_wait_for_a_new_key_and_others_fail_at_once(stack):
    stack.sim.configure(api_key="sk-old-0123456789")
    client = stack.start({"api_key": "sk-old-0123456789"})
    client.submit("Before").result(20)

    stack.sim.configure(api_key="sk-new-0123456789")
    submit_many(client, 30, priority="low")
    wait_until(lambda: count(stack, "state = 'waiting' AND waiting_for = 'outage'") == 30)
    with pytest.raises(JobFailed, match="auth"):
        client.submit("Somebody is waiting for this one").result(20)

    stack.start({"api_key": "sk-new-0123456789"})
    wait_until(lambda: count(stack, "state = 'succeeded'") == 31)


def test_low_jobs_wait_for_a_new_key_no_longer_than_max_outage(stack):
    client = stack.start({"max_outage": 1})
    client.submit("Before").result(20)
    stack.sim.configure(api_key="sk-another")

    with pytest.raises(JobFailed, match="auth"):
        client.submit("After", priority="low").result(20)
