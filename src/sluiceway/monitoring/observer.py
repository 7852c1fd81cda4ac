"""A worker's `Observer`, which reports what happens to logs, metrics, traces and alerts."""

import logging
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from sluiceway.calls.call import Fault
from sluiceway.errors import ConfigError
from sluiceway.extras import how_to_install
from sluiceway.formatting import dollars
from sluiceway.money.budgets import Alert
from sluiceway.money.ledger import AttemptRecord
from sluiceway.monitoring.alerts import Alerts
from sluiceway.monitoring.metrics import Metrics
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Done, Failed
from sluiceway.queue.services import Services
from sluiceway.schemas import Json
from sluiceway.units import to_usd

if TYPE_CHECKING:
    from sluiceway.monitoring.traces import Traces

log = logging.getLogger(__name__)

TRACE_SWITCHES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)


class Reporter:
    """Logs name a failure's kind and never its message, which may quote the prompt."""

    def __init__(self, services: Services) -> None:
        self.metrics = Metrics(services)
        self._alerts = Alerts(services.settings.alerts_url)
        self._traces = open_traces(services)

    def attempt_ended(
        self, job: ClaimedJob, provider: str, record: AttemptRecord, hold: int
    ) -> None:
        self.metrics.called(job, provider, record, hold)
        if self._traces:
            self._traces.attempt_ended(job, provider, record)
        if fault := record.response.fault:
            details = _details(job, provider, fault.kind)
            log.info("Attempt %d failed: %s", record.number, _as_text(details), extra=details)
        if record.price and "unpriced" in record.price:
            self._alerts.unpriced(provider, record.price["unpriced"])
        if record.cost > hold:
            log.warning(
                "%s billed %s, more than the %s that was held, so a budget may have been passed",
                provider,
                dollars(to_usd(record.cost)),
                dollars(to_usd(hold)),
                extra={"job_id": job.id},
            )

    def job_ended(self, job: ClaimedJob, outcome: Done | Failed) -> None:
        self.metrics.ended(job, outcome)
        if self._traces:
            self._traces.job_ended(job, outcome)
        if isinstance(outcome, Failed):
            details = _details(job, outcome.error.provider, outcome.error.kind)
            log.warning("Failed: %s", _as_text(details), extra=details)
        elif (reply := outcome.reply).degraded:
            text = "Degraded answer for job %s, entity %r, from %s: %s"
            origin = reply.provider if reply.source == "provider" else reply.source
            details = _details(job, reply.provider, reply.cause)
            log.warning(text, job.id, job.request.entity, origin, _as_text(details), extra=details)
        else:
            log.debug("Answered from %s", reply.source, extra={"job_id": job.id})

    def callbacks(self, job_id: str, trace: str | None) -> AbstractContextManager[None]:
        """Enter this while a job's callbacks are sent."""
        return self._traces.callbacks(job_id, trace) if self._traces else nullcontext()

    def add_trace_headers(self, headers: Json, **unused: Any) -> None:
        """Put a callback that is being sent in its job's trace."""
        if self._traces:
            self._traces.inject(headers)

    def breaker_opened(self, provider: str, fault: Fault, account: str | None) -> None:
        self._alerts.breaker_opened(provider, fault.kind, account)

    def budget_alerts(self, alerts: Iterable[Alert]) -> None:
        self._alerts.budgets(alerts)

    def close(self) -> None:
        self._alerts.close()
        if self._traces:
            self._traces.close()


def open_traces(services: Services) -> "Traces | None":
    """Start exporting if the `OTEL_*` variables ask for it.

    A platform may set them for every process, so a missing package is only a warning.
    """
    if (
        not any(map(os.environ.get, TRACE_SWITCHES))
        or os.environ.get("OTEL_TRACES_EXPORTER") == "none"
        or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    ):
        return None
    if not (find_spec("opentelemetry") and find_spec("opentelemetry.sdk")):
        log.warning("Traces are off. They need %s", how_to_install("otel"))
        return None
    from sluiceway.monitoring.traces import Traces

    try:
        return Traces(services)
    except ConfigError as error:
        log.warning("Traces are off: %s", error)
        return None


def _details(job: ClaimedJob, provider: str | None, kind: str | None) -> dict[str, str | None]:
    return {"job_id": job.id, "provider": provider, "account": job.request.account, "kind": kind}


def _as_text(details: dict[str, str | None]) -> str:
    return "{kind} (provider {provider}, account {account!r})".format_map(details)
