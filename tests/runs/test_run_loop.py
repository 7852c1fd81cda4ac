"""The daily loop: repairing a run's failed rows, and reading the run back with its own columns."""

import json
import shlex
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Literal

import narwhals as nw
import pandas as pd
import pytest
from pydantic import BaseModel

from sluiceway import Client, InvalidRequest
from sluiceway.features.replay.recorded import RecordedInput
from sluiceway.runs import store
from sluiceway.runs.recording import read_recording, write_recording
from sluiceway.testing.simulator import Answer
from tests.support.analyst import parsed, save, sluiceway

pytestmark = [
    pytest.mark.in_process,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

OLD, NEW = "Old: {{ text }}", "New: {{ text }}"


@pytest.fixture(scope="module")
def _started(shared_stack):
    providers = {
        "main": shared_stack.provider(),
        "vectors": shared_stack.provider(api="embeddings"),
    }
    shared_stack.start(providers=providers, cache={"enabled": False})


@pytest.fixture
def sim(sim):
    sim.on("Old: hard", "bad_request")
    return sim


@pytest.fixture
def name(request):
    return request.node.name


def tickets(*texts):
    return [{"id": number, "text": text} for number, text in enumerate(texts)]


def sent(sim):
    """The prompts that were sent since the last look."""
    prompts = sorted(each.prompt for each in sim.requests)
    sim.reset()
    return prompts


def answers(rows):
    return [row["answer"] and row["answer"].rpartition("to: ")[2] for row in rows]


def figures(client, name):
    return store.figures(client._base.services.open().db, [name])[name]


@pytest.mark.parametrize("key_column", [None, "id"])
def test_only_failed_pays_for_failed_new_and_edited_rows(client, sim, name, key_column):
    options = {"name": name, "key_column": key_column}
    client.run(tickets("easy", "hard", "typo", "easy"), prompt=OLD, **options)
    sent(sim)
    rows = [
        row | {"note": "A new column"} for row in tickets("easy", "hard", "fixed", "easy", "new")
    ]
    repair = options | {"prompt": NEW, "params": {"seed": 7}, "only_failed": True}

    assert client.run(rows, dry_run=True, **repair)["to_ask"] == 3
    out = client.run(rows, **repair)

    assert sent(sim) == ["New: fixed", "New: hard", "New: new"]
    assert answers(out) == ["Old: easy", "New: hard", "New: fixed", "Old: easy", "New: new"]
    assert client.results(name) == out
    assert figures(client, name) == (5, 5, 0, 0, 0, 0)
    assert client.run(out, **repair | {"prompt": "Third: {{ text }} {{ note }}"}) == out
    assert sent(sim) == []


def test_a_row_that_is_to_be_redone_counts_as_unsubmitted_until_it_is(client, name):
    rows = tickets("easy", "hard", "other")
    first, *_ = client.run(rows, name=name, prompt=OLD)

    # As `redo` does before it submits anything.
    store.release_keys(client._base.services.open().db, [first["job_id"]])
    assert figures(client, name) == (3, 1, 1, 0, 0, 1)

    client.run(rows, name=name, prompt=OLD)
    assert figures(client, name) == (3, 2, 1, 0, 0, 0)


def test_only_failed_sees_just_the_cells_that_a_function_reads(client, sim, name):
    rows = tickets("easy", "hard", "typo")
    client.run(rows, name=name, prompt=lambda row: f"Old: {row['text']}")
    sent(sim)
    rows = [row | {"id": row["id"] + 10} for row in tickets("easy", "hard", "fixed")]

    client.run(pd.DataFrame(rows), name=name, prompt=NEW, only_failed=True)

    assert sent(sim) == ["New: fixed", "New: hard"]
    assert [row["id"] for row in client.results(name)] == [10, 11, 12]


def test_only_failed_notices_an_edit_of_a_rows_own_request(sim, name):
    def rows(system):
        return save("in.jsonl", "easy", "Old: hard", {"prompt": "own", "system": system})

    sluiceway("run", rows("Be brief."), "--run", name)
    sent(sim)
    sluiceway("run", rows("Be kind."), "--run", name, "--temperature", 0, "--only-failed")

    assert sent(sim) == ["Old: hard", "own"]


def test_an_answer_that_does_not_fit_the_new_schema_is_no_good_one(client, sim, name):
    class Loose(BaseModel):
        team: str

    class Strict(BaseModel):
        team: Literal["post", "bank"]

    sim.configure(default=Answer(data={"team": "post"}))
    sim.on("Old: odd", Answer(data={"team": "other"}))
    client.run(tickets("easy", "odd"), name=name, prompt=OLD, schema=Loose)
    asked = len(sim.requests)

    out = client.run(tickets("easy", "odd"), name=name, prompt=NEW, schema=Strict, only_failed=True)

    sim.configure(default="ok")
    assert [each.prompt for each in sim.requests[asked:]] == ["New: odd"]
    assert [row["team"] for row in out] == ["post", "post"]


def test_some_of_a_runs_rows_update_it_and_the_others_stay(client, sim, name):
    client.run(tickets("same", "hard", "same", "hard"), name=name, prompt=OLD)

    client.run([{"id": 3, "text": "hard"}, {"id": 1, "text": "eased"}], name=name, prompt=NEW)

    stored = client.results(name)
    assert [row["id"] for row in stored] == [0, 1, 2, 3]
    assert answers(stored) == ["Old: same", "New: eased", "Old: same", "New: hard"]


def test_a_trial_of_the_first_rows_leaves_the_others_in_the_run(client, sim, name):
    rows = [{"text": text} for text in ("typo", "two", "three")]
    client.run(rows, name=name, prompt=OLD)

    client.run([{"text": "fixed"}, *rows[1:]], name=name, prompt=OLD, limit=1)

    assert sorted(answers(client.results(name))) == ["Old: fixed", "Old: three", "Old: two"]


def test_a_changed_attachment_is_an_edit_and_is_shared_with_its_request(client, sim, name):
    def folder(**files):
        Path("scans").mkdir(exist_ok=True)
        for stem, content in files.items():
            Path(f"scans/{stem}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + content)
        return "scans"

    first = client.run(folder(a=b"one", b=b"two"), name=name, prompt="Read it.")
    out = client.run(folder(b=b"new"), name=name, prompt="Read it well.", only_failed=True)

    assert [new["job_id"] == old["job_id"] for new, old in zip(out, first, strict=True)] == [
        True,
        False,
    ]
    assert client.results(name) == out
    command = shlex.split(sluiceway("replay", "unpack", name, "new").stdout)[1:]
    Path("scans/a.png").unlink()
    assert sluiceway(*command, "--replay", name).exit_code == 0


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"name": "a slip"}, "no run named 'a slip'"),
        ({"rows": [{"body": "easy"}], "prompt": "{{ body }}"}, "used the column 'text'"),
        ({"rows": [{"text": "other"}]}, "would not be kept"),
    ],
)
def test_only_failed_refuses_to_pay_for_every_row(client, sim, name, change, problem):
    options = {"rows": tickets("easy", "fine"), "name": name, "prompt": OLD}
    client.run(**options)
    sent(sim)

    with pytest.raises(InvalidRequest, match=problem):
        client.run(**options | change, only_failed=True)

    assert (sent(sim), len(client.results(name))) == ([], 2)


