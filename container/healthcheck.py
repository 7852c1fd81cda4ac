"""The image's health check. It exits with 1, and says why, if the container's role is unwell.

It finds the role and its ports in the container's own command, or in the arguments if there are
any. It uses only the standard library, since importing Sluiceway would cost seconds each time.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

ROLES = ("worker", "beat", "serve", "dashboard")
TIMEOUT_S = 10
BEAT_SILENT_S = 120  # Beat touches its file at least every 30 s.


def problem(command: list[str]) -> str | None:
    """Say what is wrong with the process that runs this command. A one-off command is well."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--port", default=os.environ.get("PORT"))
    parser.add_argument("--metrics-port")
    parser.add_argument("--alive-file", type=Path)
    options, words = parser.parse_known_args(command)
    match next((word for word in words if word in ROLES), None):
        case "serve":
            fetch(options.port or "8000", "/healthz")
        case "dashboard":
            fetch(options.port or "8050", "/login")
        case "worker":
            return worker_problem(options.metrics_port)
        case "beat":
            return beat_problem(options.alive_file)
    return None


def worker_problem(port: str | None) -> str | None:
    if not port:
        return "A worker's health check needs --metrics-port"
    metrics = fetch(port, "/metrics")
    for server in ("database", "redis"):
        if f'sluiceway_server_up{{server="{server}"}} 1' not in metrics:
            return f"The worker cannot reach this server: {server}"
    return None


def beat_problem(file: Path | None) -> str | None:
    if not file:
        return "Beat's health check needs --alive-file"
    silent_for = time.time() - file.stat().st_mtime
    return f"Beat has been silent for {silent_for:.0f} s" if silent_for > BEAT_SILENT_S else None


def fetch(port: str, path: str) -> str:
    """Get a page from this container, and never through a proxy that is set for providers."""
    opener = build_opener(ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=TIMEOUT_S) as response:
        return str(response.read().decode())


if __name__ == "__main__":
    try:
        sys.exit(problem(sys.argv[1:] or Path("/proc/1/cmdline").read_text().split("\0")))
    except OSError as error:
        sys.exit(str(error))
