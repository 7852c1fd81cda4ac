"""The commands, and the file formats that they read and write."""

from importlib import import_module
from typing import Any

import click

from sluiceway import validation
from sluiceway.errors import SluicewayError

BAD_INPUT, INTERRUPTED = 2, 130

# Each command's module in `commands`, which is loaded only when that command is used.
COMMANDS = {
    **dict.fromkeys(("run", "results"), "run"),
    "compare": "compare",
    **dict.fromkeys(("dev", "simulate"), "local"),
    **dict.fromkeys(("worker", "beat", "migrate"), "processes"),
    "serve": "serve",
    **dict.fromkeys(("keys", "changes"), "keys"),
    "reload": "reload",
    "connect": "connect",
    "dashboard": "dashboard",
    "flower": "flower",
    "status": "status",
    **dict.fromkeys(("jobs", "show", "cancel", "retry", "erase"), "jobs"),
    **dict.fromkeys(("pause", "resume"), "providers"),
    **dict.fromkeys(("account", "settle"), "accounts"),
    "batches": "batches",
    "usage": "usage",
    "replay": "replay",
    "doctor": "doctor",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        command: click.Command = getattr(
            import_module(f"{__name__}.commands.{COMMANDS[name]}"), name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SluicewayError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        finally:
            validation.close_idle()  # A command leaves no process behind.


@click.group("sluiceway", cls=Commands)
@click.version_option(package_name="sluiceway")
def main() -> None:
    """A worker pool for LLM calls: one rate limit, cache and budget, and no lost jobs."""