def test_raising_max_tokens_pays_only_for_rows_that_were_cut_off(sim, name):
    sim.on("long", Answer("Once upon", finish_reason="length"), Answer("Once upon a time."))
    command = ["run", save("in.jsonl", "short", "long"), "--run", name, "--max-tokens"]
    assert "raise max_tokens" in sluiceway(*command, 50).stderr
    asked = len(sim.requests)

    raised = sluiceway(*command, 500)
    replayed = sluiceway(*command, 500, "--replay", name)

    assert [each.prompt for each in sim.requests[asked:]] == ["long"]
    for result in (raised, replayed):
        assert [row["finish_reason"] for row in parsed(result.stdout)] == ["stop", "stop"]
    sent(sim)
    sluiceway(*command, 1)  # Neither answer has room under this cap.
    assert sent(sim) == ["long", "short"]


def test_results_after_a_repair_has_one_for_each_row(sim, name):
    Path("in.csv").write_text("text,,note\neasy,a,\nhard,b,\n")
    sluiceway("run", "in.csv", "--run", name, "--prompt", OLD)
    Path("in.csv").write_text("text,,note\neasy,a,\neased,c,x\n")

    written = sluiceway("run", "in.csv", "--run", name, "--prompt", OLD, "--format", "csv")

    stored = sluiceway("results", name, "--format", "csv").stdout.splitlines()
    assert [line.split(",", 2)[2] for line in stored] == written.stdout.splitlines()
    assert written.stdout.count("succeeded") == 2
    assert "Retried 0" in sluiceway("retry", "--run", name).output


