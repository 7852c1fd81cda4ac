"""`sluiceway reload` and SIGHUP, on real workers, servers and dashboards."""

import json
import signal
from contextlib import closing

import psutil
import pytest

from sluiceway import Settings
from sluiceway.queue.reloading import Reloader, reload_all
from sluiceway.queue.services import Services
from sluiceway.testing.simulator import Answer
from tests.support.api import Server, says
from tests.support.forks import close_stdin
from tests.support.stack import KEY, PENNY
from tests.support.waiting import wait_until

NEW_KEY = "sk-test-fedcba9876543210"
CHAT = "/v1/chat/completions"


def await_listeners(stack, count):
    wait_until(lambda: len(stack.redis.pubsub_channels("sluiceway:reload:*")) == count)


def reloading_worker(stack):
    """An in-process worker that answers reloads, and a function that asks for one."""
    services = Services(Settings())
    worker = stack.worker(services=services)
    reloader = Reloader(services, "worker", worker.engine.use)
    reloader.start()
    stack.callback(reloader.stop)
    await_listeners(stack, 1)
    return lambda: next(reload_all(services.redis, 30))


def open_stream(server, text):
    return server.send(CHAT, says(text, stream=True))


def text_of(connection):
    """Read a stream to its end, which has to be a good one."""
    *events, last = connection.getresponse().read().decode().strip().split("\n\n")
    assert last == "data: [DONE]"
    chunks = [json.loads(each[6:]) for each in events if each.startswith("data: ")]
    return "".join(one["delta"].get("content") or "" for each in chunks for one in each["choices"])


@pytest.mark.slow
def test_a_new_model_and_a_new_key_break_none_of_100_open_streams(stack):
    stack.sim.configure(api_key=KEY, held=True, default=Answer(text="One whole answer."))
    stack.worker("--concurrency", 150)
    server = Server(stack)
    dashboard = stack.spawn("dashboard", "--port", 0)
    await_listeners(stack, 3)
    streams = [open_stream(server, f"Question {number}") for number in range(100)]
    wait_until(lambda: stack.sim.totals.in_flight == 100, 60)
    assert server.call(CHAT, says("Too early", model="extra"))[0] == 404

    extra = stack.simulator(default=Answer(text="From the new model."))
    providers = {"main": stack.provider(api_key=NEW_KEY), "extra": stack.provider(extra)}
    stack.configure(providers=providers)
    done = stack.command("reload", "--json")
    assert done.returncode == 0, done
    took = [(each["role"], each["changed"]) for each in json.loads(done.stdout)]
    assert took == [(role, ["providers"]) for role in ("worker", "server", "dashboard")]
    answer = server.sdk.chat.completions.create(**says("Hello", model="extra"))
    assert answer.choices[0].message.content == "From the new model."

    assert stack.sim.totals.in_flight == 100
    stack.sim.configure(api_key=NEW_KEY, held=False)
    assert [text_of(each) for each in streams] == ["One whole answer."] * 100
    assert server.call(CHAT, says("With the new key", model="main"))[0] == 200
    assert stack.sim.totals.calls == 101
    assert NEW_KEY not in stack.logs + done.stdout
    assert "Traceback" not in stack.logs and "Unclosed" not in stack.logs

    dashboard.signal(signal.SIGHUP)
    wait_until(lambda: "Reload: Took no change." in dashboard.log)


@pytest.mark.slow
def test_the_command_says_which_process_took_the_file_and_which_did_not(stack):
    file, own_file = stack.folder / "settings.json", stack.folder / "own.json"
    own_file.write_text(file.read_text())
    worker, server = stack.worker(), Server(stack, SLUICEWAY_CONFIG=str(own_file))
    frozen = stack.spawn("dashboard", "--port", 0)
    await_listeners(stack, 3)
    frozen.signal(signal.SIGSTOP)

    stack.configure(routes={"quick": ["main"]})
    own_file.write_text(file.read_text())
    file.write_text("{ not JSON")  # The command has this file too.
    done = stack.command("reload", "--timeout", 2, REDIS_URL=stack.redis_url)

    assert done.returncode == 1
    of_worker, of_server, of_dashboard = done.stdout.split("\n", 2)
    assert of_worker.startswith(f"worker {worker.pid}@")
    assert "Kept its old settings. Cannot read the settings file" in of_worker
    assert of_server.startswith(f"server {server.process.pid}@")
    assert of_server.endswith("Took the new routes.")
    assert of_dashboard.startswith(f"dashboard {frozen.pid}@")
    assert "Did not answer within 2 s." in of_dashboard
    assert server.call(CHAT, says("Still there?"))[0] == 200


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_sighup_reloads_and_ends_no_process_or_stream(stack, processes):
    stack.sim.configure(held=True, default=Answer(text="Whole."))
    worker, server = stack.worker(), Server(stack, "--workers", processes, alter=close_stdin)
    await_listeners(stack, 1 + processes)
    stream = open_stream(server, "Hello")
    wait_until(lambda: stack.sim.totals.in_flight)
    children = psutil.Process(server.process.pid).children()

    stack.configure(routes={"quick": ["main"]})
    worker.signal(signal.SIGHUP)
    server.process.signal(signal.SIGHUP)
    wait_until(lambda: stack.logs.count("Reload: Took the new routes.") == 1 + processes)

    stack.sim.configure(held=False)
    assert text_of(stream) == "Whole."
    assert server.call(CHAT, says("Hello again", model="quick"))[0] == 200
    assert psutil.Process(server.process.pid).children() == children


