"""Replaying a run from the database, and from its exported file."""

import json
import tracemalloc

import pytest
from click.testing import CliRunner

from sluiceway import Client, JobFailed
from sluiceway.cli import main
from sluiceway.features.replay.recorded import Recorded
from sluiceway.requests.identity import fingerprint, name_within
from sluiceway.runs.recording import write_recording
from sluiceway.schemas import Reply, Request
from sluiceway.tasks import generate
from sluiceway.testing import fake
from sluiceway.testing.simulator import Answer
from tests.support import FIXTURES
from tests.support.operator import report

pytestmark = pytest.mark.in_process

FORMAT_1 = FIXTURES / "recording-format-1.jsonl"
OWN = {"job_id", "source", "attempts", "cost_usd"}


# What the recording of format 1 was made from, and what each call gave. Never change these.
STORY = [
    ({"prompt": "Roll", "entity": "guard", "history": 5}, "six"),
    ({"prompt": "Roll", "entity": "miller", "temperature": 1}, "two"),
    ({"prompt": "Roll", "entity": "guard", "history": 5}, "one"),
    ({"prompt": "Roll", "account": "acme", "params": {"top_p": 0.1}}, "Пять\0\u2028🎲"),
    ({"prompt": "How far?", "key": "far", "schema": {"type": "object"}}, '{"km": 1006}'),
    ({"prompt": "Forbidden", "key": "soft", "fallback": "later"}, "later"),
    ({"prompt": "Forbidden", "entity": "guard"}, "refusal"),
    ({"prompt": "Tool", "prompt_version": "v2", "metadata": {"tick": 3}}, ""),
]


def outcome(job):
    try:
        return job.result(30).model_dump(exclude=OWN)
    except JobFailed as error:
        return {"text": error.kind, "message": error.message, "provider": error.provider}


def play(client, order=None, **fields):
    order = order or range(len(STORY))
    outcomes = {n: outcome(client.submit(**STORY[n][0], **fields)) for n in order}
    return [outcomes[n] for n in sorted(outcomes)]


def record(stack):
    stack.sim.on("Roll", *(Answer(text) for _, text in STORY[:4]))
    stack.sim.on("How far?", "server", Answer(data={"km": 1006}))
    stack.sim.on("Forbidden", "refusal")
    stack.sim.on("Tool", "tool_call")
    return play(stack.start(), run="story")


def replay_command(*arguments):
    return CliRunner().invoke(main, ["replay", *map(str, arguments)], catch_exceptions=False)


def export(run, file):
    done = replay_command("export", run)
    assert done.exit_code == 0, done.stderr
    file.write_bytes(done.stdout_bytes)
    return done.stderr


@pytest.mark.on_both_databases
def test_a_run_replays_in_any_order_for_nothing_and_so_does_its_file(stack):
    recorded, client = record(stack), stack.client
    assert [each["text"] for each in recorded] == [text for _, text in STORY]
    calls, spent = stack.sim.totals.calls, client.usage()

    assert play(client, [7, 6, 5, 4, 3, 1, 0, 2], run="again", replay="story") == recorded
    reply = client.submit(**STORY[5][0], run="keyed", replay="story").result(30)
    assert (reply.source, reply.degraded, reply.cause) == ("replay", True, "refusal")
    assert (reply.attempts, reply.cost_usd) == (0, 0)
    assert generate.delay(**STORY[1][0], replay="story").get(timeout=30)["text"] == "two"
    assert len(client.jobs(run="story")) == len(STORY)

    export("story", file := stack.folder / "story.jsonl")
    refused = replay_command("import", file)
    assert (refused.exit_code, "exists already" in refused.stderr) == (2, True)
    imported = replay_command("import", file, "--run", "copy", "--json")
    assert json.loads(imported.stdout) == {"run": "copy", "jobs": len(STORY), "gaps": 0}
    assert play(client, replay="copy") == recorded
    assert {(job.info().attempts, job.info().cost_usd) for job in client.jobs(run="copy")} == {
        (0, 0)
    }
    for run in ("again", "copy"):
        assert replay_command("diff", "story", run).exit_code == 0

    astray = client.map(
        {
            "new key": {"prompt": "Roll", "key": "new"},
            "guard": "Roll",  # For the third time in this run.
            "stranger": "Roll",
        },
        fallback="never used",
        run="again",
        replay="story",
    )
    assert {each.kind for each in astray.values()} == {"replay_miss"}
    assert "occurrence 3 of this request for 'guard'" in str(astray["guard"])
    assert (stack.sim.totals.calls, client.usage()) == (calls, spent)


