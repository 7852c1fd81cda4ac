"""The compose file's own commands and the image's health check, as processes on loopback."""

import os
import re
import shlex
import signal
import subprocess
import sys

import openai
import pytest
import yaml

from tests.support import ROOT
from tests.support.api import says
from tests.support.operator import free_port
from tests.support.stack import KEY, Stack
from tests.support.waiting import wait_until


def compose_services():
    text = re.sub(r"\$\{\w+:\?[^}]*\}", "a-made-up-password", (ROOT / "compose.yaml").read_text())
    return yaml.safe_load(text)["services"]


def on_loopback(command, folder):
    """A container has its own ports and files, so each process here needs the same."""
    command = command.replace("0.0.0.0", "127.0.0.1").replace("/tmp/", f"{folder}/")
    return shlex.split(re.sub(r"(?<=port )\d+", lambda _: str(free_port()), command))


def health_problem(command):
    check = [sys.executable, ROOT / "container" / "healthcheck.py", *command]
    done = subprocess.run(check, capture_output=True, text=True)
    assert "Traceback" not in done.stderr and bool(done.returncode) == bool(done.stderr)
    return done.stderr


@pytest.mark.slow
def test_the_compose_files_commands_make_a_healthy_pool(tmp_path, redis_server, database_url):
    with Stack(tmp_path, redis_server.url, database_url) as stack:
        settings = f"""[providers.main]
            kind = "openai"
            model = "sim"
            base_url = "{stack.sim.url}"
            api_key = "${{OPENAI_API_KEY}}"
            price = {{ input = 1, output = 1 }}
        """
        (tmp_path / "sluiceway.toml").write_text(settings)
        ours = {
            "DATABASE_URL": database_url,
            "REDIS_URL": redis_server.url,
            "SLUICEWAY_CONFIG": str(tmp_path / "sluiceway.toml"),
        }
        services = {name: each for name, each in compose_services().items() if "build" in each}
        commands = {name: on_loopback(each["command"], tmp_path) for name, each in services.items()}

        def start(name):
            given = services[name]["environment"]
            assert ours.keys() <= given.keys()
            keys = {"OPENAI_API_KEY": KEY} if "env_file" in services[name] else {}
            return stack.spawn(*commands[name], **given | ours | keys)

        assert start("migrate").wait(60) == 0
        roles = ["worker", "beat", "serve", "dashboard"]
        assert list(services) == ["migrate", *roles]
        assert all(health_problem(commands[role]) for role in roles)
        processes = [start(role) for role in roles]
        for role in roles:
            wait_until(lambda role=role: not health_problem(commands[role]), what=role)

        key = stack.command("keys", "create", "--account", "acme", **ours).stdout.strip()
        port = commands["serve"][commands["serve"].index("--port") + 1]
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key) as client:
            assert client.chat.completions.create(**says("Hello")).choices[0].message.content
        reloaded = stack.command("reload", **ours)
        assert (reloaded.returncode, reloaded.stdout.count("Took no change.")) == (0, 3)

        os.utime(commands["beat"][-1], (0, 0))
        assert "silent" in health_problem(commands["beat"])
        redis_server.stop()
        try:
            wait_until(lambda: "redis" in health_problem(commands["worker"]))
        finally:
            redis_server.start()
        for process in processes:
            process.signal(signal.SIGTERM)
        assert [process.wait(35) for process in processes] == [0] * len(roles)