def test_a_retried_job_answers_its_row(client, sim, name):
    [row] = client.run(tickets("hard"), name=name, prompt=OLD)
    sim.reset()

    sluiceway("retry", row["job_id"])
    client.jobs(run=name)[0].result(60)

    assert answers(client.results(name)) == ["Old: hard"]
    assert figures(client, name) == (1, 1, 0, 0, 0, 0)


def test_jobs_that_a_program_adds_under_the_name_come_after_the_rows(client, sim, name):
    client.run(tickets("easy"), name=name, prompt=OLD)
    client.submit("Added", run=name).result(60)

    stored = client.results(name)

    assert [(row["text"], row["prompt"]) for row in stored] == [
        ("easy", "Old: easy"),
        (None, "Added"),
    ]


def test_cells_come_back_as_they_were_given(client, sim, name):
    cells = {
        "text": "nul \0, 😀",
        "day": date(2030, 1, 31),
        "at": datetime(2030, 1, 31, 7, 5),
        "price": Decimal("1.50"),
        "large": 2**70,
        "ratio": float("inf"),
        "nested": {"tags": ["a", 1], "$date": "not one"},
        "alike": {"$date": "not one"},
        "half": "\ud83d",
        "gap": None,
    }
    client.run([cells | {"photo": b"\x89PNG\xff"}], name=name, prompt="{{ day }}")

    with Client() as other:
        [row] = other.results(name)

    assert {name: row[name] for name in cells} == cells
    assert row["photo"] is None


@pytest.mark.parametrize("into", ["pandas", "polars", "arrow"])
def test_results_as_a_frame(client, sim, name, into):
    out = client.run(tickets("easy", "hard"), name=name, prompt=OLD, prefix="ai_")

    frame = nw.from_native(client.results(name, into=into))

    assert frame.columns == list(out[0])
    assert frame.select("id", "ai_state").rows() == [(0, "succeeded"), (1, "failed")]


def test_embedded_rows_come_back_with_their_columns(client, sim, name):
    rows = tickets("one", "", "two", "one")
    out = client.run(rows, name=name, embed="text")

    assert [row["state"] for row in out] == ["succeeded", "failed", "succeeded", "succeeded"]
    assert client.results(name) == out
    assert figures(client, name) == (4, 3, 1, 0, 0, 0)


def test_an_image_is_stored_only_with_its_job(shared_stack, client, sim, name):
    url = "data:image/png;base64," + "iVBORw0KGgo" * 4
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    client.run([{"messages": messages}], name=name)
    client.run(pd.DataFrame({"messages": [json.dumps(messages)]}), name=f"{name} as text")

    stored = shared_stack.sql(f"SELECT content FROM sluiceway_run_rows WHERE run LIKE '{name}%'")
    assert len(stored) == 2
    assert "iVBOR" not in str(stored)


def test_a_colleague_runs_an_exported_run_again(client, sim, name):
    schema = {"type": "object", "properties": {"team": {"type": "string"}}}
    Path("ask.j2").write_text("{% include 'parts/lead.j2' %}: {{ text }}")
    Path("parts").mkdir()
    Path("parts/lead.j2").write_text("{{ word }}")
    rows = [row | {"email": "ann@example.com"} for row in tickets("easy", "hard")]
    options = {"name": name, "schema": schema, "params": {"seed": 7}}
    client.run(rows, template="ask.j2", variables={"word": "Old"}, **options)
    out = client.run(rows, prompt=NEW, only_failed=True, **options)
    first = [each.body for each in sim.requests]
    Path("run.jsonl").write_text(exported := sluiceway("replay", "export", name).stdout)

    sluiceway("replay", "import", "run.jsonl", "--run", "theirs")
    commands = [
        shlex.split(each)[1:]
        for each in sluiceway("replay", "unpack", "theirs", "new").stdout.splitlines()
    ]

    assert "ann@example.com" not in exported
    assert [(r["text"], r["team"]) for r in client.results("theirs")] == [
        (r["text"], r["team"]) for r in out
    ]
    replayed = parsed(sluiceway(*commands[-1], "--replay", "theirs", "--run", "free").stdout)
    assert [row["data"]["team"] for row in replayed] == [row["team"] for row in out]
    assert [sluiceway(*each).exit_code for each in commands] == [1, 0]
    again = [each.body for each in sim.requests[len(first) :]]
    assert sorted(map(json.dumps, again)) == sorted(map(json.dumps, first))


