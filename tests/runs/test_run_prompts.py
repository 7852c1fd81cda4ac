"""A run's prompt as text or as a function, and the request fields that it gives all its rows."""

import shlex
from pathlib import Path

import pandas as pd
import pytest

from sluiceway import InvalidRequest
from tests.support.analyst import save, sluiceway

pytestmark = pytest.mark.in_process

ROWS = [{"Ticket Text": "Late", "stars": 1}, {"Ticket Text": "Says {{ stars }}", "stars": 2}]


@pytest.fixture(scope="module")
def _started(shared_stack):
    shared_stack.start()


@pytest.fixture
def sim(sim):
    sim.configure(default="ok")
    return sim


def sent(sim):
    return sorted([each["content"] for each in call.body["messages"]] for call in sim.requests)


def test_a_prompt_as_text_takes_columns_variables_and_any_request_field(client, sim):
    Path("system.j2").write_text("You work at {{ shop }}, for {{ stars }} stars.")
    out = client.run(
        ROWS,
        prompt="{{ shop }}: {{ ticket_text }}",
        system_template="system.j2",
        variables={"shop": "Acme"},
        params={"seed": 7},
        prompt_version="v2",
        account="lab",
    )

    assert sent(sim) == [
        ["You work at Acme, for 1 stars.", "Acme: Late"],
        ["You work at Acme, for 2 stars.", "Acme: Says {{ stars }}"],
    ]
    assert [call.body["seed"] for call in sim.requests] == [7, 7]
    assert client.usage(account="lab", by="prompt_version")["v2"].calls == len(out) == 2


def test_the_cache_can_be_turned_off_for_a_run(client, sim):
    def sources(**options):
        return {row["source"] for row in client.run(ROWS, prompt="{{ stars }}!", **options)}

    assert [sources(), sources(), sources(cache=False)] == [{"provider"}, {"cache"}, {"provider"}]


@pytest.mark.parametrize("kind", [list, pd.DataFrame])
def test_a_function_gets_each_row_and_its_text_is_no_template(client, sim, kind):
    def prompt(row):
        text = row["Ticket Text"]
        return text if row["stars"] == 2 else [{"role": "user", "content": f"In turns: {text}"}]

    client.run(kind(ROWS), prompt=prompt, cache=False)

    assert sent(sim) == [["In turns: Late"], ["Says {{ stars }}"]]


def test_a_functions_own_error_is_raised_with_its_row_before_anything_is_sent(client, sim):
    with pytest.raises(ZeroDivisionError) as raised:
        client.run(ROWS, prompt=lambda row: str(1 / (row["stars"] - 2)))

    assert "row 1" in raised.value.__notes__[0]
    assert not sim.requests


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"prompt": "Which team?"}, "The prompt uses no column"),
        ({"prompt": "{{ stars "}, "line 1"),
        ({"prompt": "Rate {{ strs }}"}, "'strs'"),
        ({"prompt": 7}, "as text, or a function"),
        ({"prompt": lambda row: None}, "must return text or messages, not NoneType"),
        ({"prompt": "{{ stars }}", "template": "a.j2"}, "not both"),
        ({"template": "Rate {{ stars }}" * 50}, "goes in `prompt`"),
        ({"prompt": "{{ stars }}", "params": {"model": "other"}}, "^params: may not set model"),
    ],
)
def test_a_bad_prompt_or_field_is_refused(client, sim, options, problem):
    with pytest.raises(InvalidRequest, match=problem):
        client.run(ROWS, **options)
    assert not sim.requests


def test_a_rows_own_params_are_laid_over_the_runs(client, sim):
    client.run([{"prompt": "Own", "params": {"seed": 1}}], params={"seed": 7, "top_p": 0.5})

    [call] = sim.requests
    assert (call.body["seed"], call.body["top_p"]) == (1, 0.5)


def test_the_command_takes_them_as_flags_and_repeats_them_for_resuming(sim):
    sim.on("Late", "bad_request", "ok")
    flags = ["--prompt", "{{ code }} {{ ticket_text }}", "--variable", "code=7.10", "--no-cache"]
    flags += ["--param", "seed=7", "--param", 'stop="7"', "--param", "user=ann"]

    first = sluiceway("run", save("rows.jsonl", *ROWS), *flags)
    again = sluiceway(*shlex.split(first.stderr.splitlines()[-1])[1:])

    assert (first.exit_code, again.exit_code) == (1, 0)
    assert sent(sim) == [["7.10 Late"], ["7.10 Late"], ["7.10 Says {{ stars }}"]]
    assert {(c.body["seed"], c.body["stop"], c.body["user"]) for c in sim.requests} == {
        (7, "7", "ann")
    }
