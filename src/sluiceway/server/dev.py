"""The API inside `sluiceway dev`, which keeps its port and its key from one start to the next."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socket import socket

from sluiceway.embedded.stack import write_secret
from sluiceway.errors import ConfigError
from sluiceway.features.accounts import keys
from sluiceway.queue.changes import Actor
from sluiceway.queue.services import Services
from sluiceway.server import process
from sluiceway.server.app import create_app
from sluiceway.sql.database import EMBEDDED_FOLDER

LOOPBACK = "127.0.0.1"
STATE_FILE = EMBEDDED_FOLDER / "api.json"


@contextmanager
def serving_api(services: Services, port: int | None) -> Iterator[tuple[str, str]]:
    """Serve for the length of the block. Gives the base URL and a key of the default account."""
    earlier = json.loads(STATE_FILE.read_text()) if STATE_FILE.exists() else {}
    key = _usable_key(services, earlier.get("key", ""))
    with _listen(port, earlier.get("port", 0)) as listener:
        write_secret(STATE_FILE, json.dumps({"port": listener.getsockname()[1], "key": key}))
        limits = services.settings.server.model_copy(update={"shutdown_grace": 1})
        with process.serving(create_app(services), listener, limits):
            yield f"{process.address(listener)}/v1", key


def _listen(asked: int | None, earlier: int) -> socket:
    """There is no default port: 8000 is likely to be that of the developer's own app."""
    if asked is None:
        with suppress(ConfigError):
            return process.listen(LOOPBACK, earlier)
    return process.listen(LOOPBACK, asked or 0)


def _usable_key(services: Services, earlier: str) -> str:
    db = services.db
    known = keys.by_digest(db, [keys.digest(earlier)]).values()
    if any(key.state(db.now()) == "active" for key in known):
        return earlier
    options = {"account": "default", "name": "sluiceway dev", "max_priority": "high"}
    return keys.create(services, options, Actor.local("command")).key
