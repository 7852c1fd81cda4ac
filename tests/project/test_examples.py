"""The programs in `examples/`, run as their readers would."""

import json
import os
import runpy
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient

from sluiceway.testing.simulator import Answer
from tests.support import ROOT
from tests.support.stack import clean_environment
from tests.support.waiting import wait_until

EXAMPLES = ROOT / "examples"


def events(response):
    blocks = (block.splitlines() for block in response.text.strip().split("\n\n"))
    return [(name[len("event: ") :], json.loads(data[len("data: ") :])) for name, data in blocks]


@pytest.mark.slow
def test_the_chat_backend(stack):
    stack.start()
    stack.sim.on("I am Ada", Answer("Hello, Ada"))
    stack.sim.on("Who am I", Answer("You are Ada", chunk_delay=0.01))
    stack.sim.on("Shaky", Answer("Not this at all", damage="cut", chunk_delay=0.3), Answer("This"))
    stack.sim.on("Forbidden", "refusal")

    with TestClient(runpy.run_path(str(EXAMPLES / "chat_backend.py"))["app"]) as web:

        def say(text, **more):
            return web.post("/conversations/7/messages", json={"text": text, **more})

        def shown(response):
            text = ""
            for name, data in events(response):
                text = {"text": text + str(data), "restart": ""}.get(name, text)
            return text

        assert say("I am Ada").json()["text"] == "Hello, Ada"
        streamed = say("Who am I?", stream=True)
        assert (shown(streamed), events(streamed)[-1]) == (
            "You are Ada",
            ("done", {"degraded": False}),
        )
        (attempt,) = web.get(f"/jobs/{events(streamed)[0][1]}").json()["attempts"]
        sent = [each["content"] for each in attempt["request"]["messages"]]
        assert sent[1:] == ["I am Ada", "Hello, Ada", "Who am I?"]
        assert shown(say("Shaky", stream=True)) == "This"

        failed = say("Forbidden")
        assert (failed.status_code, failed.json()["error"]) == (502, "refusal")
        trace = web.get(f"/jobs/{failed.json()['job_id']}").json()
        assert (trace["job"]["state"], trace["attempts"][0]["error"]) == ("failed", "refusal")
        assert events(say("Forbidden", stream=True))[-1] == ("error", "refusal")
        assert (say("").status_code, web.get("/jobs/nothing").status_code) == (422, 404)


def python(*arguments, folder, environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True)


@pytest.mark.slow
def test_the_village_replays_from_its_file_in_an_empty_folder(stack, tmp_path_factory):
    faults = dict.fromkeys(("server", "network", "refusal", "invalid_response"), 0.04)
    stack.sim.configure(
        random_answers=True, faults=faults | {"rate_limit": 0.005}, keep_bodies=False
    )
    stack.start(retry={"base": 0.001, "cap": 0.01})
    village, ticks = EXAMPLES / "village.py", ("--ticks", 12)

    first = python(village, *ticks, "--run", "monday", folder=stack.folder, environment=os.environ)
    story = first.stdout.decode().splitlines()
    assert (first.returncode, len(story)) == (0, 20 * 12), first.stderr
    assert any(line.endswith("(refusal)") for line in story)
    assert len({line[14:] for line in story}) > 50
    assert (calls := stack.sim.totals.calls) > 20 * 12

    empty, bare = tmp_path_factory.mktemp("empty"), clean_environment()
    here = {"folder": empty, "environment": bare}
    (empty / "monday.jsonl").write_text(stack.command("replay", "export", "monday").stdout)
    assert python("-m", "sluiceway", "replay", "import", "monday.jsonl", **here).returncode == 0
    stack.processes[0].stop()
    stack.folder, stack.environment = empty, bare
    dev = stack.spawn("dev", SLUICEWAY_REPLAY="monday")
    wait_until(lambda: "Sluiceway is ready" in dev.log, 60, "sluiceway dev")

    again = python(village, *ticks, "--replay", "monday", **here)
    assert (again.returncode, again.stdout) == (0, first.stdout), again.stderr

    source = village.read_text().replace('(30, "miller"): "Your mill', '(3, "miller"): "Your mill')
    (empty / "edited.py").write_text(source)
    edited = python("edited.py", "--replay", "monday", **here)
    assert edited.returncode == 1
    assert first.stdout.startswith(edited.stdout)
    complaint, old, new = edited.stderr.decode().splitlines()[-3:]
    assert complaint.startswith("Stopped at tick 3, at the miller. replay_mismatch")
    assert ("All is quiet" in old, "Your mill is on fire" in new) == (True, True)
    assert stack.sim.totals.calls == calls
