"""`run` with no Redis configured: a private one, SQLite and a worker of its own."""

import csv
import json
import os
import shlex
import shutil
import signal
import socket
from decimal import Decimal
from pathlib import Path

import psutil
import pytest
from redis import Redis

from sluiceway.testing.simulator import Answer
from tests.support import ROOT
from tests.support.analyst import TIMEOUT_S, Analyst, parsed, save, sluiceway
from tests.support.stack import KEY
from tests.support.waiting import wait_until

EXAMPLE = ROOT / "examples" / "requests.jsonl"
TERMINAL = {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm", "COLUMNS": "100"}


@pytest.fixture
def analyst(tmp_path):
    with Analyst(tmp_path) as analyst:
        yield analyst


def test_a_table_is_answered_and_replayed(analyst):
    Path("tickets.csv").write_bytes("Ticket ID;Text\r\n007;Café\r\n008;Tea\r\n".encode("cp1252"))
    Path("ask.j2").write_text("Triage: {{ text }}")
    Path("team.json").write_text('{"type": "object", "properties": {"team": {"type": "string"}}}')
    analyst.sim.configure(default=Answer(data={"team": "=billing"}))
    command = shlex.split("run tickets.csv --template ask.j2 --schema team.json --run monday")
    command += ["--key-column", "ticket_id"]
    before = set(psutil.Process().children())

    result = sluiceway(*command, "-o", "out.csv")

    assert (result.exit_code, result.stdout) == (0, "")
    assert "Windows-1252" in result.stderr
    assert "$0.000022" in result.stderr
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, delimiter=";"))
    assert [(row["Ticket ID"], row["team"]) for row in rows] == [
        ("007", "'=billing"),
        ("008", "'=billing"),
    ]
    assert set(psutil.Process().children()) <= before

    replayed = sluiceway(*command, "--replay", "monday", SLUICEWAY_CONFIG=None)

    assert "monday-replay-" in replayed.stderr
    assert [(row["key"], row["source"], row["data"]) for row in parsed(replayed.stdout)] == [
        ("007", "replay", {"team": "=billing"}),
        ("008", "replay", {"team": "=billing"}),
    ]
    assert sorted(each.prompt for each in analyst.sim.requests) == ["Triage: Café", "Triage: Tea"]


@pytest.mark.slow
def test_fakeredis_serves_where_there_is_no_redis_server(analyst):
    save("in.jsonl", *(f"Row {number}" for number in range(250)))
    run = analyst.start("run", "in.jsonl", "-o", "out.jsonl", PATH=str(analyst.folder))
    run.wait_for("250 rows")
    assert run.part("fake_server.py")
    assert run.wait(TIMEOUT_S) == 0
    texts = [row["text"] for row in parsed(Path("out.jsonl").read_text())]
    assert texts == [f"Simulated answer to: Row {number}" for number in range(250)]
    assert analyst.sim.totals.calls == 250


@pytest.mark.usefixtures("redis_server")  # Skips without the program.
@pytest.mark.slow
def test_its_redis_keeps_nothing_for_a_finished_row_that_is_not_cached(analyst):
    spy, given = analyst.folder / "redis-server", analyst.folder / "redis.conf"
    spy.write_text(f"#!/bin/sh\ncat > {given}\nexec {shutil.which('redis-server')} {given}\n")
    spy.chmod(0o755)
    analyst.configure(cache={"enabled": False})
    analyst.sim.on("Last", "timeout")
    save("in.jsonl", *(f"Row {number}" for number in range(50)), "Last")
    path = f"{analyst.folder}:{os.environ['PATH']}"

    analyst.start("run", "in.jsonl", PATH=path, **TERMINAL).wait_for("50 of 51 done")

    told = dict(line.split(" ", 1) for line in given.read_text().splitlines())
    with Redis("127.0.0.1", int(told["port"]), password=told["requirepass"]) as redis:
        wait_until(lambda: redis.dbsize() < 25, TIMEOUT_S, "the rows' keys to go")


