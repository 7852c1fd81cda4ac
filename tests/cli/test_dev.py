"""`dev` and `simulate`, as a developer uses them beside a web app."""

import re
import socket
import stat
from pathlib import Path

import anthropic
import openai
import pytest

from sluiceway import Client, ConfigError
from tests.support.analyst import TIMEOUT_S, Analyst, sluiceway

ADDRESS = Path(".sluiceway/redis-url")


@pytest.fixture
def analyst(tmp_path):
    with Analyst(tmp_path) as analyst:
        yield analyst


def start_dev(analyst):
    dev = analyst.start("dev")
    dev.wait_for("Sluiceway is ready")
    return dev


@pytest.mark.slow
def test_an_app_finds_it_and_outlives_its_restart(analyst):
    dev = start_dev(analyst)
    address = ADDRESS.read_text()
    assert stat.S_IMODE(ADDRESS.stat().st_mode) == 0o600
    second = sluiceway("dev")
    assert (second.exit_code, ADDRESS.read_text()) == (2, address)
    assert "running in this folder already" in second.stderr

    with Client() as app:
        assert app.submit("One").result(TIMEOUT_S).text == "Simulated answer to: One"
        assert len(dev.kill_and_await_the_rest()) == 3  # The worker, Redis and its supervisor.
        assert not ADDRESS.exists()
        meanwhile = app.submit("Two")
        dev = start_dev(analyst)
        assert meanwhile.result(TIMEOUT_S).text == "Simulated answer to: Two"
        assert "".join(app.submit("Three", stream=True).stream()) == "Simulated answer to: Three"

    dev.ctrl_c()
    assert dev.wait(TIMEOUT_S) == 130
    assert address.partition("@")[0] not in dev.log
    with Client() as late, pytest.raises(ConfigError, match="sluiceway dev"):
        late.submit("Four")


@pytest.mark.slow
def test_it_serves_the_api_at_an_address_and_key_that_last(analyst):
    exports = []
    for _ in range(2):
        dev = start_dev(analyst)
        exports.append(re.search(r"OPENAI_BASE_URL=(\S+) OPENAI_API_KEY=(\S+)", dev.log).groups())
        with openai.OpenAI(base_url=exports[0][0], api_key=exports[0][1], max_retries=0) as sdk:
            response = sdk.responses.create(model="default", input="Hello")
        assert response.output_text == "Simulated answer to: Hello"
        url, key = re.search(r"ANTHROPIC_BASE_URL=(\S+) ANTHROPIC_API_KEY=(\S+)", dev.log).groups()
        with anthropic.Anthropic(base_url=url, api_key=key, max_retries=0) as sdk:
            turns = [{"role": "user", "content": "Hi"}]
            message = sdk.messages.create(model="default", messages=turns, max_tokens=50)
        assert message.content[0].text == "Simulated answer to: Hi"
        doctor = sluiceway("doctor", SLUICEWAY_CONFIG=None)  # As from a second terminal.
        assert (doctor.exit_code, "1 worker running" in doctor.stdout) == (0, True)
        assert f"POOL_API_KEY={key}" in dev.log and f"--url {url} --model default" in dev.log
        dev.ctrl_c()
        assert dev.wait(TIMEOUT_S) == 130
    assert exports[0] == exports[1] and exports[0][0].startswith("http://127.0.0.1:")


@pytest.mark.slow
def test_it_ends_when_its_worker_dies(analyst):
    dev = start_dev(analyst)
    dev.part("worker_main").kill()
    assert dev.wait(TIMEOUT_S) == 1
    assert "The embedded worker ended with signal 9" in dev.log
    assert not ADDRESS.exists()


def test_it_refuses_beside_a_configured_redis(analyst, redis_server):
    analyst.configure(redis_url=redis_server.url, database_url="sqlite:///unused.db")
    result = sluiceway("dev")
    assert result.exit_code == 2
    assert "sluiceway worker" in result.stderr


def test_the_simulator_is_served_with_its_faults(analyst):
    simulator = analyst.start("simulate", "--fault", "auth=1")
    simulator.wait_for("SLUICEWAY_BASE_URL")
    url = simulator.log.splitlines()[0]
    with openai.OpenAI(base_url=url, api_key="any") as sdk, pytest.raises(openai.APIError) as error:
        sdk.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hello"}])
    assert error.value.status_code == 401
    simulator.ctrl_c()
    assert simulator.wait(TIMEOUT_S) == 130


@pytest.mark.parametrize(
    ("flags", "reason"), [([], "stop"), (["--tool-turns", "1"], "tool_calls")], ids=["no", "asked"]
)
def test_the_simulator_makes_up_no_command_for_an_agent_to_run(analyst, flags, reason):
    simulator = analyst.start("simulate", *flags)
    simulator.wait_for("SLUICEWAY_BASE_URL")
    shell = {"type": "function", "function": {"name": "shell", "parameters": {"type": "object"}}}
    with openai.OpenAI(base_url=simulator.log.splitlines()[0], api_key="any") as sdk:
        turns = [{"role": "user", "content": "Hello"}]
        reply = sdk.chat.completions.create(model="m", messages=turns, tools=[shell])
    assert reply.choices[0].finish_reason == reason


def test_doctor_passes_against_the_simulator_whatever_the_models_are_called(analyst):
    simulator = analyst.start("simulate")
    simulator.wait_for("SLUICEWAY_BASE_URL")
    address = {"base_url": simulator.log.splitlines()[0], "api_key": "any", "price": "free"}
    kinds = ("openai", "anthropic", "compatible")
    analyst.configure(providers={kind: address | {"kind": kind, "model": "mine"} for kind in kinds})

    result = sluiceway("doctor")

    assert result.exit_code == 0, result.stdout
    assert re.findall(r"ok +provider (\w+)", result.stdout) == list(kinds)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("sever=0.1", "server"),
        ("server", "server=0.1"),
        ("server=2", "add up"),
        ("server=0.1", "in use"),
    ],
)
def test_the_simulator_says_why_it_cannot_start(fault, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = sluiceway("simulate", "--port", taken.getsockname()[1], "--fault", fault)
    assert result.exit_code == 2
    assert words in result.stderr
