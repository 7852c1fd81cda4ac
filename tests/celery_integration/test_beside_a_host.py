"""Inside a host's process and on its servers, where neither app may disturb the other."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import group

from sluiceway.tasks import app, generate
from tests.support.host import QUEUE, Host
from tests.support.waiting import wait_until

OURS = "from sluiceway.tasks import generate"
THEIRS = """
from celery import Celery
host = Celery("host")

@host.task(name="host.task")
def task(): pass
"""
BOTH_AT_WORK = """
from celery import current_app, shared_task
from kombu import pools

@shared_task(name="host.shared")
def shared(): pass

task.delay()
limit = pools.get_limit()
assert generate.delay("Hello").get(timeout=30)["attempts"] == 1
assert (generate.s("One") | generate.s())().get(timeout=30)["attempts"] == 1
shared.delay()

assert current_app._get_current_object() is host
assert not [name for name in host.tasks if name.startswith("sluiceway")]
assert (host.conf.task_acks_late, host.conf.task_queues, pools.get_limit()) == (False, None, limit)
"""
FORKING = """
import os
from sluiceway import Client
from sluiceway.tasks import generate

client = Client()

def serve(name):
    for n in range(5):
        result, job = generate.delay(f"{name} {n}"), client.submit(f"{name} typed {n}")
        assert f"{name} {n}" in result.get(timeout=30)["text"]
        assert f"{name} typed {n}" in job.result(30).text

serve("before")
for child in range(3):
    if os.fork() == 0:
        serve(f"child {child}")
        raise SystemExit
serve("meanwhile")
assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
serve("after")
"""


def run_python(code, environment=None):
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("imports", [(OURS, THEIRS), (THEIRS, OURS)], ids=["we_first", "we_last"])
def test_the_hosts_app_and_its_variables_stay_its_own(stack, imports):
    theirs = stack.redis_url.removesuffix("0") + "1"
    variables = {"CELERY_BROKER_URL": theirs, "CELERY_RESULT_BACKEND": theirs}
    stack.worker(**variables)

    run_python("\n".join([*imports, BOTH_AT_WORK]), stack.environment | variables)

    with stack.redis.from_url(theirs) as redis:
        assert (redis.llen("celery"), redis.keys("*sluiceway*")) == (2, [])
        assert redis.keys("celery-task-meta-*") == []
    assert len(stack.redis.keys("celery-task-meta-*")) == 3


@pytest.mark.slow
def test_on_one_redis_each_app_sees_only_its_own_workers_and_tasks(stack):
    host = Host(stack)
    stack.start()

    assert host.app.send_task("host.note", [1, "one"], queue=QUEUE).get(timeout=30) == 1
    assert generate.delay("Hello").get(timeout=30)["attempts"] == 1

    for each, prefix in ((host.app, "celery@"), (app, "sluiceway-")):
        pongs = wait_until(each.control.ping)
        assert [name.startswith(prefix) for pong in pongs for name in pong] == [True]


@pytest.mark.slow
@pytest.mark.on_both_databases
def test_under_a_forking_server(stack):
    stack.start()

    run_python(FORKING, stack.environment)

    assert stack.sim.totals.calls == 60


def test_from_many_threads_on_few_connections(stack):
    first_id = stack.redis.client_id()
    stack.start()

    def ask(n):
        if n % 2:
            return generate.delay(f"Thread {n}.").get(timeout=60)["text"]
        return group(generate.s(f"Thread {n}."))().get(timeout=60)[0]["text"]

    with ThreadPoolExecutor(100) as threads:
        texts = list(threads.map(ask, range(200)))

    assert all(f"Thread {n}." in text for n, text in enumerate(texts))
    # Of the worker and this process together. Earlier tests' host apps have left some open.
    assert sum(int(each["id"]) > first_id for each in stack.redis.client_list()) < 20


@pytest.mark.parametrize(
    "entry_point", [OURS, "from sluiceway import AsyncClient, Client; Client()"]
)
def test_a_web_app_loads_neither_the_sdk_nor_alembic(entry_point):
    loaded = run_python(f"{entry_point}\nimport sys; print(*sys.modules)").split()

    assert "sqlalchemy" in loaded
    assert not {"openai", "aiohttp", "alembic", "jsonschema_rs"} & set(loaded)


@pytest.mark.slow
def test_celerys_own_command_starts_a_worker(stack):
    command = [sys.executable, "-m", "celery", "-A", "sluiceway.worker", "worker"]

    with subprocess.Popen(command, cwd=stack.folder) as worker:
        try:
            assert generate.delay("Hello").get(timeout=90)["attempts"] == 1
            worker.terminate()
            assert worker.wait(30) == 0
        finally:
            worker.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "advice"), [("--pool=solo", "threads pool"), ("--queues=celery", "our queues")]
)
def test_celerys_own_command_refuses_what_cannot_work(stack, option, advice):
    command = [sys.executable, "-m", "celery", "-A", "sluiceway.worker", "worker", option]

    done = subprocess.run(command, cwd=stack.folder, capture_output=True, text=True, timeout=90)

    assert done.returncode != 0
    assert advice in done.stderr + done.stdout