@pytest.mark.in_process
def test_a_new_price_and_budget_apply_to_new_calls_only(stack):
    stack.configure(PENNY, budget={"daily_usd": "0.015", "when_spent": "wait"})
    reload = reloading_worker(stack)
    stack.sim.configure(held=True)
    before = stack.client.submit("Before")
    wait_until(lambda: stack.sim.totals.in_flight)

    dearer = PENNY | {"price": {"input": 0, "output": 100}}  # Its hold is over the old budget.
    stack.configure(dearer, budget={"daily_usd": 1, "when_spent": "wait"})
    assert reload().changed == ["providers", "budget"]
    after = stack.client.submit("After")
    stack.sim.configure(held=False)

    assert after.result(30).cost_usd == 10 * before.result(30).cost_usd > 0


@pytest.mark.in_process
def test_a_call_outlives_the_removal_of_its_provider(stack):
    stack.configure({"max_concurrency": 5})
    reload = reloading_worker(stack)
    stack.sim.configure(held=True)
    job = stack.client.submit("Hello")
    wait_until(lambda: stack.sim.totals.in_flight)

    stack.configure(providers={"other": stack.provider(stack.simulator())})
    assert reload().is_current
    stack.tick()  # The heartbeat renews the call's permit.
    stack.sim.configure(held=False)

    assert job.result(30).provider == "main"
    assert stack.client.submit("Next").result(30).provider == "other"


@pytest.mark.in_process
def test_a_new_order_of_the_providers_is_a_new_default_route(stack):
    providers = {"first": stack.provider(), "second": stack.provider()}
    stack.configure(providers=providers)
    reload = reloading_worker(stack)

    stack.configure(providers=dict(reversed(providers.items())))
    assert reload().changed == ["providers"]
    assert stack.client.submit("Hello").result(30).provider == "second"


@pytest.mark.in_process
def test_an_open_batch_is_collected_with_the_new_key(stack):
    batches = {"linger": 0, "poll": 0.1}
    stack.configure(batches=batches)
    reload = reloading_worker(stack)
    stack.sim.configure(batch_share=0)
    job = stack.client.submit("Hello", batch=True, priority="low")
    wait_until(lambda: stack.sim.batches)

    stack.configure({"api_key": NEW_KEY}, batches=batches)
    assert reload().is_current
    stack.sim.configure(api_key=NEW_KEY, batch_share=1)

    assert job.result(30).text
    assert (len(stack.sim.batches), stack.sim.totals.billed_calls) == (1, 1)


@pytest.mark.in_process
def test_what_a_worker_cannot_take_is_named_and_left_as_it_was(stack):
    reload = reloading_worker(stack)
    file = stack.folder / "settings.json"
    good = json.loads(file.read_text())
    keyless = {"main": stack.provider(api_key="${NOT_SET}")}
    for mistake, reason in (
        ({"providers": keyless}, "needs the environment variable NOT_SET"),
        ({"providers": {}}, "no provider"),
        ({"routes": {"quick": ["mian"]}}, "did you mean `main`?"),
    ):
        file.write_text(json.dumps(good | mistake))
        assert reason in reload().error

    budget = {"timezone": "Asia/Tokyo", "daily_usd": 3}
    stack.configure(worker={"lease": 99}, budget=budget)
    report = reload()
    assert (report.changed, report.needs_restart) == (["budget"], ["worker", "budget.timezone"])
    assert not report.is_current
    assert stack.client.submit("Hello").result(30).text


@pytest.mark.in_process
def test_a_process_that_missed_the_request_reloads_when_it_is_connected(stack):
    services = stack.enter_context(closing(Services(Settings())))
    stack.configure(routes={"quick": ["main"]})
    assert list(reload_all(services.redis, 30)) == []

    reloader = Reloader(services, "server")
    reloader.start()
    stack.callback(reloader.stop)
    wait_until(lambda: services.settings.route("quick"))
