"""Prometheus metrics of a worker and of the pool. No label takes a value that users choose."""

from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sluiceway.errors import ConfigError
from sluiceway.money.budgets import OVERALL, BudgetState
from sluiceway.money.ledger import AttemptRecord
from sluiceway.monitoring.reading import Reading
from sluiceway.monitoring.status import Memo, Monitor, Status
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Done, Failed
from sluiceway.queue.services import Services
from sluiceway.schemas import PRIORITIES, Reason
from sluiceway.units import NANO

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 7200)

BUCKET_LABELS = {
    "rpm": "requests",
    "tpm": "tokens",
    "input_tpm": "input_tokens",
    "output_tpm": "output_tokens",
}


class Registry(CollectorRegistry):
    def counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, "sluiceway", registry=self)

    def gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(name, text, labels, "sluiceway", registry=self)

    def seconds(self, name: str, text: str, *labels: str) -> Histogram:
        return Histogram(name, text, labels, "sluiceway", registry=self, buckets=SECONDS)

    def serve(self, host: str | None, port: int, processes: int = 1) -> None:
        """Serve on loopback unless told otherwise, since metrics show spend and have no login.

        Each of several processes takes the first free one of that many ports.
        """
        host = host or "127.0.0.1"
        for each in range(port, port + processes):
            try:
                start_http_server(each, host, registry=self)
                return
            except OSError as error:
                cause = error.strerror
        raise ConfigError(f"Cannot serve metrics on {host}:{port}: {cause}")


