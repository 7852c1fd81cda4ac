"""`sluiceway connect` prints settings that each client's own reader can parse."""

import json
import subprocess
import tomllib

from tests.support.operator import sluiceway

MODEL = 'it\'s "ours"'


def settings(client, *more):
    return sluiceway("connect", client, "--url", "https://pool.example/v1/", *more).stdout


def test_claude_code_gets_the_address_without_v1_and_every_size_of_model():
    def variables(*more):
        script = f"{settings('claude-code', *more)}\nenv"
        done = subprocess.run(
            ["/bin/sh", "-c", script], env={"POOL_API_KEY": "sw-1"}, capture_output=True, check=True
        )
        return dict(line.split("=", 1) for line in done.stdout.decode().splitlines())

    plain = variables()
    assert plain["ANTHROPIC_BASE_URL"] == "https://pool.example"
    assert plain["ANTHROPIC_API_KEY"] == "sw-1"
    assert "ANTHROPIC_MODEL" not in plain
    assert variables("--model", MODEL)["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == MODEL


def test_codex_and_opencode_get_the_address_with_v1():
    codex = tomllib.loads(settings("codex", "--model", MODEL))
    provider = codex["model_providers"][codex["model_provider"]]
    assert (codex["model"], provider["base_url"]) == (MODEL, "https://pool.example/v1")

    opencode = json.loads(settings("opencode"))
    name, model = opencode["model"].split("/")
    assert opencode["provider"][name]["options"]["baseURL"] == "https://pool.example/v1"
    assert list(opencode["provider"][name]["models"]) == [model] == ["default"]


def test_the_default_address_is_that_of_serve_in_the_same_shell(monkeypatch):
    assert '"http://127.0.0.1:8000/v1"' in sluiceway("connect", "codex").stdout
    monkeypatch.setenv("PORT", "9001")
    assert '"http://127.0.0.1:9001/v1"' in sluiceway("connect", "codex").stdout
    monkeypatch.setenv("PORT", "web")
    assert "127.0.0.1:web" in sluiceway("connect", "codex", exit_code=2).stderr


def test_an_address_without_a_scheme_is_refused():
    assert "http://HOST" in sluiceway("connect", "codex", "--url", "pool:8000", exit_code=2).stderr
