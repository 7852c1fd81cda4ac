"""Structured output and `map`, through a real worker."""

import json
import logging
from datetime import date
from decimal import Decimal
from enum import Enum

import pytest
from celery.exceptions import TimeoutError as CeleryTimeoutError
from pydantic import BaseModel, ConfigDict, Field, computed_field, field_validator

from sluiceway import InvalidRequest, JobFailed
from sluiceway.tasks import generate
from sluiceway.testing import fake
from sluiceway.testing.simulator import Answer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


class Distance(BaseModel):
    km: int


class Means(Enum):
    TRAIN = "train"
    SHIP = "ship"


class Leg(BaseModel):
    by: Means
    distance: Distance
    seats: int = 1


class Trip(BaseModel):
    model_config = ConfigDict(strict=True)

    leaves: date = Field(alias="leavesOn")
    legs: list[Leg]
    note: str | None = None
    tags: list[str] = Field(default_factory=list)


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def _is_even(cls, number):
        if number % 2:
            raise ValueError("must be even")
        return number


class Intention(BaseModel):
    intention: str


def warnings(caplog):
    return [
        record.getMessage()
        for record in caplog.records
        if record.levelno == logging.WARNING and record.name.startswith("sluiceway.client")
    ]


def test_data_is_taken_from_the_answer_and_asked_for_again_if_wrong(stack):
    sim, client = stack.sim, stack.start()
    sim.on("thinks", Answer('<think>Maybe {"km": 1}</think>\n```json\n{"km": 1006}\n```'))
    sim.on("rambles", Answer('<think>Maybe {"km": 1}'))
    sim.on("slips", Answer(data={"km": "far"}), Answer(data={"km": 7}))
    sim.on("is cut off", Answer('{"km": 10', finish_reason="length"))

    reply = client.submit("It thinks", schema=Distance).result(30)
    assert (reply.data, reply.attempts) == (Distance(km=1006), 1)
    sent = sim.requests[0].body["response_format"]["json_schema"]
    assert (sent["strict"], sent["schema"]["additionalProperties"]) == (True, False)

    reply = client.submit("It slips", schema=Distance).result(30)
    assert (reply.data, reply.attempts, reply.cost_usd) == (Distance(km=7), 2, Decimal("0.000022"))
    assert (reply.input_tokens, reply.output_tokens) == (10, 20)
    _, wrong, complaint = sim.requests[-1].body["messages"]
    assert wrong == {"role": "assistant", "content": '{"km": "far"}'}
    assert "$.km" in complaint["content"]

    for prompt, kind, calls in (
        ("It rambles", "invalid_response", 3),
        ("is cut off", "incomplete", 1),
    ):
        job = client.submit(prompt, schema=Distance)
        with pytest.raises(JobFailed) as caught:
            job.result(30)
        assert caught.value.kind == kind
        assert [each.cost_usd for each in job.attempts()] == [Decimal("0.000011")] * calls


def test_a_rich_model_comes_back_as_its_class_through_every_entry_point(stack):
    client = stack.start()
    data = {"leavesOn": "2031-05-06", "legs": [{"by": "ship", "distance": {"km": 9}}]}
    stack.sim.on("Plan", Answer(data=data))
    leg = Leg(by=Means.SHIP, distance=Distance(km=9), seats=1)
    trip = Trip(leavesOn=date(2031, 5, 6), legs=[leg], note=None, tags=[])

    job = client.submit("Plan", schema=Trip)
    assert job.result(30).data == trip
    assert client.job(job.id).result(30).data == data
    assert client.job(job.id, schema=Trip).result(30).data == trip
    cached = client.submit("Plan", schema=Trip).result(30)
    assert (cached.source, cached.data) == ("cache", trip)
    assert generate.delay("Plan it", schema=Trip).get(timeout=30)["data"] == data
    assert client.submit("Plan so", schema=Trip.model_json_schema()).result(30).data == data

    stack.sim.on("No", "refusal")
    assert client.submit("No", schema=Trip, fallback=trip).result(30).data == trip
    assert isinstance(client.submit("Make one up", schema=Trip).result(30).data, Trip)


def test_a_models_own_validator_runs_in_the_caller(caplog):
    with fake({"odd": {"number": 3}, "even": {"number": 4}}) as model:
        with pytest.raises(JobFailed, match="must be even") as caught:
            model.client.submit("odd", schema=Even).result(30)
        replies = model.client.map({"a": "odd", "b": "even"}, schema=Even, fallback={"number": 0})

    assert caught.value.kind == "invalid_response"
    assert [each.data.number for each in replies.values()] == [0, 4]
    assert (replies["a"].source, replies["a"].cause) == ("fallback", "invalid_response")
    assert (replies["a"].degraded, replies["a"].attempts) == (True, 1)
    assert len(warnings(caplog)) == 1


def test_a_fallback_may_be_falsy_or_have_computed_fields():
    class Square(BaseModel, extra="forbid"):
        side: int

        @computed_field
        def area(self) -> int:
            return self.side**2

    with fake({"": "refusal"}) as model:
        ask = model.client.submit
        assert ask("a", schema=Square, fallback=Square(side=2)).result(30).data == Square(side=2)
        assert ask("b", schema={"type": "array"}, fallback=[]).result(30).data == []
        assert ask("c", fallback="").result(30).text == ""