@pytest.mark.real_workers
def test_a_recording_of_format_1_replays_on_a_worker_with_no_provider(stack, monkeypatch):
    stack.configure(providers={})
    assert replay_command("import", FORMAT_1).stdout == "Imported the run 'story': 8 jobs.\n"
    stack.worker(SLUICEWAY_REPLAY="story")
    monkeypatch.setenv("SLUICEWAY_REPLAY", "story")

    for _ in range(2):  # Each client's replay is a new run, even under the old name.
        with Client() as client:
            outcomes = play(client, run="story")
        assert [each["text"] for each in outcomes] == [text for _, text in STORY]
    assert outcomes[4]["data"] == {"km": 1006}
    assert (outcomes[5]["degraded"], outcomes[5]["cause"]) == (True, "refusal")
    assert outcomes[7]["tool_calls"][0]["function"]["name"] == "lookup"

    edited = STORY[5][0] | {"prompt": "Allowed"}
    with Client() as client:
        error = client.map({"guard": edited})["guard"]
    assert error.kind == "replay_mismatch"
    assert "'soft' for 'guard'" in error.message
    assert error.message.endswith("-user: Forbidden\n+user: Allowed")


def test_each_process_counts_identical_requests_by_itself(stack):
    stack.sim.on("Roll", Answer("six"), Answer("two"))
    client = stack.start(cache={"enabled": False})
    assert [client.submit("Roll", run="dice").result(30).text for _ in range(2)] == ["six", "two"]

    with Client() as other:
        jobs = [each.submit("Roll", replay="dice", run="again") for each in (client, other, client)]
        assert [job.result(30).text for job in jobs] == ["six", "six", "two"]


def test_a_fingerprint_never_changes():
    request = Request(
        messages=[{"role": "user", "content": "Привет"}],
        schema={"type": "object"},
        max_tokens=5,
        temperature=1,
        params={"top_p": 0.5, "seed": 1},
        prompt_version="v1",
    )
    assert fingerprint(request) == "f0963cd7b19965ebb2db27f1cd6ee4cb"
    assert (
        fingerprint(Request(messages=[{"role": "user", "content": "Hello"}]))
        == "3d85d53c9ebdc47cb80baa5d38296e61"
    )


def test_a_stored_name_never_changes():
    assert name_within("acme", None, "ключ") == "8a358080313c151df9371ccee1b5d638"


@pytest.mark.on_both_databases
def test_gaps_keep_their_place_and_a_key_gives_its_latest_job(stack):
    client = stack.client
    stack.sim.on("Roll", Answer("one"), Answer("two"))
    roll = {"prompt": "Roll", "entity": "guard"}
    client.submit("Superseded", key="k", run="r").cancel()
    client.submit("Dropped", run="r").cancel()
    generate.apply_async((), roll | {"run": "r"}, countdown=3600)
    stack.worker()
    erased = client.submit(**roll, run="r")
    erased.result(30)
    client.submit(**roll, run="r").result(30)
    latest = client.submit("Latest", key="k", run="r").result(30)
    report("erase", erased.id)

    said = export("r", file := stack.folder / "r.jsonl")
    assert "5 jobs. 2 had not ended or were erased" in said
    assert '"one"' not in file.read_text()
    assert "Superseded" not in file.read_text()
    assert replay_command("import", file, "--run", "copy").exit_code == 0

    for run in ("r", "copy"):
        again = [roll, roll, roll, {"prompt": "Latest", "key": "k"}, {"prompt": "Dropped"}]
        texts = [outcome(client.submit(**fields, replay=run))["text"] for fields in again]
        assert texts == ["replay_miss", "replay_miss", "two", latest.text, "cancelled"]
    assert replay_command("diff", "r", "copy").exit_code == 0


def recording(*jobs):
    return b"".join(write_recording("made", jobs)).decode()


def answered(number, text="Hello"):
    request = Request(messages=[{"role": "user", "content": text}])
    reply = Reply(job_id="old", text=text, source="provider")
    return Recorded(
        id="old", account="a", key=str(number), fingerprint="f", request=request, reply=reply
    )


