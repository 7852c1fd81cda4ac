"""Makes a release's files with its own code: `python -m tests.release.make_fixtures VERSION`.

They are a record, so run this again only to put more into them. The jobs that they leave
unfinished are due a minute later.
"""

import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import chdir, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import sluiceway
from sluiceway import Client
from sluiceway.tasks import app, generate
from sluiceway.testing.simulator import Answer, Simulator, ToolCall, Usage
from tests.release import check_out, fixtures_of, public, run_released
from tests.release.public import EVERY_FIELD, command
from tests.support.servers import PostgresServer, RedisServer
from tests.support.waiting import wait_until

VERSION = sys.argv[1]
FIXTURES = fixtures_of(VERSION)
PRICE = {"input": "0.10", "cached_input": "0.01", "output": "0.50"}


def configure(**settings):
    Path("settings.json").write_text(json.dumps(settings))
    os.environ["SLUICEWAY_CONFIG"] = str(Path("settings.json").absolute())


def provider(simulator, **more):
    basics = {"kind": "openai", "model": "sim", "base_url": simulator.url, "api_key": "sk-test"}
    return basics | {"price": PRICE} | more


@contextmanager
def worker(*options):
    command("migrate")
    log = Path("worker.log")
    with log.open("w") as output:
        arguments = [sys.executable, "-m", "sluiceway", "worker", *map(str, options)]
        with subprocess.Popen(arguments, stderr=output) as process:
            try:
                wait_until(lambda: "ready." in log.read_text(), 120, "the worker")
                yield
            finally:
                process.kill()


def until(client, job, *wanted):
    def has_come():
        info = client.job(job.id).info()
        return info.state in wanted or (info.waiting and info.waiting.reason in wanted)

    wait_until(has_come, 60, f"{job.id} to be {wanted}")
    return job


def callback(label):
    return app.signature("host.note", kwargs={"label": label}, queue="host")


def finish_jobs(client, simulator):
    simulator.on("Weather", Answer(tool_calls=(ToolCall("weather", '{"city": "Oslo"}'),)))
    simulator.on("Reuse", Answer(usage=Usage(100, 20, cached_tokens=60, reasoning_tokens=5)))
    simulator.on("Refuse", "refusal")
    simulator.on("Cut", Answer(damage="cut"))
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    requests = {
        "plain": {"prompt": "Reuse me"},
        "cached": {"prompt": "Reuse me"},
        "every field": {"prompt": "Triage", **EVERY_FIELD},
        "odd text": {"prompt": 'It\'s \\ "ж" \x00 🌊\n-- %s :name', "account": "Café & Co"},
        "tool call": {"prompt": "Weather?", "params": {"tools": tools}},
        "first turn": {"prompt": "I am Ada", "entity": "chat:1", "history": 5},
        "second turn": {"prompt": "Who am I?", "entity": "chat:1", "history": 5},
        "refused": {"prompt": "Refuse", "key": "refused"},
        "uncertain": {"prompt": "Cut", "route": "once", "fallback": "Later"},
        "cut off": {"prompt": "Cut", "route": "once", "account": "broke"},
        "over budget": {"prompt": "Too dear", "account": "broke"},
        "erased": {"prompt": "Forget me"},
    }
    if VERSION >= "0.2.0":
        requests |= {
            "long text": {"prompt": "It is stored once. " * 20},
            "vectors": {"texts": ["One", "Two"], "dimensions": 4},
            "batched": {"prompt": "At half price", "batch": True},
            "schema options": {
                "prompt": "Named",
                "schema": public.LABEL,
                "schema_options": {"name": "label"},
            },
        }
    jobs = {
        label: until(client, client.submit(**fields), "succeeded", "failed", "budget")
        for label, fields in requests.items()
    }
    command(f"erase {jobs['erased'].id}")
    jobs["cancelled"] = generate.apply_async(["Never"], countdown=3600)
    jobs["cancelled"].revoke()
    Path("in.jsonl").write_text('{"key": "a", "prompt": "Row a"}\n{"prompt": "Row b"}\n')
    command("run in.jsonl --run monday --max-usd 5")
    return jobs


