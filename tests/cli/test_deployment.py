"""The processes as they are deployed: the Procfile, connections, metrics and logs."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis

from sluiceway import Client, Settings
from sluiceway.tasks import generate
from sluiceway.testing.simulator import Raw, Simulator
from tests.conftest import require
from tests.support import ROOT
from tests.support.operator import await_state, fetch, free_port, listening_on
from tests.support.servers import RedisServer
from tests.support.stack import KEY, clean_environment
from tests.support.waiting import wait_until

PROCFILE = ROOT / "Procfile"
SECRET = "Rumpelstiltskin"


@contextmanager
def honcho(folder, environment, *processes):
    log = folder / "honcho.log"
    command = [sys.executable, "-m", "honcho", "-f", PROCFILE, "-d", folder, "start", *processes]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        yield process, log
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(60)
        print(log.read_text())  # Shown if the test fails.


@pytest.mark.slow
def test_the_procfile_runs_under_honcho_with_redis_over_tls(tmp_path, database_url):
    require(RedisServer.available(tls=True), "redis-server with openssl")
    with RedisServer(tls=True) as redis, Simulator(api_key=KEY) as sim:
        environment = clean_environment() | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "REDIS_URL": redis.url,
            "DATABASE_URL": database_url.replace("postgresql+psycopg", "postgres"),
            "PORT": str(port := free_port()),
            "SLUICEWAY_MODEL": "openai:gpt-6-luna",
            "SLUICEWAY_BASE_URL": sim.url,
            "OPENAI_API_KEY": KEY,
        }
        with honcho(tmp_path, environment, "release") as (release, _):
            assert release.wait(120) == 0

        # Honcho gives PORT itself to the first process, and adds 100 for each of the others.
        with (
            honcho(tmp_path, environment, "flower", "worker", "beat") as (running, log),
            Client(Settings(redis_url=redis.url, database_url=database_url)) as client,
        ):
            reply = client.submit("Hello").result(120)
            for sign in ("Flower is at", "beat: Starting", "enabled by remote"):
                wait_until(lambda sign=sign: sign in log.read_text(), 120, sign)
            _, shown = fetch(f"http://127.0.0.1:{port}/api/task/info/{reply.job_id}")

            assert reply.cost_usd > 0
            assert json.loads(shown)["state"] == "SUCCESS"
            assert running.poll() is None
            with Redis.from_url(redis.url) as counter:
                connections = len(counter.client_list()) - 1
            print(f"{connections} connections to Redis")
        assert not re.search(f"Traceback|{KEY}", log.read_text())


@pytest.mark.slow
def test_a_worker_of_200_slots_and_a_web_process_stay_under_20_connections(stack):
    stack.sim.configure(latency=2, keep_bodies=False)
    stack.redis.client_kill_filter(_type="normal")  # Whatever earlier tests left open.
    stack.worker("--concurrency", 200)
    others = "SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = current_database()"
    ours = str(stack.redis.client_id())
    to_redis, to_sql = [], []

    def request(number):
        return generate.delay(f"Question {number}").get(timeout=150)

    with (
        ThreadPoolExecutor(250) as web,
        stack.connect(autocommit=True) as sql,
    ):
        replies = [web.submit(request, number) for number in range(400)]

        def count_until_done():
            to_redis.append(sum(each["id"] != ours for each in stack.redis.client_list()))
            to_sql.append(sql.execute(others).fetchone()[0])
            return all(reply.done() for reply in replies)

        wait_until(count_until_done, 150)

    print(f"At most {max(to_redis)} connections to Redis and {max(to_sql)} to PostgreSQL")
    assert all(reply.result()["source"] == "provider" for reply in replies)
    assert max(to_redis) < 20
    assert max(to_sql) < 20


def test_metrics_count_waits_calls_and_money_and_name_no_user(stack):
    stack.configure({"rpm": 600})
    stack.sim.on("wrong", "bad_request")
    worker = stack.worker("--metrics-port", port := free_port())
    names = dict.fromkeys(("account", "run", "entity"), SECRET)
    stack.client.submit("Hello", priority="high", **names).result(30)
    stack.client.submit("wrong", fallback="Sorry").result(30)
    await_state(stack.client.submit("wrong", priority="low"), "failed")

    text = wait_until(
        lambda: 'outcome="bad_request"' in (text := fetch(f"http://127.0.0.1:{port}")[1]) and text
    )

    found = {
        (sample.name.removeprefix("sluiceway_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    expected = {
        ("wait_seconds_count", "high"): 1,
        ("call_seconds_count", "high", "main"): 1,
        ("jobs_total", "provider", "high"): 1,
        ("jobs_total", "bad_request", "low"): 1,
        ("degraded_total", "bad_request"): 1,
        ("calls_total", "main", "bad_request"): 2,
        ("tokens_total", "output", "main"): 20,
        ("spend_usd_total", "billed", "main"): 0.000011,
        ("quota_per_minute", "requests", "main"): 600,
        ("breaker_open", "main"): 0,
    }
    assert {name: found.get(name) for name in expected} == pytest.approx(expected)
    assert 0 <= found["quota_used_ratio", "requests", "main"] <= 1
    assert SECRET not in text
    assert listening_on(worker.pid) == {("127.0.0.1", port)}

    second = stack.spawn("worker", "--metrics-port", port, "--metrics-host", "localhost")
    wait_until(lambda: second.exit_code is not None, 60)
    assert f"Cannot serve metrics on localhost:{port}" in second.log


@pytest.mark.parametrize("format", ["plain", "json"])
def test_logs_have_the_job_id_and_no_prompt_or_key_even_at_debug(stack, format):
    stack.sim.on("wrong", Raw.error(400, f"Cannot parse {SECRET} for $API_KEY"))
    stack.sim.on("locked", Raw.error(401, f"No {SECRET} for $API_KEY"))
    stack.sim.script("server")
    worker = stack.worker("--log-level", "debug", "--log-format", format)
    jobs = []
    for word in ("good", "wrong", "locked"):
        jobs.append(stack.client.submit(f"{word} {SECRET}"))
        await_state(jobs[-1], "succeeded", "failed")
    assert worker.stop() == 0

    assert not re.search(f"{SECRET}|{KEY}", worker.log)
    if format == "json":
        log = re.sub(r"\nworker: Warm shutdown.*\n", "", worker.log)  # That is standard output.
        tagged = {json.loads(line)["job_id"] for line in log.splitlines()}
    else:
        tagged = set(re.findall(r"^\S+ \S+ [A-Z]+ \[(\S+)\]", worker.log, re.MULTILINE))
    assert {job.id for job in jobs} <= tagged
