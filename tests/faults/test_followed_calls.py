"""A call that is followed past its job's deadline delays no callback, and leaks no hold."""

from decimal import Decimal

import pytest

from sluiceway.tasks import generate
from tests.support.faults import HANG
from tests.support.stack import PENNY
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_callbacks_go_at_the_deadline_and_a_killed_workers_call_is_still_settled(stack):
    stack.sim.script(HANG)
    client = stack.start(PENNY, worker={"lease": 2, "cancel_grace": 600})
    first = generate.s("Hurry", deadline=2, fallback="later")
    chained = (first | generate.si("Next")).delay()

    assert chained.get(timeout=30)["source"] == "provider"
    wait_until(lambda: not stack.sql("SELECT id FROM sluiceway_jobs WHERE canvas IS NOT NULL"))
    assert client.usage().held_usd == Decimal("0.01")

    stack.worker()
    stack.processes[0].kill()

    wait_until(lambda: not client.usage().held_usd, 40)
    assert (client.usage().uncertain_usd, stack.sim.totals.calls) == (Decimal("0.01"), 2)