def test_map_has_an_entry_for_every_name(stack, caplog, capsys):
    impatient = stack.provider(timeout=0.2, max_attempts=1)
    providers = {"main": stack.provider(), "impatient": impatient}
    client = stack.start(providers=providers, routes={"default": ["main"]})
    stack.sim.on("Стражник", Answer(data={"intention": "сторожить ворота"}))
    stack.sim.on("silent", Answer(data={"intention": ""}))
    stack.sim.on("refuses", "refusal")
    stack.sim.on("hangs", "timeout")
    hangs = {"prompt": "hangs", "route": "impatient"}
    items = {"стражник": "Стражник, что делаешь?", "miller": "refuses", 7: hangs}
    idle = Intention(intention="")

    replies = client.map(items, schema=Intention, fallback=idle, progress=True)

    assert list(replies) == list(items)
    assert [(each.data.intention, each.degraded, each.cause) for each in replies.values()] == [
        ("сторожить ворота", False, None),
        ("", True, "refusal"),
        ("", True, "timeout"),
    ]
    assert "Стражник, что делаешь?" in [each.prompt for each in stack.sim.requests]
    assert warnings(caplog) == [
        f"Fallback for 'miller', job {replies['miller'].job_id}: refusal",
        f"Fallback for '7', job {replies[7].job_id}: timeout",
    ]
    shown = capsys.readouterr()
    assert ("3/3" in shown.err, shown.out) == (True, "")

    replies = client.map({"a": "silent", "b": "refuses"}, schema=Intention)
    assert (replies["a"].data, replies["a"].degraded) == (idle, False)
    assert (type(replies["b"]), replies["b"].kind) == (JobFailed, "refusal")
    assert client.map({}) == {}


def test_a_wait_that_times_out_leaves_the_job_running(stack, caplog):
    client = stack.client
    job, result = client.submit("Hello", stream=True), generate.delay("Hello too")
    late = client.map({"a": "One", "b": {"prompt": "Two", "fallback": "later"}}, timeout=0.01)

    errors = [late["a"]]
    for wait in (job.result, lambda timeout: list(job.stream(timeout)), result.get):
        with pytest.raises(TimeoutError) as caught:
            wait(timeout=0.01)
        errors.append(caught.value)
    assert all(isinstance(e, TimeoutError) and isinstance(e, CeleryTimeoutError) for e in errors)
    assert (late["b"].text, late["b"].degraded, late["b"].cause) == ("later", True, "timeout")
    assert warnings(caplog) == [f"Fallback for 'b', job {late['b'].job_id}: timeout"]

    stack.worker()
    wait_until(lambda: len(client.jobs(state="succeeded")) == 4)
    assert job.result(timeout=0).source == "provider"


@pytest.mark.on_both_databases
@pytest.mark.parametrize("item", ["", 5, {"promt": "x"}, {"prompt": "x", "priority": "urgent"}])
def test_map_names_the_bad_item_and_stores_nothing(stack, item):
    with pytest.raises(InvalidRequest, match=r"^item 'miller': "):
        stack.client.map({"guard": "Fine", "miller": item})
    assert stack.client.jobs() == []


def test_an_items_fields_win_over_the_shared_ones(caplog):
    with fake({"bad": "refusal", "": "fine"}) as model:
        client = model.client
        items = {"a": "x", "b": {"prompt": "y", "max_tokens": 5, "entity": "other"}}
        client.map(items, max_tokens=9)
        client.map({"c": "bad"}, entity=None, fallback="later")

        assert [job.info().entity for job in client.jobs()] == [None, "other", "a"]
        assert {each.prompt: each.max_tokens for each in model.requests[:2]} == {"x": 9, "y": 5}
        assert "'c'" in warnings(caplog)[0]
        with pytest.raises(InvalidRequest, match="takes a dict"):
            client.map(["x", "y"])


@pytest.mark.slow
def test_a_check_that_is_too_slow_is_final_and_holds_up_no_other_account(stack):
    backtracking = {"type": "string", "pattern": "(?=.*z)a"}  # Each start reads to the end.
    stack.sim.on("Nest", Answer(json.dumps("a" * 60_000)))
    # With one call at a time, a check that kept its permit would hold up the others too.
    providers = {name: stack.provider(max_concurrency=1) for name in ("main", "spare")}
    client = stack.start(providers=providers)
    slow = [client.submit(f"Nest {n}", schema=backtracking, account="a") for n in range(4)]
    wait_until(lambda: stack.sim.totals.calls == 4)

    other = client.submit("How far?", schema=Distance, account="b")

    assert other.result(30).source == "provider"
    for job in slow:
        with pytest.raises(JobFailed, match="too long to check") as caught:
            job.result(30)
        assert (caught.value.kind, len(job.attempts())) == ("bad_request", 1)
    assert other.info().finished_at < max(job.info().finished_at for job in slow)