@pytest.mark.slow
def test_a_simulation_touches_nothing_that_is_configured(analyst):
    with socket.create_server(("127.0.0.1", 0)) as real:
        address = f"127.0.0.1:{real.getsockname()[1]}"
        analyst.configure(
            {"model": "gpt-4o", "price": None, "api_key": "${NOT_SET}"},
            redis_url=f"redis://{address}/0",
            database_url=f"postgresql://{address}/real",
            alerts_url=f"http://{address}/alerts",
        )
        result = sluiceway("run", EXAMPLE, "--simulate", "--json")
        real.setblocking(False)
        with pytest.raises(BlockingIOError):
            real.accept()

    summary = json.loads(result.stderr.splitlines()[-1])
    assert (result.exit_code, summary["succeeded"], summary["simulated"]) == (0, 30, True)
    assert Decimal(summary["cost_usd"]) > Decimal(summary["saved_usd"]) > 0
    assert {row["model"] for row in parsed(result.stdout)} == {"simulated"}
    assert "made up" in result.stderr
    assert analyst.sim.totals.calls == 0
    assert not Path(".sluiceway").exists()


@pytest.mark.slow
def test_a_killed_simulation_leaves_no_store(analyst):
    analyst.configure({"rpm": 1})
    (scratch := analyst.folder / "scratch").mkdir()
    run = analyst.start("run", save("in.jsonl", "a", "b", "c"), "--simulate", TMPDIR=str(scratch))
    run.wait_for("3 rows")
    assert list(scratch.rglob("*.db"))
    run.kill_and_await_the_rest()
    assert list(scratch.iterdir()) == []


@pytest.mark.slow
def test_ctrl_c_lets_calls_end_and_says_how_to_go_on(analyst):
    analyst.sim.configure(latency=1)
    analyst.configure({"rpm": 60})
    save("my rows.jsonl", *(f"Row {number}" for number in range(200)))
    Path("out.jsonl").write_text("yesterday's answers")
    run = analyst.start("run", "my rows.jsonl", "-o", "out.jsonl", **TERMINAL)
    for words in ("of 200 done", "spent", "left", "request quota of main"):
        run.wait_for(words)
    assert not [each for each in run.children(recursive=True) if KEY in str(each.cmdline())]
    run.wait_for(lambda: analyst.sim.totals.in_flight)

    run.ctrl_c()

    assert run.wait(TIMEOUT_S) == 130
    assert Path("out.jsonl").read_text() == "yesterday's answers"
    (waiting,) = json.loads(sluiceway("jobs", "--state", "waiting", "--limit", 1, "--json").stdout)
    assert f"--run {waiting['run']}" in sluiceway("show", waiting["id"], "--json").stdout
    advice = run.log[run.log.rindex("sluiceway run") :].partition("\x1b")[0]
    analyst.sim.configure(latency=0)
    analyst.configure()
    resumed = sluiceway(*shlex.split(advice)[1:], "--json")
    summary = json.loads(resumed.stdout)
    assert (summary["succeeded"], summary["calls"], summary["uncertain_usd"]) == (200, 200, "0")
    assert analyst.sim.totals.calls == 200


@pytest.mark.slow
def test_a_second_ctrl_c_cuts_calls_off_and_books_them(analyst):
    analyst.configure(worker={"shutdown_grace": 3600})
    analyst.sim.configure(default="timeout")
    run = analyst.start("run", save("in.jsonl", "Hello"), "--run", "once", **TERMINAL)
    run.wait_for(lambda: analyst.sim.totals.in_flight)

    twin = sluiceway("run", "in.jsonl", "--run", "once")
    assert twin.exit_code == 2
    assert "under way in this folder already" in twin.stderr

    run.send_signal(signal.SIGTERM)
    run.wait_for("Ctrl-C again")
    run.ctrl_c()
    assert run.wait(TIMEOUT_S) == 130
    usage = json.loads(sluiceway("usage", "--json").stdout)
    assert (usage["calls"], usage["held_usd"]) == (1, "0")
    assert Decimal(usage["uncertain_usd"]) > 0


@pytest.mark.parametrize(("part", "name"), [("worker_main", "worker"), ("supervisor.py", "Redis")])
@pytest.mark.slow
def test_the_death_of_a_part_is_noticed(analyst, part, name):
    analyst.configure(worker={"shutdown_grace": 0})
    analyst.sim.configure(default="timeout")
    run = analyst.start("run", save("in.jsonl", "Hello"), "--run", "once")
    run.wait_for(lambda: analyst.sim.totals.in_flight)
    victim = run.part(part)
    (victim.children() or [victim])[0].kill()
    assert run.wait(TIMEOUT_S) == 1
    assert f"Error: The embedded {name}" in run.log
    assert "sluiceway run in.jsonl --run once" in run.log
