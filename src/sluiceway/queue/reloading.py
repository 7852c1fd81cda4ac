"""Having running processes read their settings again, and learning what each of them did.

Each process listens on a channel that bears its name, so Redis's list of channels is the list of
processes to ask. Only the request goes through Redis: each process reads its own file, and no
provider's key leaves it.
"""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Literal

from pydantic import Field
from redis import RedisError

from sluiceway.config import Settings
from sluiceway.errors import ConfigError
from sluiceway.queue.services import Services
from sluiceway.redis.client import RedisClient
from sluiceway.schemas import FrozenModel

log = logging.getLogger(__name__)

Role = Literal["worker", "server", "dashboard"]

# Workers go first, so that no server accepts a job for a new route before a worker has that route.
ROLES: tuple[Role, ...] = ("worker", "server", "dashboard")
# A process builds its connections, leases and limits from these as it starts.
NEED_RESTART = ("redis_url", "database_url", "alerts_url", "replay", "worker", "server")
REPORTS_KEPT_S = 600
POLL_S = 0.05


class Report(FrozenModel):
    """What one process did when it was asked to reload. It names settings, and holds no value."""

    role: Role
    process: str
    changed: list[str] = Field(default_factory=list)
    needs_restart: list[str] = Field(default_factory=list)
    error: str | None = None

    @property
    def is_current(self) -> bool:
        """Whether the process now runs with all that its file says."""
        return not (self.error or self.needs_restart)

    @property
    def summary(self) -> str:
        if self.error:
            return self.error
        took = f"Took the new {', '.join(self.changed)}." if self.changed else "Took no change."
        if self.needs_restart:
            return f"{took} Restart it for {', '.join(self.needs_restart)}."
        return took


class Reloader:
    """Reloads this process's settings on request, on a thread of its own.

    `use` puts new settings into effect. It refuses them by raising `ConfigError`, and must then
    have changed nothing.
    """

    def __init__(
        self, services: Services, role: Role, use: Callable[[Settings], None] | None = None
    ) -> None:
        self._services, self._role, self._use = services, role, use or services.use
        self._name = f"{os.getpid()}@{socket.gethostname()}"
        self._steps: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._latest_request: bytes | None = None
        self._thread = threading.Thread(target=self._work, name="sluiceway-reloads", daemon=True)

    def start(self) -> None:
        self._thread.start()
        if self._services.has_redis:
            channel = _channel_prefix(self._services.redis, self._role) + self._name
            self._services.listener.add(channel, self._on_message)

    def stop(self) -> None:
        """Finish any reload that is under way, and take no more."""
        if self._thread.is_alive():
            self._steps.put(None)
            self._thread.join()

    def on_signal(self, *unused: object) -> None:
        """Reload soon. This is safe in a signal handler, since it takes no lock."""
        self._steps.put(self._reload)

    def _on_message(self, request: bytes | None) -> None:
        self._steps.put(lambda: self._answer(request) if request else self._catch_up())

    def _work(self) -> None:
        for step in iter(self._steps.get, None):
            with suppress(RedisError):  # The command then says that this process did not answer.
                step()

    def _answer(self, request: bytes) -> None:
        self._latest_request = request
        key, report = _reports_key(request.decode()), self._reload().model_dump_json()
        self._services.redis.run(("HSET", key, self._name, report), ("EXPIRE", key, REPORTS_KEPT_S))

    def _catch_up(self) -> None:
        """Reload if a request was made while this process was not subscribed."""
        (request,) = self._services.redis.run(("GET", _latest_request_key(self._role)))
        if request not in (None, self._latest_request):
            self._latest_request = request
            self._reload()

    def _reload(self) -> Report:
        old = self._services.settings
        try:
            new, needs_restart = _reloadable(old, Settings())
            if changed := _changed(old, new):
                self._use(new)
            report = Report(
                role=self._role, process=self._name, changed=changed, needs_restart=needs_restart
            )
        except ConfigError as error:
            report = self._failed(f"Kept its old settings. {error}")
        except Exception as error:  # A bug in one reload must not end reloading for good.
            log.exception("A reload failed")
            report = self._failed(f"Failed with {type(error).__name__}: see its log.")
        log.log(
            logging.INFO if report.is_current else logging.WARNING, "Reload: %s", report.summary
        )
        return report

    def _failed(self, error: str) -> Report:
        return Report(role=self._role, process=self._name, error=error)


def reload_all(redis: RedisClient, timeout: float) -> Iterator[Report]:
    """Ask every process to reload, one role after another, and yield a report for each."""
    for role in ROLES:
        request, prefix = uuid.uuid4().hex, _channel_prefix(redis, role)
        _, channels = redis.run(
            ("SET", _latest_request_key(role), request), ("PUBSUB", "CHANNELS", f"{prefix}*")
        )
        redis.run(*(("PUBLISH", channel, request) for channel in channels))
        reports = _await_reports(redis, request, len(channels), timeout)
        for name in sorted(channel.decode().removeprefix(prefix) for channel in channels):
            silent = Report(role=role, process=name, error=f"Did not answer within {timeout:g} s.")
            yield reports.get(name, silent)


def _await_reports(
    redis: RedisClient, request: str, expected: int, timeout: float
) -> dict[str, Report]:
    give_up_at = time.monotonic() + timeout
    while True:
        (stored,) = redis.run(("HVALS", _reports_key(request)))
        if len(stored) >= expected or time.monotonic() >= give_up_at:
            return {each.process: each for each in map(Report.model_validate_json, stored)}
        time.sleep(POLL_S)


def _reloadable(old: Settings, new: Settings) -> tuple[Settings, list[str]]:
    """Return the settings that can be used now, and the names of changes that need a restart."""
    if old.providers and not new.providers:
        raise ConfigError("The new settings have no provider. Is the file missing or empty?")
    kept = {name: getattr(old, name) for name in NEED_RESTART}
    differing = [name for name, value in kept.items() if value != getattr(new, name)]
    if new.budget.timezone != old.budget.timezone:  # It would move the day under open holds.
        kept["budget"] = new.budget.model_copy(update={"timezone": old.budget.timezone})
        differing.append("budget.timezone")
    return new.model_copy(update=kept), differing


def _changed(old: Settings, new: Settings) -> list[str]:
    """Name the settings that differ. The providers' order counts, since it is the default route."""
    is_reordered = list(old.providers) != list(new.providers)
    return [
        name
        for name, value in new
        if value != getattr(old, name) or (name == "providers" and is_reordered)
    ]


def _channel_prefix(redis: RedisClient, role: Role) -> str:
    """Name the database too, since all the databases of one Redis share its channels."""
    return f"sluiceway:reload:{redis.client.get_connection_kwargs().get('db', 0)}:{role}:"


def _latest_request_key(role: Role) -> str:
    return f"sluiceway:reload:{role}"


def _reports_key(request: str) -> str:
    return f"sluiceway:reloaded:{request}"
