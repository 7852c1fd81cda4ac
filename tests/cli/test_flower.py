"""Flower shows each job's true state, cancels, and gives nothing away."""

import base64
import json
import re
import shutil

import pytest
from celery import Celery
from playwright.sync_api import expect, sync_playwright

from sluiceway.queue import broker
from sluiceway.queue.backlog import Message
from sluiceway.redis.client import RedisClient
from sluiceway.tasks import generate
from sluiceway.testing.simulator import Answer, Raw
from tests.conftest import require
from tests.support.operator import await_state, fetch, free_port, listening_on
from tests.support.stack import KEY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SECRET = "Rumpelstiltskin"
PASSWORD = "open-sesame"


def start_flower(stack, *arguments, **environment):
    port = free_port()
    flower = stack.spawn("flower", *arguments, PORT=str(port), **environment)
    wait_until(lambda: "Flower is at" in flower.log or flower.exit_code is not None, 60)
    assert listening_on(flower.pid) == {("127.0.0.1", port)}, flower.log
    return flower, f"http://127.0.0.1:{port}"


def get(url):
    status, text = fetch(url)
    assert status == 200, text
    return json.loads(text)


def start_with_events(stack):
    """Flower's address, and the name of a worker that it has told to send events."""
    _, url = start_flower(stack, FLOWER_INSPECT_TIMEOUT="300")
    worker = stack.worker()
    wait_until(lambda: "enabled by remote" in worker.log, 60)
    (name,) = wait_until(lambda: get(f"{url}/api/workers?refresh=1"), 60)
    return url, name


def states(url):
    return {job_id: task["state"] for job_id, task in get(f"{url}/api/tasks").items()}


def test_in_a_browser(stack):
    require(chromium := shutil.which("chromium"), "Chromium")
    stack.sim.on("wrong", "bad_request")
    stack.sim.on("slow", Answer(damage="hang"))
    client = stack.client
    url, worker = start_with_events(stack)
    done, failed, running = map(client.submit, ("Hello", "wrong", "slow"))
    waiting = client.job(generate.apply_async(["Later"], {"priority": "low"}, countdown=900).id)
    expected = {done.id: "SUCCESS", failed.id: "FAILURE", running.id: "STARTED"}
    expected[waiting.id] = "RECEIVED"
    wait_until(lambda: states(url) == expected, 60)
    wait_until(lambda: get(f"{url}/api/task/info/{done.id}")["worker"] == worker)

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        expect.set_options(timeout=60_000)
        page.goto(url)
        expect(page.get_by_role("row").filter(has_text=worker)).to_contain_text("Online")
        page.goto(f"{url}/broker")
        for priority, depth in (("high", 0), ("medium", 0), ("low", 1)):
            expect(page.locator(f'[id="sluiceway.{priority}"] td').nth(1)).to_have_text(str(depth))
        page.goto(f"{url}/tasks")
        expect(page.get_by_role("row").filter(has_text="waiting: countdown")).to_be_visible()
        expect(page.get_by_role("row").filter(has_text="failed: bad_request")).to_be_visible()
        page.screenshot(path=stack.folder / "tasks.png")

        page.on("dialog", lambda dialog: dialog.accept())
        for job, button in ((waiting, "#task-revoke"), (running, "#task-terminate")):
            page.goto(f"{url}/task/{job.id}")
            page.click(button)
            await_state(job, "cancelled")

    wait_until(lambda: states(url) == expected | {waiting.id: "REVOKED", running.id: "REVOKED"})


def test_a_duplicate_message_does_not_show_a_waiting_job_as_started(stack):
    url, _ = start_with_events(stack)
    job_id = generate.apply_async(["Later"], countdown=900).id

    broker.publish(RedisClient(stack.redis), [Message(job_id, 1, 0)])

    wait_until(lambda: get(f"{url}/api/task/info/{job_id}")["started"])
    wait_until(lambda: states(url) == {job_id: "RECEIVED"})


