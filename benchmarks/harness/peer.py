"""The peers as systems under test."""

import json
import sys
from typing import Any

from celery import states
from celery.result import AsyncResult

from benchmarks.peers.celery_app import TASK, build_app
from tests.support.environments import environment

from .system import AMPLE_BUDGET_USD, MAX_TOKENS, PRICE, ROOT, System

PLAIN, RETRYING, LITELLM = "plain", "plain-retry", "litellm"


class Peer(System):
    variable_prefix = "PEER"

    def configure(
        self,
        rpm: int | None = None,
        tpm: int | None = None,
        budget_usd: float = AMPLE_BUDGET_USD,
        **more: Any,
    ) -> None:
        settings = {
            "redis_url": self.redis_server.url,
            "database_url": self.database_url,
            "base_url": self.sim.url,
            "rpm": rpm or "",
            "tpm": tpm or "",
            "budget_usd": budget_usd,
            "price_input": PRICE["input"],
            "price_output": PRICE["output"],
            "quota_mode": "retry" if self.name == RETRYING else "sleep",
            **more,
        }
        self.environment |= {f"PEER_{name.upper()}": str(each) for name, each in settings.items()}
        self.app = self.enter_context(build_app(self.redis_server.url))
        # A result unsubscribes when it is collected, which may be after its Redis has gone.
        self.callback(setattr, self.app.backend, "remove_pending_result", lambda result: result)

        @self.app.task(name=TASK, shared=False, lazy=False)
        def generate(prompt: str, **fields: Any) -> None:
            """The caller's side of the workers' task."""

        self._task = generate

    def delay(self, prompt: str, priority: str = "medium", **fields: Any) -> AsyncResult:
        if priority == "medium":
            return self._task.delay(prompt, max_tokens=MAX_TOKENS, **fields)
        return self._task.apply_async([prompt], {"max_tokens": MAX_TOKENS} | fields, queue=priority)

    def answered(self) -> int:
        return self.count("SELECT count(*) FROM peer_calls")

    def ended(self) -> int:
        results = self.redis.mget(self.redis.keys("celery-task-meta-*"))
        return sum(json.loads(result)["status"] in states.READY_STATES for result in results)

    def task_runs(self) -> int:
        workers = self.app.control.inspect(timeout=30, limit=len(self.worker_pids)).stats()
        return sum(stats["total"].get(TASK, 0) for stats in workers.values())

    def _worker_command(self, slots: int) -> list[str]:
        python = _litellm_python() if self.name == LITELLM else sys.executable
        module = "litellm_router" if self.name == LITELLM else "plain"
        return [
            *(python, "-m", "celery", "-A", f"benchmarks.peers.{module}", "worker"),
            *(f"--concurrency={slots}", f"--hostname=peer-{len(self.worker_pids)}@%h"),
            *("--loglevel=warning", "--without-gossip", "--without-mingle"),
        ]


def _litellm_python() -> str:
    requirements = ROOT / "benchmarks" / "peers" / "requirements-litellm.txt"
    return str(environment("litellm", requirements) / "python")
