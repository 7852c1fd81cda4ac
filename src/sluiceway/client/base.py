"""The blocking operations that `Client` and `AsyncClient` share. Waiting is in each client."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time
from typing import Any, get_args
from zoneinfo import ZoneInfo

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import Connection

from sluiceway.client.answers import JobRef, Key
from sluiceway.client.items import Built, Item, build_all
from sluiceway.config import Settings
from sluiceway.config.problems import describe
from sluiceway.errors import ConfigError, InvalidRequest
from sluiceway.features.accounts import keys
from sluiceway.features.accounts import manage as accounts
from sluiceway.features.accounts.key_options import KeyInfo, NewKey
from sluiceway.money import usage
from sluiceway.money.budgets import OVERALL, account_scope
from sluiceway.queue import queries
from sluiceway.queue.changes import Actor
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import PerProcess, Services
from sluiceway.queue.submit import NewJob, submit
from sluiceway.queue.transactional import PendingJobs, connection_of
from sluiceway.requests.build import build_request, check_route, model_class
from sluiceway.schemas import Budget, Grouping, Usage

Moment = datetime | date


class BaseClient:
    def __init__(self, settings: Settings | None) -> None:
        if not isinstance(settings, Settings | None):
            raise ConfigError("A client takes its settings as Client(Settings(...))")
        own = settings or Settings()
        self.services = PerProcess(lambda: Services(own))

    def submit(self, fields: Mapping[str, Any]) -> JobRef:
        return self._store([self._build(fields)])[0]

    def submit_named(self, items: Mapping[Key, Item], shared: Mapping[str, Any]) -> list[JobRef]:
        return self._store(build_all(items, shared, self._build))

    def prepare(
        self, connection: Connection, items: Mapping[Key, Item] | None, fields: Mapping[str, Any]
    ) -> Callable[[Connection], list[JobRef]]:
        """Check one job, or a map's, for the caller's transaction. Return what stores them.

        That step uses only the connection, so it can run on an asynchronous one's event loop.
        """
        built = [self._build(fields)] if items is None else build_all(items, fields, self._build)
        new = (NewJob(request) for request, _ in built)
        pending = PendingJobs(self.services.open(), connection.engine, new)
        return lambda connection: self._refs(pending.store(connection), built, is_provisional=True)

    def submit_within(
        self, given: Any, items: Mapping[Key, Item] | None, fields: Mapping[str, Any]
    ) -> list[JobRef]:
        connection = connection_of(given)
        return self.prepare(connection, items, fields)(connection)

    def find(self, job_id: str, schema: Any) -> JobRef:
        row = queries.one(self.services.open().db, str(job_id))
        return JobRef(row.id, model_class(schema), has_ended=bool(row.finished_at))

    def newest(self, limit: int, before: str | None, among: dict[str, Any]) -> list[JobRef]:
        among |= {
            name: self._seconds(among.get(name)) for name in ("since", "until", "ended_since")
        }
        checked = _checked(JobFilter, among)
        if not isinstance(limit, int) or limit < 1:
            raise InvalidRequest("limit: must be a whole number, at least 1")
        found = queries.newest(self.services.open().db, checked, limit, before)
        return [JobRef(job.id, has_ended=bool(job.finished_at)) for job in found]

    def usage(
        self,
        since: Moment | None,
        until: Moment | None,
        by: Grouping | Sequence[Grouping] | None,
        **names: str | None,
    ) -> Usage | dict[Any, Usage]:
        groupings = tuple(by) if isinstance(by, list | tuple) else (by,)
        if by is not None and not (groupings and all(g in get_args(Grouping) for g in groupings)):
            raise InvalidRequest(f"by: must be one or more of {', '.join(get_args(Grouping))}")
        services = self.services.open()
        among = {"since": self._seconds(since), "until": self._seconds(until)}
        checked = _checked(JobFilter, among | names)
        shape = by if isinstance(by, str | None) else tuple(by)
        groups = usage.add_up(services.db, checked, shape, services.settings.budget.timezone)
        return groups if by else groups[None]

    def set_budget(self, account: str | None, **caps: Any) -> None:
        scope = OVERALL if account is None else account_scope(accounts.checked_account(account))
        accounts.set_budget(self.services.open(), scope, _given(caps), _actor())

    def set_limits(self, account: str, **limits: Any) -> None:
        accounts.configure(self.services.open(), account, _given(limits), _actor())

    def reset_account(self, account: str) -> None:
        accounts.reset(self.services.open(), account, _actor())

    def budgets(
        self, account: str | None, run: str | None, api_key: str | None, user: str | None
    ) -> list[Budget]:
        return accounts.budgets_for(self.services.open(), account, run, api_key=api_key, user=user)

    def create_key(self, options: Mapping[str, Any]) -> NewKey:
        made = keys.create(self.services.open(), options, _actor())
        if made.warning:
            warnings.warn(made.warning, stacklevel=3)
        return made

    def keys(self, account: str | None) -> list[KeyInfo]:
        return keys.listed(self.services.open(), account)

    def update_key(self, key_id: str, options: Mapping[str, Any]) -> KeyInfo:
        return keys.change(self.services.open(), key_id, options, _actor())

    def rotate_key(self, key_id: str, grace: Any) -> NewKey:
        return keys.rotate(self.services.open(), key_id, {"grace": grace}, _actor())

    def revoke_key(self, key_id: str) -> KeyInfo:
        return keys.revoke(self.services.open(), key_id, _actor())

    def _build(self, fields: Mapping[str, Any]) -> Built:
        services = self.services.open()
        request = build_request(fields, services.templates)
        check_route(request, services.settings)
        return request, model_class(fields.get("schema"))

    def _store(self, built: list[Built]) -> list[JobRef]:
        job_ids = submit(self.services.open(), (NewJob(request) for request, _ in built))
        return self._refs(job_ids, built)

    def _refs(
        self, job_ids: list[str], built: list[Built], is_provisional: bool = False
    ) -> list[JobRef]:
        return [
            JobRef.submitted(job_id, each, self.services.open, is_provisional)
            for job_id, each in zip(job_ids, built, strict=True)
        ]

    def _seconds(self, moment: Moment | None) -> float | None:
        """Convert to epoch seconds. A date or a naive datetime is in the budget's time zone."""
        if moment is None:
            return None
        if not isinstance(moment, date):
            raise InvalidRequest("`since` and `until` must be datetimes or dates")
        if not isinstance(moment, datetime):
            moment = datetime.combine(moment, time())
        zone = moment.tzinfo or ZoneInfo(self.services.open().settings.budget.timezone)
        return moment.replace(tzinfo=zone).timestamp()


def refuse_waiting(timeout: float | None, progress: bool) -> None:
    if timeout or progress:
        raise InvalidRequest(
            "connection: `map` then returns jobs at once, so it takes no timeout or progress"
        )


def _actor() -> Actor:
    return Actor.local("client")


def _given(values: dict[str, Any]) -> dict[str, Any]:
    if not (given := {name: value for name, value in values.items() if value is not None}):
        raise InvalidRequest(f"Give at least one of {', '.join(values)}")
    return given


def _checked(model: Any, value: Any) -> Any:
    try:
        return TypeAdapter(model).validate_python(value)
    except ValidationError as error:
        raise InvalidRequest(describe(error, (), "filter")) from None
