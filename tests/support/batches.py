"""What the tests of provider batches share."""

from decimal import Decimal

import pytest

from tests.support.operator import sluiceway
from tests.support.waiting import wait_until

QUICK = {"linger": 0.2, "poll": 0.1, "margin": 3}
TIMEOUT = 60
LIVE_USD = Decimal("0.000011")  # The simulator's 10 tokens in and 20 out, at the stack's price.
BATCH_USD = LIVE_USD / 2

both_vendors = pytest.mark.parametrize("kind", ["openai", "anthropic"])


def configure(stack, kind="openai", batches=None, provider=None, **settings):
    provider = {"kind": kind, "timeout": TIMEOUT} | (provider or {})
    stack.configure(provider, batches=QUICK | (batches or {}), **settings)


def start(stack, kind="openai", batches=None, provider=None, **settings):
    configure(stack, kind, batches, provider, **settings)
    return stack.worker()


def submit(stack, count, topic="Ticket", **fields):
    return [stack.client.submit(f"{topic} {n}.", batch=True, **fields) for n in range(count)]


def submit_due(stack, count, deadline):
    """Submit jobs that share one deadline.

    Submitted one at a time, their deadlines could differ enough to put them in separate batches.
    """
    prompts = {n: f"Ticket {n}." for n in range(count)}
    stack.client.map(prompts, batch=True, deadline=deadline, entity=None, timeout=0)
    return stack.client.jobs(limit=count)


def queue_up(stack, submitting, providers=("main",)):
    """Call this to have all its jobs wait for a batch before the first is packed."""
    for name in providers:
        assert sluiceway("pause", name).exit_code == 0
    jobs = wait_for_batch(stack, submitting())
    for name in providers:
        assert sluiceway("resume", name).exit_code == 0
    return jobs


def wait_for_batch(stack, jobs):
    query = "SELECT id FROM sluiceway_jobs WHERE line LIKE 'batch:%' AND state = 'waiting'"
    wanted = {(job.id,) for job in jobs}
    wait_until(lambda: wanted <= set(map(tuple, stack.sql(query))), 60, "jobs to wait for a batch")
    return jobs


def replies(jobs):
    return [job.result(timeout=60) for job in jobs]


def wait_for_lines(stack, count):
    wait_until(lambda: sum(each.ran for each in stack.sim.batches) >= count, 30, "lines to run")


def time_out_the_creation(stack, number):
    """Wait until this request to create a batch has failed, and skip the time allowed for it."""
    wait_until(lambda: stack.sim.batch_operations.count("create") == number)
    stack.advance(TIMEOUT + 1)


def await_batches(stack):
    query = "SELECT count(*) FROM sluiceway_batches WHERE ended_at IS NULL"
    wait_until(lambda: stack.sql(query) == [(0,)], 30, "every batch to end")


def check_books(stack, account=None):
    """Once every batch has ended, the ledger is the provider's bill and nothing is left behind."""
    await_batches(stack)
    billed = [each for each in stack.sim.requests if each.usage]
    usage = stack.client.usage(account=account)
    assert usage.cost_usd == sum(BATCH_USD if each.batch else LIVE_USD for each in billed)
    assert usage.batch_saved_usd == sum(BATCH_USD for each in billed if each.batch)
    assert usage.held_usd == usage.uncertain_usd == 0
    assert stack.sql("SELECT sum(held) FROM sluiceway_budgets") == [(0,)]
    assert stack.sql("SELECT * FROM sluiceway_batch_lines") == []
    assert stack.sim.stored == []
    assert "Traceback" not in stack.logs