class Metrics:
    """A worker's metrics. It counts nothing unless they are served, since counting is not free."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._registry: Registry | None = None

    def serve(self, port: int, host: str | None = None) -> None:
        registry = Registry()
        counter, seconds = registry.counter, registry.seconds
        self._wait = seconds("wait_seconds", "From submission to the first call", "priority")
        self._call = seconds("call_seconds", "One call to a provider", "priority", "provider")
        self._jobs = counter("jobs", "Jobs by answer's source or error", "priority", "outcome")
        self._degraded = counter("degraded", "Degraded answers", "cause")
        self._calls = counter("calls", "Requests to providers", "provider", "result")
        self._tokens = counter("tokens", "Tokens billed", "provider", "direction")
        self._spend = counter("spend_usd", "Dollars billed or uncertain", "provider", "billing")
        self._cached = counter("prompt_cache_tokens", "Input in a prompt cache", "provider", "use")
        # Writes lower it, and a counter may only rise.
        self._saved = registry.gauge("prompt_cache_saved_usd", "Net of writes", "provider")
        registry.register(PoolGauges(self._services))
        registry.serve(host, port)
        self._registry = registry

    def called(self, job: ClaimedJob, provider: str, record: AttemptRecord, hold: int) -> None:
        if not self._registry:
            return
        response, seconds = record.response, (record.latency_ms or 0) / 1000
        if not record.batch:  # Its hours would drown the times of live calls.
            self._call.labels(job.request.priority, provider).observe(seconds)
            if record.number == 1:
                waited = self._services.db.now() - seconds - job.created_at
                self._wait.labels(job.request.priority).observe(max(0, waited))
        self._calls.labels(provider, response.fault.kind if response.fault else "ok").inc()
        self._tokens.labels(provider, "input").inc(response.tokens.input)
        self._tokens.labels(provider, "output").inc(response.tokens.output)
        self._cached.labels(provider, "read").inc(response.tokens.cached)
        self._cached.labels(provider, "write").inc(response.tokens.cache_write)
        self._saved.labels(provider).inc(record.prompt_cache_saved / NANO)
        amount = hold if response.billing == "uncertain" else record.cost
        if amount:
            self._spend.labels(provider, response.billing).inc(amount / NANO)

    def ended(self, job: ClaimedJob, outcome: Done | Failed) -> None:
        if not self._registry:
            return
        if isinstance(outcome, Failed):
            self._jobs.labels(job.request.priority, outcome.error.kind).inc()
            return
        self._jobs.labels(job.request.priority, outcome.reply.source).inc()
        if outcome.reply.degraded:
            self._degraded.labels(outcome.reply.cause or "none").inc()


class PoolGauges(Collector):
    """The status snapshot, read at each scrape. It is the same on every worker and server."""

    def __init__(self, services: Services) -> None:
        self._monitor, self._memo = Monitor(services), Memo()

    def collect(self) -> Iterator[Metric]:
        status, reading = self._memo.get("snapshot", self._monitor.look)
        servers = {"database": not reading.sql_error, "redis": not reading.redis_error}
        yield _gauge("server_up", "1 if this process reaches it", servers, "server")
        yield _gauge("stuck", "1 if `status --check` would fail", {(): not status.ok})
        if not reading.sql_error:
            yield from _backlog(status, reading)
            yield from _budgets(reading.budgets)
            yield from _batches(reading)
        if not reading.redis_error:
            yield from _workers(status, reading)
            yield from _providers(reading)


def _backlog(status: Status, reading: Reading) -> Iterator[Metric]:
    queues = (status.queues or {}).items()
    depths = {priority: queue.depth for priority, queue in queues}
    yield _gauge("queue_depth", "Jobs that wait", depths, "priority")
    ages = dict.fromkeys(PRIORITIES, 0.0)
    for group, wait in reading.waits.items():
        if wait.reason not in ("batch", "countdown"):  # Their submitters chose to wait.
            priority = PRIORITIES[group.priority]
            ages[priority] = max(ages[priority], reading.now - group.oldest)
    yield _gauge("queue_oldest_seconds", "The age of the oldest waiting job", ages, "priority")
    running = {priority: queue.running for priority, queue in queues}
    yield _gauge("running_jobs", "Jobs that a worker has", running, "priority")
    reasons = Tally(dict.fromkeys(get_args(Reason), 0))
    for group, wait in reading.waits.items():
        reasons[wait.reason] += group.jobs
    yield _gauge("waiting_jobs", "Jobs by what they wait for", reasons, "reason")


def _budgets(budgets: list[BudgetState]) -> Iterator[Metric]:
    def period(budget: BudgetState) -> str:
        return {"daily_usd": "day", "weekly_usd": "week"}.get(budget.span, "month")

    overall = {period(budget): budget for budget in budgets if budget.scope == OVERALL}
    used = {name: budget.used / NANO for name, budget in overall.items()}
    yield _gauge("budget_used_usd", "Overall cost and uncertain spend", used, "period")
    caps = {name: each.cap / NANO for name, each in overall.items() if each.cap is not None}
    yield _gauge("budget_limit_usd", "The overall budget, if there is one", caps, "period")
    fullest: dict[str, float] = {}
    for budget in budgets:
        if budget.scope != OVERALL and budget.cap:
            fullest[period(budget)] = max(fullest.get(period(budget), 0), budget.used / budget.cap)
    yield _gauge("account_budget_max_ratio", "Of the fullest account's budget", fullest, "period")


def _batches(reading: Reading) -> Iterator[Metric]:
    count, lines, held, oldest = (dict.fromkeys(reading.providers, 0.0) for _ in range(4))
    for batch in reading.batches:
        name, age = batch.provider, reading.now - batch.created_at.timestamp()
        count[name] += 1
        lines[name] += batch.lines - batch.answered
        held[name] += float(batch.held_usd)
        oldest[name] = max(oldest[name], age)
    yield _gauge("batches_open", "Provider batches that have not ended", count, "provider")
    yield _gauge("batch_lines", "Their lines that have no answer yet", lines, "provider")
    yield _gauge("batch_held_usd", "What they hold of the budgets", held, "provider")
    yield _gauge("batch_oldest_seconds", "The age of the oldest", oldest, "provider")


def _workers(status: Status, reading: Reading) -> Iterator[Metric]:
    listed = status.workers or []
    healthy = [
        each for each in listed if not (each.problem or each.name in reading.cut_off_workers)
    ]
    everyone = {*(each.name for each in listed), *reading.cut_off_workers}
    states = {"healthy": len(healthy), "sick": len(everyone) - len(healthy)}
    yield _gauge("workers", "Live workers", states, "state")
    yield _gauge("slots", "Of the healthy workers", {(): sum(each.slots for each in healthy)})


def _providers(reading: Reading) -> Iterator[Metric]:
    buckets = {
        (name, BUCKET_LABELS[limit]): bucket
        for name, limiter in reading.limiters.items()
        for limit, bucket in limiter.buckets.items()
    }
    rates = {labels: 60 * bucket.rate for labels, bucket in buckets.items()}
    yield _gauge("quota_per_minute", "Set or learned", rates, "provider", "limit")
    used = {labels: 1 - bucket.level / bucket.capacity for labels, bucket in buckets.items()}
    yield _gauge("quota_used_ratio", "Of the bucket", used, "provider", "limit")
    breakers = {name: limiter.probe_in is not None for name, limiter in reading.limiters.items()}
    yield _gauge("breaker_open", "1 if open", breakers, "provider")


def _gauge(name: str, text: str, values: Mapping[Any, float], *labels: str) -> Metric:
    """Each key of `values` is one label's value, or a tuple with one for each label."""
    gauge = GaugeMetricFamily(f"sluiceway_{name}", text, labels=labels)
    for key, value in values.items():
        gauge.add_metric(key if isinstance(key, tuple) else [key], value)
    return gauge
