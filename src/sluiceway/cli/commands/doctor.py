"""The `doctor` command. Each check names what is wrong and its fix, and none spends anything."""

import asyncio
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Literal, NamedTuple

import click
from redis import AuthenticationError, RedisError, ResponseError
from sqlalchemy.exc import DBAPIError

from sluiceway.calls.recovery import DEAD_KEY
from sluiceway.cli.reports.terminal import json_option, print_json, say
from sluiceway.config.file import require_set
from sluiceway.config.sections import ProviderSettings
from sluiceway.errors import ConfigError, SluicewayError, Unavailable
from sluiceway.formatting import counted
from sluiceway.money.pricing import price_list
from sluiceway.monitoring.diagnosis import REDIS_NEARLY_FULL, memory_share
from sluiceway.monitoring.status import Monitor
from sluiceway.providers.registry import probe
from sluiceway.queue.services import Services
from sluiceway.queue.session import open_services
from sluiceway.worker.routes import require_providers


class Finding(NamedTuple):
    subject: str
    verdict: Literal["ok", "warning", "problem"]
    message: str


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check the settings, servers, providers and workers. Spends nothing."""
    # A failing credential is a finding. With no handler, Python would print its warning as well.
    logging.getLogger("sluiceway.providers").addHandler(logging.NullHandler())
    findings = []
    for finding in _run_checks():
        findings.append(finding)
        if not as_json:
            say(f"{finding.verdict:<8} {finding.subject}: {finding.message}")
    ok = all(finding.verdict != "problem" for finding in findings)
    if as_json:
        print_json({"ok": ok, "findings": [finding._asdict() for finding in findings]})
    if not ok:
        sys.exit(1)


def _run_checks() -> Iterator[Finding]:
    try:
        services = open_services()
    except Exception as error:  # noqa: BLE001 - See `_check`.
        yield _unexpected("settings", error)
        return
    with closing(services):
        yield from _check("settings", lambda: [_settings(services)])
        servers = [
            *_check("database", lambda: [_database(services)]),
            *_check("redis", lambda: [_redis(services)]),
        ]
        yield from servers
        for name, provider in services.settings.providers.items():
            yield from _check(f"provider {name}", partial(_provider, name, provider))
        if all(each.verdict != "problem" for each in servers):
            yield from _check("pool", partial(_pool, services))


def _check(subject: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """Run one check. This command is for when things are broken, so any error is a finding."""
    try:
        yield from check()
    except Exception as error:  # noqa: BLE001
        yield _unexpected(subject, error)


def _unexpected(subject: str, error: Exception) -> Finding:
    if isinstance(error, SluicewayError):
        return Finding(subject, "problem", str(error))
    # Only the servers' own messages are shown. Any other might quote a URL with its password.
    is_from_server = isinstance(error, DBAPIError | RedisError)
    said = str(getattr(error, "orig", error)).partition("\n")[0] if is_from_server else None
    return Finding(subject, "problem", f"The check failed: {said or type(error).__name__}")


def _settings(services: Services) -> Finding:
    settings = services.settings
    uses_dev = services.has_redis and not settings.redis_url
    if uses_dev and not settings.providers:
        message = "No model is set here. Apps use that of `sluiceway dev`, but `run` needs its own"
        return Finding("settings", "warning", message)
    try:
        # Each provider that is set gets a finding of its own.
        if not settings.providers:
            require_providers(settings)
        require_set("alerts_url", settings.alerts_url)
    except ConfigError as error:
        return Finding("settings", "problem", str(error))
    if missing := [str(folder) for folder in settings.templates if not folder.is_dir()]:
        return Finding("settings", "warning", f"No folder {missing[0]}: fix `templates`")
    return Finding("settings", "ok", "They are valid")


def _database(services: Services) -> Finding:
    try:
        services.db.now()
    except ConfigError as error:
        return Finding("database", "problem", str(error))
    except Unavailable as error:
        return Finding("database", "problem", _with_remedy(error, "Start it, or fix DATABASE_URL"))
    return Finding("database", "ok", "It answers, and its tables are up to date")


def _redis(services: Services) -> Finding:
    if not services.has_redis:
        return Finding("redis", "ok", "None is set: `run` and `dev` start their own")
    try:
        services.redis.run(("EVAL", "return 1", 0))
    except ConfigError as error:
        return Finding("redis", "problem", _with_remedy(error, "Fix REDIS_URL"))
    except AuthenticationError as error:
        return Finding("redis", "problem", _with_remedy(error, "Fix the password in REDIS_URL"))
    except RedisError as error:
        return Finding("redis", "problem", _with_remedy(error, "Start it, or fix REDIS_URL"))
    with suppress(ResponseError):  # Not every Redis answers INFO.
        server, settings = services.redis.client.info(), services.settings
        if server.get("role") == "slave":
            return Finding("redis", "problem", "It is a read-only replica: name the primary")
        remedy = "lower results.max_bytes and cache.max_bytes, or raise maxmemory"
        if (share := memory_share(server)) >= REDIS_NEARLY_FULL:
            return Finding("redis", "warning", f"It uses {share:.0%} of its maxmemory: {remedy}")
        needed = settings.results.max_bytes + settings.cache.enabled * settings.cache.max_bytes
        if 0 < server.get("maxmemory", 0) < needed:
            return Finding("redis", "warning", f"It will fill up and drop answers: {remedy}")
        policy = server.get("maxmemory_policy", "noeviction")
        if policy != "noeviction":
            remedy = "set maxmemory-policy to noeviction"
            return Finding("redis", "warning", f"It may evict limits ({policy}): {remedy}")
    return Finding("redis", "ok", "It answers, and runs scripts")


def _provider(name: str, settings: ProviderSettings) -> Iterator[Finding]:
    subject = f"provider {name}"
    price_list(name, settings)
    fault = asyncio.run(probe(name, settings))
    if fault is None:
        works = "Its credential gives a token, it answers" if settings.credential else "It answers"
        yield Finding(subject, "ok", f"{works}, and its price is known")
    elif fault.kind == "unknown":
        cause = f"It would not count a prompt ({fault.message})"
        yield Finding(subject, "warning", _with_remedy(cause, "Check `base_url` and `model`"))
    elif fault.kind == "rate_limit":
        yield Finding(subject, "warning", _with_remedy(fault.message, "Try again in a moment"))
    else:
        key = (
            "the permissions of `credential`" if settings.credential else "`api_key` and its credit"
        )
        fields = key if fault.kind in DEAD_KEY else "`base_url` and `model`"
        cause = f"{fault.kind}: {fault.message}"
        yield Finding(subject, "problem", _with_remedy(cause, f"Check {fields}"))


def _pool(services: Services) -> Iterator[Finding]:
    status = Monitor(services).diagnose()
    if status.problems:
        yield from (Finding("workers", "problem", problem) for problem in status.problems)
    elif status.workers:
        yield Finding("workers", "ok", f"{counted(len(status.workers), 'worker')} running")
    elif services.settings.redis_url:
        yield Finding("workers", "warning", "None is running: start `sluiceway worker`")
    yield from (Finding(each.subject, "warning", each.message) for each in status.warnings)


def _with_remedy(cause: object, remedy: str) -> str:
    return f"{str(cause).rstrip('.')}. {remedy}"