@pytest.mark.parametrize("file", ["schema.json", "options.json", "rows.jsonl", "prompt.j2"])
def test_a_template_may_have_the_name_of_a_file_that_unpack_writes(client, sim, name, file):
    Path(file).write_text("Be brief about {{ text }}")
    schema = {"type": "object", "properties": {"team": {"type": "string"}}}
    client.run(tickets("easy"), name=name, prompt=OLD, system_template=file, schema=schema)

    command = shlex.split(sluiceway("replay", "unpack", name, "new").stdout)[1:]

    assert sluiceway(*command).exit_code == 0
    first, again = (each.body for each in sim.requests)
    assert again == first


def test_a_run_of_a_function_is_unpacked_as_its_requests(client, sim, name):
    def shout(row):
        return row["text"].upper()

    client.run(tickets("easy"), name=name, prompt=shout)

    command = shlex.split(sluiceway("replay", "unpack", name, "new").stdout)[1:]

    assert parsed(Path("new/rows.jsonl").read_text()) == [{"text": "easy"}]
    assert "def shout(row)" in Path("new/prompt.py").read_text()
    assert sluiceway(*command, "--replay", name).exit_code == 0
    assert "not empty" in sluiceway("replay", "unpack", name, "new").stderr


def test_the_results_command_gives_each_rows_key_and_prompt(sim, name):
    Path("data.csv").write_text("id,text\n7,easy\n")
    Path("own.csv").write_text("prompt,note\neasy,a\n")
    sluiceway("run", "data.csv", "--run", name, "--prompt", OLD, "--key-column", "id")
    sluiceway("run", "own.csv", "--run", f"{name} own")

    data, own = (
        sluiceway("results", each, "--format", "csv").stdout.splitlines()
        for each in (name, f"{name} own")
    )

    assert data[0].startswith("key,prompt,id,text,answer,")
    assert data[1].startswith("7,Old: easy,7,easy,")
    assert own[0].startswith("key,prompt,note,answer,")


def test_a_run_is_read_back_though_its_input_has_a_column_named_as_an_answers(client, sim, name):
    sluiceway("run", save("in.jsonl", {"prompt": "easy", "state": "Ohio"}), "--run", name)

    [row] = client.results(name)

    assert (row["input_state"], row["state"]) == ("Ohio", "succeeded")
    assert "Ohio" in sluiceway("results", name, "--format", "csv").stdout


@pytest.mark.parametrize("key_column", [None, "id"])
def test_two_accounts_with_one_run_name_keep_their_own_rows(client, sim, name, key_column):
    options = {"rows": tickets("easy"), "name": name, "key_column": key_column}
    client.run(prompt=OLD, account="ann", **options)

    with pytest.raises(InvalidRequest, match="another account"):
        client.run(prompt=NEW, account="bob", only_failed=True, **options)
    client.run(prompt=NEW, account="bob", **options)

    assert answers(client.results(name)) == ["Old: easy", "New: easy"]


def test_columns_with_like_names_neither_hide_an_edit_nor_get_exported(client, sim, name):
    def rows(*texts):
        return [{"c": text, "c++": "private"} for text in texts]

    client.run(rows("one", "two"), name=name, prompt="Old: {{ c }}")

    out = client.run(rows("two", "one"), name=name, prompt="New: {{ c }}", only_failed=True)

    assert answers(out) == ["Old: two", "Old: one"]
    assert "private" not in sluiceway("replay", "export", name).stdout