def begin_jobs(client, simulator, redis):
    """Leave a job in each place where one can be when its worker dies."""
    simulator.on("Hang", "timeout")
    simulator.on("Flaky", "server")
    simulator.on("Untold", Answer(delay=3))
    command("pause spare")
    until(client, client.submit("Ahead", route="slow"), "succeeded")
    jobs = {
        "running": generate.apply_async(["Hang"], {"key": "hang"}, link=callback("running")),
        "paused": until(client, client.submit("Paused", route="spare"), "paused"),
        "backlog": until(client, client.submit("Behind", route="slow", priority="low"), "rpm"),
        "countdown": generate.apply_async(["Soon"], countdown=60, link=callback("countdown")),
        "eta": generate.apply_async(["Some day"], eta=datetime(2200, 1, 1, tzinfo=UTC)),
        "expired": generate.apply_async(
            ["Too late"], {"route": "spare"}, expires=50, link_error=callback("expired")
        ),
    }
    wait_until(lambda: simulator.totals.in_flight)
    jobs["follower"] = until(client, client.submit("Hang"), "twin")
    jobs["backoff"] = until(client, client.submit("Flaky"), "backoff")
    jobs["callback unsent"] = generate.apply_async(["Untold"], link=callback("callback unsent"))
    wait_until(lambda: simulator.totals.in_flight == 2)
    redis.stop()
    until(client, jobs["callback unsent"], "succeeded")
    return jobs


def fill(name, database_url):
    with RedisServer() as redis, Simulator(usage=Usage(10, 20)) as simulator:
        servers = {"redis_url": redis.url, "database_url": database_url}
        is_later = VERSION >= "0.2.0"
        configure(
            **servers,
            providers={
                "main": provider(simulator, max_attempts=10),
                "spare": provider(simulator),
                "once": provider(simulator, max_attempts=1),
                "slow": provider(simulator, rpm=0.1),
                **({"embeddings": provider(simulator, api="embeddings")} if is_later else {}),
            },
            **({"batches": {"linger": 0, "poll": 0.1}} if is_later else {}),
            routes={"default": ["main"]},
            retry={"base": 60, "cap": 60},
            budget={"when_spent": "wait", "accounts": {"broke": {"daily_usd": "0.003"}}},
        )
        with Client() as client:
            with worker():
                client.set_budget("frozen", daily_usd=0)
                client.set_budget(monthly_usd=200)
                jobs = finish_jobs(client, simulator) | begin_jobs(client, simulator, redis)
            redis.start()
            jobs["queued"] = client.submit("Queued", priority="high", deadline=10**9)
            last_step = (generate.s("First step") | generate.s(system="Go on"))()
            jobs["chain"] = last_step.parent
        redis.flush()
        job_ids = {label: job.id for label, job in jobs.items()}
        configure(**servers)
        with Client() as client:
            read = {"ids": job_ids, "next step": last_step.id, **public.contents(client, job_ids)}
        (FIXTURES / f"{name}.json").write_text(json.dumps(read, indent=1) + "\n")


def make_postgres():
    with PostgresServer() as server:
        url = server.new_database()
        fill("postgres", url)
        arguments = ["pg_dump", "--inserts", "--no-owner", url.replace("+psycopg", "")]
        dump = subprocess.run(arguments, check=True, capture_output=True, text=True).stdout
    # Without comments and psql's own commands, any driver can load it.
    dump = re.sub(r"^(--|\\(un)?restrict).*\n+", "", dump, flags=re.MULTILINE)
    (FIXTURES / "postgres.sql").write_text(dump)


def make_sqlite():
    file, copy = Path("release.db").absolute(), FIXTURES / "sqlite.db"
    fill("sqlite", f"sqlite:///{file}")
    copy.unlink(missing_ok=True)
    with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(copy)) as target:
        source.backup(target)


def make_interface():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with RedisServer() as redis, Simulator() as simulator:
        providers = {"main": provider(simulator, rpm=60_000)}
        configure(redis_url=redis.url, database_url="sqlite:///tour.db", providers=providers)
        with worker("--metrics-port", port), Client() as client:
            keys = set(public.output_keys(client, simulator, port))
    for name, lines in (("names", set(public.names())), ("output-keys", keys)):
        (FIXTURES / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))


if __name__ == "__main__":
    parts = {"postgres": make_postgres, "sqlite": make_sqlite, "interface": make_interface}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if sys.argv[2:]:
            assert sluiceway.__file__.startswith(sys.argv[3]), "This is not the released code."
            parts[sys.argv[2]]()
        else:
            for variable in [*os.environ]:  # Nothing may point at a real server or provider.
                if variable.startswith(("SLUICEWAY_", "OPENAI_", "REDIS_URL", "DATABASE_URL")):
                    del os.environ[variable]
            FIXTURES.mkdir(exist_ok=True)
            source = check_out(VERSION, folder)
            for part in parts:
                run_released(source, "make_fixtures", VERSION, part, source, check=True)
