"""The `connect` command, which prints the settings that point a coding agent at the pool."""

import json
import os
import shlex
from collections.abc import Callable
from urllib.parse import urlsplit

import click

KEY_VARIABLE = "POOL_API_KEY"
LONGEST_WAIT_MS = 3_600_000


def _claude_code(root: str, model: str | None) -> str:
    variables = {
        "ANTHROPIC_BASE_URL": root,
        # Unless these are raised, it hangs up on a request that has waited for ten minutes.
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(LONGEST_WAIT_MS),
        "API_TIMEOUT_MS": str(LONGEST_WAIT_MS),
    }
    if model:  # It asks for other models too, for subagents and for work in the background.
        sizes = (f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))
        variables |= dict.fromkeys(("ANTHROPIC_MODEL", *sizes), model)
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    return "\n".join([*lines, f'export ANTHROPIC_API_KEY="${KEY_VARIABLE}"'])


def _codex(root: str, model: str | None) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)  # TOML reads such a string too.

    lines = [f"model = {quoted(model)}"] if model else []
    lines += ['model_provider = "sluiceway"', "", "[model_providers.sluiceway]"]
    provider = {"name": "Sluiceway", "base_url": f"{root}/v1", "env_key": KEY_VARIABLE}
    lines += [f"{name} = {quoted(value)}" for name, value in provider.items()]
    return "\n".join([*lines, 'wire_api = "responses"'])


def _opencode(root: str, model: str | None) -> str:
    model = model or "default"
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Sluiceway",
        "options": {"baseURL": f"{root}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {model: {}},
    }
    models = dict.fromkeys(("model", "small_model"), f"sluiceway/{model}")
    return json.dumps(models | {"provider": {"sluiceway": provider}}, indent=2)


# Each client's settings, and where they go.
CLIENTS: dict[str, tuple[Callable[[str, str | None], str], str]] = {
    "claude-code": (_claude_code, "your shell's profile"),
    "codex": (_codex, "the top of ~/.codex/config.toml"),
    "opencode": (_opencode, "~/.config/opencode/opencode.json"),
}


def _local_server() -> str:
    """The address at which `sluiceway serve` would listen if it were started in this shell."""
    return f"http://127.0.0.1:{os.environ.get('PORT') or 8000}"


def _root_of(context: click.Context, option: click.Parameter, url: str) -> str:
    """The server's address without `/v1`, which some clients add themselves."""
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 - Raises if the port is not a number.
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query:
        raise click.BadParameter(f"{url!r} is not an address like http://HOST:8000")
    return url.rstrip("/").removesuffix("/v1")


@click.command()
@click.argument("client", type=click.Choice(list(CLIENTS)))
@click.option(
    "--url",
    default=_local_server,
    callback=_root_of,
    help="The address of `sluiceway serve`. Default: this machine, on port 8000 or PORT.",
)
@click.option("--model", help="A route to ask for, in place of the client's own models' names.")
def connect(client: str, url: str, model: str | None) -> None:
    """Print the settings that point a coding agent at the pool.

    They read the key from the variable POOL_API_KEY, so that they can be shared.
    """
    settings, place = CLIENTS[client]
    click.echo(f"Set {KEY_VARIABLE} to your key, and put this in {place}:\n", err=True)
    click.echo(settings(url, model))
