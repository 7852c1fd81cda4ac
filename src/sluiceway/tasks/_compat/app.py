"""A Celery app that can live beside the host's own, on the same Redis and in the same process."""

from functools import cached_property
from typing import Any

from celery import Celery
from celery.app.amqp import AMQP
from celery.app.control import Control
from celery.utils.functional import maybe_list
from kombu import Connection
from kombu.pools import ProducerPool

from sluiceway.config import Settings
from sluiceway.queue import actions
from sluiceway.queue.services import PerProcess, Services
from sluiceway.schemas import Json

PRODUCERS = 2  # Only callbacks and retries go through them.
TRANSPORT_OPTIONS = {
    "max_retries": 0,  # Of a publisher's connecting, which holds a slot. SQL makes up for it.
    "health_check_interval": 3,  # Kombu drops a silent connection after two or three of these.
}


class BrokerConnection(Connection):  # type: ignore[misc]
    def ensure_connection(self, *args: Any, **options: Any) -> Any:
        """Connect, trying at least every 4 s, so that work resumes soon after a long outage."""
        return super().ensure_connection(*args, **{"interval_max": 4} | options)

    def ensure(self, *args: Any, max_retries: int | None = 0, **options: Any) -> Any:
        """Never retry for ever, as Celery's heartbeat would on the thread that hears SIGTERM."""
        return super().ensure(*args, max_retries=max_retries or 0, **options)


class CancellingControl(Control):  # type: ignore[misc]
    def __init__(self, app: Celery) -> None:
        super().__init__(app)
        # The mailbox would fail rather than wait for one of our few producers. It makes its own.
        self.mailbox._producer_pool = None

    def revoke(self, task_id: str | list[str], *args: Any, **options: Any) -> None:
        """Cancel in SQL. Celery's own revoke would never reach a job in the backlog."""
        actions.cancel_by_id(self.app.services.open(), list(maybe_list(task_id) or ()))


class Messaging(AMQP):  # type: ignore[misc]
    @cached_property
    def producer_pool(self) -> ProducerPool:
        return ProducerPool(self.app.pool, limit=PRODUCERS)


class App(Celery):  # type: ignore[misc]
    """Addresses come from our settings alone: CELERY_BROKER_URL and the like are the host's."""

    def __init__(self, config: Json) -> None:
        self.services = PerProcess(lambda: Services(Settings()))
        super().__init__(
            "sluiceway",
            set_as_current=False,
            loader="app",
            config_source=config,
            fixups=[],
            control=CancellingControl,
            amqp=Messaging,
        )

    @cached_property
    def pool(self) -> Any:
        # The stock pools set a limit that is global to the process, and so change the host's.
        return self.connection_for_write().Pool(PRODUCERS)

    def _connection(self, *args: Any, **options: Any) -> Connection:
        # These parts are for Celery's log. Our transport connects by the whole address.
        parts = self.services.open().redis_address.options
        return BrokerConnection(
            parts.get("host") or parts.get("service_name", "localhost"),
            virtual_host=str(parts.get("db", 0)),
            port=parts.get("port", 6379),
            transport="sluiceway.tasks._compat.transport:Transport",
            transport_options=TRANSPORT_OPTIONS,
        )

    def _get_backend(self) -> Any:
        from sluiceway.tasks._compat.backend import ResultBackend

        return ResultBackend(app=self)
