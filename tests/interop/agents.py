"""Starting the real coding agents on one small task, each with an empty home and a made-up key."""

import json
import os
from collections.abc import Callable
from typing import NamedTuple

from sluiceway.testing.simulator import Answer, ToolCall
from tests.interop.sealed import Sealed

TASK = "Read hello.txt and tell me what it says."
SECRET = "the-word-is-walrus"  # In the file, so only the agent's own shell tool can bring it back.
DONE = "The file names a walrus."
COMMAND = "cat hello.txt"
SCRIPT = f"text((await tools.exec_command({{cmd: {COMMAND!r}}})).output)"
CODEX_SETTINGS = """
model_provider = "pool"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {{ plugins = false, apps = false }}

[model_providers.pool]
name = "pool"
base_url = "{url}"
env_key = "POOL_KEY"
wire_api = "responses"
"""


def claude_code(api, model, home):
    variables = {
        "ANTHROPIC_BASE_URL": api.url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": api.key,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return ["claude", "-p", TASK, "--model", model, "--allowedTools", "Bash(cat:*)"], variables


def codex(api, model, home):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(CODEX_SETTINGS.format(url=api.url))
    options = ["--skip-git-repo-check", "--sandbox", "workspace-write", "--model", model]
    return ["codex", "exec", *options, TASK], {"POOL_KEY": api.key}


def opencode(api, model, home):
    address = {"baseURL": api.url, "apiKey": api.key}
    pool = {"npm": "@ai-sdk/openai-compatible", "options": address, "models": {model: {}}}
    settings = {"enabled_providers": ["pool"], "model": f"pool/{model}", "provider": {"pool": pool}}
    unwanted = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    variables = {f"OPENCODE_DISABLE_{name}": "1" for name in unwanted}
    variables |= {"OPENCODE_CONFIG_CONTENT": json.dumps(settings), "npm_config_offline": "true"}
    return ["opencode", "run", "--pure", "--title", "A task", TASK], variables


def shell(name, **arguments):
    return ToolCall(name, json.dumps(arguments))


class Agent(NamedTuple):
    """`model` is the name that the agent asks for. What it sends depends on that name."""

    configure: Callable
    model: str
    call: ToolCall  # How a model runs `COMMAND` with this agent's tools.
    translated_call: ToolCall | None = None  # The same on a provider of another dialect.

    def script(self, sim, is_translated):
        """Have the simulated model call the shell tool, and answer once it has the file's text."""
        call = (is_translated and self.translated_call) or self.call
        sim.on(SECRET, Answer(DONE))
        sim.on(TASK, Answer(tool_calls=(call,)))

    def start(self, api, node_modules, folder):
        (home := folder / "home").mkdir(parents=True)
        (project := folder / "project").mkdir()
        (project / "hello.txt").write_text(SECRET)
        command, variables = self.configure(api, self.model, home)
        path = f"{node_modules / '.bin'}{os.pathsep}{os.environ['PATH']}"
        usual = {"PATH": path, "HOME": str(home), "LANG": "C.UTF-8", "SHELL": "/bin/bash"}
        return Sealed(api.port, command, usual | variables, project)


AGENTS = {
    "claude_code": Agent(claude_code, "claude-opus-5-6", shell("Bash", command=COMMAND)),
    "codex": Agent(
        codex, "gpt-6.3-astra", ToolCall("exec", SCRIPT), shell("functions__exec", input=SCRIPT)
    ),
    "codex_on_a_route": Agent(codex, "coding", shell("exec_command", cmd=COMMAND)),
    "opencode": Agent(opencode, "coding", shell("bash", command=COMMAND, description="Read it")),
}