@pytest.mark.on_both_databases
def test_a_damaged_recording_is_refused_whole_with_its_line(stack):
    whole = FORMAT_1.read_text()
    lines = whole.splitlines(keepends=True)
    long = recording(*(answered(n, "x" * 100_000) for n in range(30))).splitlines(keepends=True)
    damaged = [
        ("", "line 1: it is missing"),
        ('{"prompt": "Hello"}\n', "line 1: a recording from"),
        ("prompt,key\n", "line 1: a recording from"),
        (lines[1:], "line 1: a recording from"),
        (lines[:-1], "line 10: it is missing"),
        (lines[:4], "line 5: it is missing"),
        (long[:-1], "line 32: it is missing"),
        ([*lines[:4], lines[4][:50]], "line 5: it is damaged or cut short"),
        ([*lines[:3], *lines[4:]], "line 4: it was changed, or a line before it is missing"),
        ([*lines[:2], *lines[1:]], "line 3: it was changed"),
        ([lines[0], lines[2], lines[1], *lines[3:]], "line 2: it was changed"),
        (whole.replace('"two"', '"ten"'), "line 3: it was changed"),
        ([*lines[:6], "[" * 100_000 + "\n", *lines[6:]], "line 7: it is damaged"),
        (whole + whole, "line 11: it comes after the end"),
        (whole.replace('recording": 1', 'recording": 3'), "format 3, and this release reads"),
        (recording(answered(1).model_copy(update={"reply": None})), "line 2: a request goes with"),
        (recording(answered(1), answered(1)), "one key"),
    ]
    file = stack.folder / "damaged.jsonl"
    for text, reason in damaged:
        file.write_text("".join(text))
        done = replay_command("import", file)
        assert (done.exit_code, done.stdout) == (2, "")
        assert reason in done.stderr
    assert stack.client.jobs() == []
    for arguments in (("export", "nothing"), ("diff", "a", "b"), ("import", FORMAT_1, "--run=")):
        done = replay_command(*arguments)
        assert (done.exit_code, done.stdout) == (2, "")


def test_a_recording_survives_being_saved_by_windows(stack):
    replay_command("import", FORMAT_1)
    for encoding in ("utf-8-sig", "utf-16"):
        (file := stack.folder / encoding).write_text(
            FORMAT_1.read_text() + "\n", encoding, newline="\r\n"
        )
        assert replay_command("import", file, "--run", encoding).exit_code == 0
        assert replay_command("diff", "story", encoding).exit_code == 0


def test_the_failures_of_an_imported_recording_are_not_retried(stack):
    replay_command("import", FORMAT_1)
    assert stack.client.jobs(state="failed")
    assert report("retry", "--all")["jobs"] == {}


@pytest.mark.slow
def test_a_recording_is_imported_in_flat_memory(stack):
    with (file := stack.folder / "long.jsonl").open("wb") as out:
        out.writelines(write_recording("long", (answered(n, "x" * 25_000) for n in range(800))))
    replay_command("import", FORMAT_1)  # So that loading modules is not counted.

    tracemalloc.start()
    done = replay_command("import", file)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert "800 jobs" in done.stdout
    assert peak < file.stat().st_size / 3


def test_diff_shows_the_first_call_at_which_runs_part(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answers = {"": "fine"}
    far = "word " * 100

    def parting(run, *calls):
        for name, prompt in calls:
            model.client.map({name: prompt}, run=run)
        done = replay_command("diff", "base", run, "--json")
        compared = json.loads(done.stdout)
        assert done.exit_code == (0 if compared["same"] else 1)
        found = compared["parting"]
        return found and (found["call"], found["part"], found["entity"], found["difference"])

    a, b, c = ("a", "One"), ("b", "Two\n" + far + "end"), ("c", {"prompt": "Three", "key": "k"})
    with fake(answers) as model:
        assert parting("base", a, b, c) is None
        assert parting("reordered", c, b, a) is None
        assert parting("short", a, b) == (3, "missing", "c", "Only the first run made this call.")
        assert parting("long", a, a, b, c) == (
            2,
            "missing",
            "a",
            "Only the second run made this call.",
        )
        assert parting("capped", a, b, ("c", c[1] | {"max_tokens": 5})) == (
            (3, "request", "c", "-max_tokens: null\n+max_tokens: 5")
        )
        shown = "..." + far[-80:]
        assert parting("edited", a, ("b", "Two\n" + far + "END"), ("c", "Later")) == (
            (2, "request", "b", f"-{shown}end\n+{shown}END")
        )
        answers[""] = "other"
        assert parting("lucky", a) == (1, "outcome", "a", "-text: fine\n+text: other")
        answers[""] = "refusal"
        assert "+failed: refusal" in parting("unlucky", a)[3]

        old, new = (model.client.jobs(run=run)[-1].id for run in ("base", "lucky"))
        assert replay_command("diff", "base", "lucky").stdout.splitlines() == [
            "The runs part at call 1 (entity 'a', account 'default').",
            f"--- base, job {old}",
            f"+++ lucky, job {new}",
            "-text: fine",
            "+text: other",
        ]