def test_no_page_or_route_has_a_key_password_prompt_or_answer(stack):
    stack.redis.execute_command("ACL", "SETUSER", "ours", "on", f">{PASSWORD}", "~*", "&*", "+@all")
    stack.configure(
        redis_url=stack.redis_url.replace("//", f"//ours:{PASSWORD}@"),
        database_url=stack.database_url.replace("@", f":{PASSWORD}@"),
    )
    stack.sim.on("wrong", Raw.error(400, f"Cannot parse {SECRET} for $API_KEY"))
    stack.sim.on("slow", Answer(damage="hang"))
    url, worker = start_with_events(stack)
    ids = [stack.client.submit(f"{word} {SECRET}").id for word in ("good", "wrong")]
    with Celery(broker=stack.redis_url, set_as_current=False) as host:
        for fields in ({"prompt": f"slow {SECRET}"}, {"prompt": SECRET, "unknown": SECRET}):
            ids.append(host.send_task("sluiceway.generate", [], fields, queue="sluiceway.high").id)
    expected = dict(zip(ids, ("SUCCESS", "FAILURE", "STARTED", "FAILURE"), strict=True))
    wait_until(lambda: states(url) == expected, 60)
    wait_until(lambda: ids[2] in fetch(f"{url}/worker/{worker}")[1], 60)

    paths = ["", "broker", "tasks", "metrics", f"worker/{worker}", "workers?json=1", "api/workers"]
    paths += ["api/tasks", "api/task/types", "api/queues/length"]
    paths += ["tasks/datatable?draw=1&start=0&length=9&order[0][column]=0&columns[0][data]=state"]
    paths += [f"{route}/{job_id}" for route in ("task", "api/task/info") for job_id in ids]
    for path in paths:
        status, text = fetch(f"{url}/{path}")
        assert status == 200, path
        assert not re.search(f"{SECRET}|{PASSWORD}|{KEY}", text), path
    assert fetch(f"{url}/api/task/result/{ids[0]}")[0] == 403
    assert fetch(f"{url}/api/task/apply/sluiceway.generate", "POST")[0] == 403
    assert not re.search(f"{SECRET}|{PASSWORD}|{KEY}", stack.logs)
    assert " ERROR " not in stack.logs

    revoke = f"{url}/api/task/revoke/{ids[2]}"
    assert fetch(revoke, "POST", Origin="http://elsewhere.test")[0] == 403
    assert fetch(url, Host="elsewhere.test")[0] == 403
    assert stack.client.job(ids[2]).status() == "running"


def test_a_login_is_asked_for_and_sigterm_ends_it(stack):
    job = stack.client.submit("Hello")
    login = f"ada:{PASSWORD}"
    flower, url = start_flower(
        stack, "--address", "127.0.0.1", FLOWER_BASIC_AUTH=login, FLOWER_URL_PREFIX="jobs"
    )
    header = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}

    for path in ("", "broker", f"task/{job.id}", f"api/task/info/{job.id}", "api/queues/length"):
        assert fetch(f"{url}/jobs/{path}")[0] == 401
        assert fetch(f"{url}/jobs/{path}", **header)[0] == 200
    assert fetch(f"{url}/jobs/api/task/result/{job.id}", **header)[0] == 403
    assert flower.stop() == 0


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"FLOWER_ADDRESS": "127.0.0.2"}, "set FLOWER_BASIC_AUTH"),
        ({"FLOWER_BASIC_AUTH": "ada"}, "USER:PASSWORD"),
        ({"FLOWER_MAX_TASKS": "many"}, "wrong type"),
    ],
)
def test_it_refuses_to_start(stack, environment, message):
    flower = stack.spawn("flower", "--port", 0, **environment)

    wait_until(lambda: flower.exit_code is not None, 60)

    (line,) = flower.log.splitlines()
    assert flower.exit_code == 2
    assert message in line
