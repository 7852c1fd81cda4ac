"""Sluiceway's Celery app and its configuration."""

from celery.schedules import crontab
from celery.signals import setup_logging
from kombu import Exchange, Queue

from sluiceway.queue.broker import QUEUES
from sluiceway.tasks._compat.app import App

DEFAULT_SLOTS = 100

CONFIG = {
    "task_queues": [Queue(name, Exchange("sluiceway"), name) for name in QUEUES],
    "task_routes": {"sluiceway.*": {"queue": QUEUES[0]}},  # For beat. Jobs name their queues.
    "task_acks_late": True,  # With a multiplier of 1, a worker takes only what it can start.
    "worker_prefetch_multiplier": 1,
    "worker_pool": "threads",
    "worker_concurrency": DEFAULT_SLOTS,
    "worker_enable_prefetch_count_reduction": False,
    "worker_disable_rate_limits": True,
    "broker_connection_max_retries": None,
    "broker_connection_retry_on_startup": True,
    "control_exchange": "sluiceway",
    "event_exchange": "sluiceway.events",
    "event_queue_prefix": "sluiceway.events",
    "result_backend_thread_safe": True,
    "result_chord_expires": 14 * 86_400,  # A chord of low jobs may wait for days.
    "beat_schedule": {
        # Midnight falls on a quarter of an hour in every time zone.
        "reset-budgets": {"task": "sluiceway.reset_budgets", "schedule": crontab(minute="*/15")},
        "prune": {"task": "sluiceway.prune", "schedule": crontab(minute="7")},
    },
}

app = App(CONFIG)


def keep_our_logging() -> None:
    """Keep Celery from replacing our log handlers, as it does unless this signal has a listener."""
    setup_logging.connect(lambda **unused: None, weak=False)
