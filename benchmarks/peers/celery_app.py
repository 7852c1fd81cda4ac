"""The Celery set-up that both peers share, and that their callers use too."""

import random

from celery import Celery

TASK = "peer.generate"
QUEUES = ("high", "medium", "low")


class BudgetSpent(Exception):
    """The day's budget is gone."""


def build_app(redis_url: str, visibility_timeout: int = 3600) -> Celery:
    app = Celery("peer", broker=redis_url, backend=redis_url, set_as_current=False)
    app.conf.update(
        worker_pool="threads",
        worker_send_task_events=False,
        task_queues={name: {"exchange": name, "routing_key": name} for name in QUEUES},
        task_default_queue="medium",
        # Together these make the order of QUEUES a strict priority.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        broker_transport_options={
            "queue_order_strategy": "priority",
            "priority_steps": [0],
            "visibility_timeout": visibility_timeout,
            # At their defaults these add up to 100 s to the recovery from a crash.
            "unacked_restore_interval": 5,
            "unacked_restore_throttle": 1,
            "unacked_mutex_expire": 5,
        },
        broker_connection_max_retries=None,
        # One pool for all threads. It grows on demand, and raises when it reaches this size.
        result_backend_thread_safe=True,
        redis_max_connections=2000,
    )
    return app


def backoff(retries: int) -> float:
    """Exponential with full jitter, and capped low so that a backlog's end leaves little idle."""
    return random.uniform(0, 2 ** min(retries, 3))
