"""The ledger's references to a job's texts."""

import json

from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import to_json

from sluiceway.money.texts import LONG, restore, shorten

AWKWARD = st.lists(st.sampled_from(['"', "\\", "\0", "\1", "\n", ":", ",", "é", "🌊"])).map("".join)
TEXTS = st.builds(lambda head, tail: f"{head}{'x' * LONG}{tail}", AWKWARD, AWKWARD)


def dump(value):
    return to_json(value).decode()


@given(TEXTS, AWKWARD)
def test_a_body_comes_back_exactly_and_is_json_meanwhile(text, other):
    kept = dump({"messages": [other, {"content": text}]})
    body = dump({"input": [text, other, text], "quoted": f'{other}"{text}', other: 1.5})

    short = shorten(json.loads(body), kept).decode()

    assert restore(short, kept) == body
    first, middle, last = json.loads(short)["input"]
    assert (first, middle) == (last, other)
    assert first.startswith("[the job's text ")
    assert json.loads(short)["quoted"] == f'{other}"{text}'


def test_a_text_that_looks_like_a_reference_stays_itself():
    kept = dump(["x" * LONG])
    reference = shorten(json.loads(kept), kept).decode()
    body = dump([*json.loads(reference), reference[2:-2], "x" * LONG])

    assert restore(shorten(json.loads(body), kept).decode(), kept) == body


def test_a_reference_that_an_earlier_release_stored_is_restored():
    kept = dump(['Say "é" \\ \n' * 20])

    assert restore(r"""["\u005bthe job's text 5acd2b8de6d0c32bf3f04957]"]""", kept) == kept
