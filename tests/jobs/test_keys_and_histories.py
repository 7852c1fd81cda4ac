"""A name that a caller chose never leads to an answer made from another conversation."""

import pytest

from sluiceway import InvalidRequest, JobFailed
from sluiceway.tasks import generate

pytestmark = [pytest.mark.in_process, pytest.mark.on_both_databases]


def test_one_key_with_two_entities_is_refused_if_either_has_history(stack):
    client = stack.start()
    first = client.submit("What is my name?", key="k", entity="ann", history=5)

    assert client.submit("What is my name?", key="k", entity="ann", history=5).id == first.id
    for other in ({"entity": "bob", "history": 5}, {"entity": "bob"}, {}):
        with pytest.raises(InvalidRequest, match="different request"):
            client.submit("What is my name?", key="k", **other)

    plain = client.submit("Hello", key="plain", entity="ann")
    assert client.submit("Hello", key="plain", entity="bob").id == plain.id
    with pytest.raises(InvalidRequest, match="different request"):
        client.submit("Hello", key="plain", entity="bob", history=5)


def test_one_task_id_with_two_histories_is_refused(stack):
    generate.apply_async(["Who am I?"], {"entity": "ann", "history": 5}, task_id="mine")

    with pytest.raises(InvalidRequest, match="different request"):
        generate.apply_async(["Who am I?"], {"entity": "bob", "history": 5}, task_id="mine")


def test_a_replay_does_not_give_another_entitys_answer(stack):
    client, asked = stack.start(), {"key": "k", "history": 5}
    client.submit("Who am I?", run="monday", entity="ann", **asked).result(30)

    with pytest.raises(JobFailed, match="another entity"):
        client.submit("Who am I?", replay="monday", entity="bob", **asked).result(30)
