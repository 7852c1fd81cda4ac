"""Sluiceway as a system under test."""

import json
import os
import sys
import time
from collections.abc import Iterable
from typing import Any
from unittest import mock

from celery.result import AsyncResult

from sluiceway import Client, Settings
from sluiceway.queue.services import PerProcess, Services
from sluiceway.queue.submit import NewJob, submit
from sluiceway.requests.build import build_request
from sluiceway.tasks import app, generate
from sluiceway.testing.simulator import SimulatorProcess

from .system import AMPLE_BUDGET_USD, MAX_TOKENS, PRICE, System

COMMAND = [sys.executable, "-m", "sluiceway"]


def provider_at(sim: SimulatorProcess, **more: Any) -> dict[str, Any]:
    return {
        "kind": "openai",
        "model": "simulated",
        "base_url": sim.url,
        "api_key": "sk-simulated",
        "price": PRICE,
        "max_output_tokens": MAX_TOKENS,
        **more,
    }


def embedder_at(sim: SimulatorProcess, **more: Any) -> dict[str, Any]:
    return provider_at(sim, api="embeddings", **more)


class Sluiceway(System):
    app = app
    variable_prefix = "SLUICEWAY"

    def write_settings(
        self,
        rpm: int | None = None,
        tpm: int | None = None,
        budget_usd: float = AMPLE_BUDGET_USD,
        **settings: Any,
    ) -> None:
        basics = {
            "redis_url": self.redis_server.url,
            "database_url": self.database_url,
            "providers": {"main": provider_at(self.sim, rpm=rpm, tpm=tpm)},
            "budget": {"daily_usd": budget_usd},
        }
        file = self.folder / "settings.json"
        file.write_text(json.dumps(basics | settings, default=str))
        self.environment["SLUICEWAY_CONFIG"] = str(file)

    def configure(self, *limits: Any, **settings: Any) -> None:
        """Call it again, before any worker starts, to replace whole settings."""
        self.write_settings(*limits, **settings)
        with mock.patch.dict(os.environ, self.environment, clear=True):
            self.settings = Settings()
        self.client = self.enter_context(Client(self.settings))
        self._services = PerProcess(lambda: Services(self.settings))
        self.callback(self._services.close)
        self.callback(setattr, app, "services", app.services)
        app.services = self._services  # One app a process: `delay` uses the newest.
        self._services.open().db.migrate()
        self._since = time.time()  # Older jobs are filling, and are not counted.

    @property
    def services(self) -> Services:
        return self._services.open()

    def delay(self, prompt: str, priority: str = "medium", **fields: Any) -> AsyncResult:
        return generate.delay(prompt, priority=priority, **fields)

    def send_all(self, texts: Iterable[str], **fields: Any) -> None:
        services = self._services.open()
        requests = (build_request({"prompt": text, **fields}, services.templates) for text in texts)
        submit(services, map(NewJob, requests))

    def answered(self) -> int:
        return self.jobs_where("state = 'succeeded'")

    def ended(self) -> int:
        return self.jobs_where("finished_at IS NOT NULL")

    def jobs_where(self, condition: str) -> int:
        query = f"SELECT count(*) FROM sluiceway_jobs WHERE created_at > :since AND {condition}"
        return self.count(query, since=self._since - 1)

    def task_runs(self) -> int:
        return self.count("SELECT sum(passes) FROM sluiceway_jobs")

    def _worker_command(self, slots: int) -> list[str]:
        return [*COMMAND, "worker", f"--concurrency={slots}", "--log-level=warning"]
