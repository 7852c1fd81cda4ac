"""Chords whose count Redis loses."""

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

from sluiceway.tasks import app, generate
from sluiceway.testing.simulator import Answer
from tests.support.host import QUEUE, note
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

LATER = 3600


@pytest.fixture(autouse=True)
def _worker(stack):
    for word in ("one", "two", "three", "late"):
        stack.sim.on(word, Answer(word.upper()))
    stack.sim.on("bad", "bad_request")
    stack.start()


def late():
    return generate.si("late").set(countdown=LATER)


def empty_redis_then_let_the_late_parts_run(stack, finished):
    counted = "SELECT 1 FROM sluiceway_jobs WHERE finished_at IS NOT NULL AND canvas IS NULL"
    wait_until(lambda: len(stack.sql(counted)) == finished, what="the early parts to be counted")
    stack.redis.flushdb()
    stack.advance(LATER)


def prompts(stack):
    return [each.prompt for each in stack.sim.requests]


def wait_for_no_chords(stack):
    wait_until(lambda: not stack.sql("SELECT 1 FROM sluiceway_chords"), what="the chord to end")


@pytest.mark.on_both_databases
def test_the_body_gets_every_parts_result_in_order(stack):
    parts = [generate.s("one"), late(), generate.s("two")]
    result = chord(each for each in parts)(generate.s())

    empty_redis_then_let_the_late_parts_run(stack, finished=2)

    result.get(timeout=30)
    assert sorted(prompts(stack)) == ["ONE\n\nLATE\n\nTWO", "late", "one", "two"]
    wait_for_no_chords(stack)


def test_parts_that_end_together_send_the_hosts_body_once(stack):
    chord([generate.s("one"), *(late() for _ in range(12))])(note("body"))

    empty_redis_then_let_the_late_parts_run(stack, finished=1)

    wait_until(lambda: not stack.sql("SELECT 1 FROM sluiceway_jobs WHERE canvas IS NOT NULL"))
    assert stack.redis.llen(QUEUE) == 1


def test_a_chord_in_a_chain_with_chains_for_parts(stack):
    parts = [chain(generate.si("three"), generate.si("one")), chain(generate.si("two"), late())]
    result = chain(generate.si("first"), group(parts), generate.s())()

    empty_redis_then_let_the_late_parts_run(stack, finished=4)

    result.get(timeout=30)
    assert prompts(stack)[-1] == "ONE\n\nLATE"


def test_a_part_that_ends_in_a_group_keeps_its_shape(stack):
    (stack.folder / "join.j2").write_text(
        "{{ previous[0].text }} {{ previous[1] | map(attribute='text') | join('+') }}"
    )
    stack.configure(templates=[stack.folder])
    app.services.close()
    nested = chain(generate.si("three"), group(generate.si("two"), late()))
    result = chord([generate.si("one"), nested])(generate.s(template="join.j2"))

    empty_redis_then_let_the_late_parts_run(stack, finished=3)

    result.get(timeout=30)
    assert prompts(stack)[-1] == "ONE TWO+LATE"


@pytest.mark.parametrize("steps", [["bad"], ["bad", "two"]])
def test_a_part_that_had_failed_fails_the_chord(stack, steps):
    failing = chain(generate.si(word) for word in steps)
    result = chord([failing, late()])(generate.s())

    empty_redis_then_let_the_late_parts_run(stack, finished=1)

    with pytest.raises(ChordError, match="bad_request"):
        app.AsyncResult(result.id).get(timeout=30)
    assert prompts(stack) == ["bad", "late"]
    wait_for_no_chords(stack)