def test_a_row_with_no_key_does_not_take_the_job_of_a_row_that_has_one(client, sim, name):
    one = {"prompt": "one", "note": "a"}
    sluiceway("run", save("in.jsonl", one | {"key": "k"}, "same"), "--run", name)

    rows = save("in.jsonl", one, "same", {"prompt": "two", "key": "k"})
    sluiceway("run", rows, "--run", name, "--temperature", 0, "--only-failed")

    assert answers(client.results(name)) == ["one", "same", "two"]


def test_a_repaired_duplicate_is_not_paid_for_again_when_its_twin_is_left_out(client, sim, name):
    rows = tickets("twin", "twin")
    client.run(rows[:1], name=name, prompt=OLD)
    _, second = client.run(rows, name=name, prompt=NEW, only_failed=True)
    sent(sim)

    assert client.run(rows[1:], name=name, prompt=NEW, only_failed=True) == [second]
    assert sent(sim) == []
    kept, new = client.run([rows[1], {"id": 2, "text": "twin"}], name=name, prompt=NEW)
    assert (kept, sent(sim)) == (second, ["New: twin"])
    assert new["job_id"] != kept["job_id"]


def test_only_failed_refuses_rows_whose_own_prompts_a_template_replaces(client, sim, name):
    rows = [{"id": 1, "prompt": "one"}, {"id": 2, "prompt": "two"}]
    client.run(rows, name=name)

    with pytest.raises(InvalidRequest, match="would not be kept"):
        client.run(rows, name=name, prompt="Well: {{ prompt }}", only_failed=True)


def test_only_failed_refuses_an_earlier_releases_run_that_was_resumed_in_part(client, sim, name):
    rows = tickets("one", "two", "three")
    for row in rows:  # An earlier release stored the jobs alone.
        client.submit(f"Old: {row['text']}", run=name, key=str(row["id"])).result(60)
    client.run(rows, name=name, prompt=OLD, key_column="id", limit=1)

    with pytest.raises(InvalidRequest, match="resume it once"):
        client.run(rows, name=name, prompt=NEW, key_column="id", only_failed=True)


def test_an_export_has_no_column_that_a_function_may_only_have_passed_on(client, sim, name):
    def rows(*texts):
        return [{"text": text, "email": "ann@example.com"} for text in texts]

    client.run(rows("one", "two"), name=name, prompt=lambda row: "{text}".format(**row))

    Path("run.jsonl").write_text(exported := sluiceway("replay", "export", name).stdout)

    assert "ann@example.com" not in exported
    sluiceway("replay", "import", "run.jsonl", "--run", theirs := f"{name} theirs")
    assert [row["prompt"] for row in client.results(theirs)] == ["one", "two"]
    with pytest.raises(InvalidRequest, match="would not be kept"):
        client.run(rows("two", "one"), name=theirs, prompt=NEW, only_failed=True)


def test_a_lambda_is_stored_without_the_rest_of_its_line(client, sim, name):
    client.run([{"text": "easy", "pin": "private"}], name=name, prompt=lambda row: row["text"])

    exported = sluiceway("replay", "export", name).stdout

    assert "lambda row: row[" in exported
    assert "private" not in exported


def test_unpacking_a_recording_touches_no_file_outside_its_folder(client, sim, name):
    client.run(tickets("my-scan.png"), name=name, prompt=OLD)
    *jobs, given, row = read_recording(sluiceway("replay", "export", name).stdout.splitlines())[1]

    def unpack(run, **changes):
        recipes = [given.input.recipes[0].model_copy(update=changes)]
        changed = RecordedInput(input=given.input.model_copy(update={"recipes": recipes}))
        Path("run.jsonl").write_bytes(b"".join(write_recording(run, jobs, [changed, row])))
        sluiceway("replay", "import", "run.jsonl")
        return sluiceway("replay", "unpack", run, run)

    assert "outside" in unpack("climbs", templates={"../stray.j2": "Hello"}).stderr
    assert not Path("stray.j2").exists()
    assert "two templates" in unpack("twice", templates={"a.j2": "One", "./a.j2": "Two"}).stderr
    command = unpack("attaches", options={"prompt": OLD, "attach": ["text"]}).stdout
    assert command == "sluiceway run attaches/requests.jsonl --run attaches-again\n"
