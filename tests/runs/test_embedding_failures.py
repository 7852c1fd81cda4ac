"""A text or a limit that fails a call for embeddings costs the other rows nothing."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sluiceway import Settings
from sluiceway.calls.call import Fault, Response
from sluiceway.calls.recovery import RetryState
from sluiceway.requests.kinds import kind_of
from sluiceway.schemas import Request
from sluiceway.testing.simulator import vector_for

SIZE = 4


@pytest.fixture(scope="module")
def _started(shared_stack):
    vectors = shared_stack.provider(api="embeddings", model="mini", price={"input": 1})
    shared_stack.start(providers={"vectors": vectors})


@pytest.fixture
def stack(shared_stack, _started):
    shared_stack.sim.reset()
    shared_stack.sim.configure(usage=None, dimensions=SIZE, max_texts=2048)
    return shared_stack


def embed(stack, texts, **options):
    return stack.client.run([{"text": text} for text in texts], embed="text", **options)


def billed(stack):
    return sorted(text for each in stack.sim.requests if each.usage for text in each.body["input"])


@pytest.mark.in_process
@pytest.mark.parametrize("at", [0, 171])
@pytest.mark.slow
def test_a_text_that_the_server_always_fails_on_fails_alone(stack, at):
    stack.sim.on("Poison", "server")
    good = [f"Passage {number}" for number in range(200)]

    with pytest.warns(UserWarning, match="No model answered 1 row"):
        rows = embed(stack, [*good[:at], "Poison", *good[at:]])

    bad = rows.pop(at)
    assert (bad["state"], bad["vector"], bad["error"][:16]) == ("failed", None, "server: HTTP 500")
    assert [row["vector"] for row in rows] == [vector_for(text, SIZE) for text in good]
    assert billed(stack) == sorted(good)


@pytest.mark.in_process
@pytest.mark.slow
def test_a_server_that_fails_for_a_moment_fails_no_text(stack):
    embed(stack, ["A success, so that an earlier test's failure does not help open the breaker"])
    stack.sim.reset()
    stack.sim.script(*["server"] * 4)
    rows = embed(stack, "abcd")
    assert [row["vector"] for row in rows] == [vector_for(text, SIZE) for text in "abcd"]
    assert billed(stack) == list("abcd")


@pytest.mark.in_process
@pytest.mark.slow
def test_an_empty_cell_fails_alone_and_is_not_sent(stack):
    with pytest.warns(UserWarning) as warned:
        rows = embed(stack, ["a", None, " \t", "b"])

    assert [row["state"] for row in rows] == ["succeeded", "failed", "failed", "succeeded"]
    assert "empty" in rows[1]["error"]
    assert "empty in 2 rows, left with no vector: rows 1, 2" in str(warned[0].message)
    assert [each.body["input"] for each in stack.sim.requests] == [["a", "b"]]


@pytest.mark.slow
@pytest.mark.in_process
def test_a_server_that_takes_ten_texts_is_called_about_once_for_every_ten(stack):
    stack.sim.configure(max_texts=10)
    texts = [f"Passage {number}" for number in range(1000)]

    rows = embed(stack, texts)

    assert [row["vector"] for row in rows] == [vector_for(text, SIZE) for text in texts]
    assert len(stack.sim.requests) <= 110


def search(count, fault_of):
    """Take a job that has failed once through its parts. Return its vectors and its calls."""
    request = Request(messages=[], texts=[str(n) for n in range(count)])
    provider = Settings(providers={"a": {"kind": "openai", "model": "m"}}).providers["a"]
    kind, state, calls = kind_of(request), RetryState(failures={"a": 1}), []
    while not calls or (kind.needs_more(request, state) and len(calls) < 1000):
        calls.append(part := list(map(int, kind.call(request, [], state, provider).texts)))
        response = Response("billed", vectors=[struct.pack("<f", n) for n in part])
        if fault := fault_of(part):
            response = Response("rejected", fault)
        state = kind.advance(request, state, response) or state
    return kind.answer(state, response, provider)["embedding"].tolist(), calls


@pytest.mark.parametrize(
    ("message", "most_calls"),
    [
        ("HTTP 413: input batch size 256 > maximum allowed batch size 10", 27),
        ("HTTP 400: at most 10 texts of 200 tokens each", 27),
        ("HTTP 400: no reason given", 36),
    ],
)
def test_the_limit_is_found_whether_or_not_the_refusal_states_it(message, most_calls):
    vectors, calls = search(256, lambda part: len(part) > 10 and Fault("bad_request", message))
    assert vectors == [[n] for n in range(256)]
    assert len(calls) <= most_calls


@given(
    st.dictionaries(st.integers(0, 39), st.sampled_from(["server", "too_large"]), max_size=7),
    st.integers(1, 40),
)
def test_any_mix_of_bad_texts_and_a_limit_fails_only_the_bad_texts(bad, limit):
    def fault_of(part):
        kinds = ["too_large"] if len(part) > limit else [bad[n] for n in part if n in bad]
        return kinds and Fault(kinds[0], "no reason given")

    vectors, calls = search(40, fault_of)

    assert vectors == [None if n in bad else [n] for n in range(40)]
    bought = [n for part in calls if not fault_of(part) for n in part]
    assert bought == [n for n in range(40) if n not in bad]
