"""The admin API. Each route calls the code that the commands and `Client` call."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel, Field
from pydantic_core import from_json, to_json
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.responses import Response

from sluiceway.config.problems import checked
from sluiceway.errors import InvalidRequest
from sluiceway.features.accounts import keys, manage
from sluiceway.features.accounts.key_options import KeyInfo, KeyRequest, KeyUpdate, NewKey, Rotation
from sluiceway.features.accounts.keys import ApiKey, KeyNotFound
from sluiceway.features.accounts.manage import AccountDetails, AccountInfo, AccountUpdate
from sluiceway.money.usage import add_up
from sluiceway.monitoring.usage import usage_json
from sluiceway.openai_format.errors import ApiError
from sluiceway.queue import changes
from sluiceway.queue.changes import Actor, Change, ChangeFilter
from sluiceway.queue.filters import read_filter
from sluiceway.queue.services import Services
from sluiceway.schemas import FrozenModel, Grouping, Json, Name, Usage
from sluiceway.server import openapi
from sluiceway.server.backend import Backend
from sluiceway.server.intake import Caller

MAX_BODY_BYTES = 65_536
GROUPINGS = ", ".join(get_args(Grouping))


class _AnyText(PathConvertor):
    """Matches line breaks too. Starlette's `path` would take `eng\\n` for the account `eng`."""

    regex = r"[\s\S]+"


register_url_convertor("any_text", _AnyText())


class KeyFilter(FrozenModel, extra="forbid"):
    account: Name | None = None


class UsageQuery(FrozenModel, extra="forbid"):
    by: str | None = Field(None, description=f"One or more, with commas, of {GROUPINGS}")
    since: str | None = Field(None, description="A date, a time, or 30m, 12h or 7d ago")
    until: str | None = Field(None, description="The same; the moment itself is left out")
    account: Name | None = None
    api_key: Name | None = Field(None, description="A key's id")
    user: Name | None = None
    run: Name | None = None


@dataclass(frozen=True, slots=True)
class AdminRequest:
    services: Services
    by: Actor
    target: str  # The key or the account that the path names.
    given: Json  # The query of a GET, or else the body.


def list_keys(asked: AdminRequest) -> list[KeyInfo]:
    """List the keys, without their secrets."""
    return keys.listed(asked.services, checked(KeyFilter, asked.given).account)


def create_key(asked: AdminRequest) -> NewKey:
    """Create a key. Its secret is in this reply only."""
    return keys.create(asked.services, asked.given, asked.by)


def update_key(asked: AdminRequest) -> KeyInfo:
    """Change a key's name, budget or rights."""
    return keys.change(asked.services, asked.target, asked.given, asked.by)


def rotate_key(asked: AdminRequest) -> NewKey:
    """Give a key a new secret. It keeps its id, budget and history."""
    return keys.rotate(asked.services, asked.target, asked.given, asked.by)


def revoke_key(asked: AdminRequest) -> KeyInfo:
    """Revoke a key, with all of its secrets."""
    return keys.revoke(asked.services, asked.target, asked.by)


def list_accounts(asked: AdminRequest) -> list[AccountInfo]:
    """List the accounts that have jobs, spend this month or settings of their own."""
    return manage.overview(asked.services)


def get_account(asked: AdminRequest) -> AccountDetails:
    """Show an account's budgets, limits and backlog."""
    return manage.details(asked.services, asked.target)


def update_account(asked: AdminRequest) -> AccountDetails:
    """Set an account's budgets or limits, or pause or resume it."""
    manage.configure(asked.services, asked.target, asked.given, asked.by)
    return get_account(asked)


def reset_account(asked: AdminRequest) -> AccountDetails:
    """Drop an account's stored budgets and limits, so that the settings file's apply."""
    manage.reset(asked.services, asked.target, asked.by)
    return get_account(asked)


def get_usage(asked: AdminRequest) -> Any:
    """Sum the ledger: one object, or with `by` a list of groups that also have those fields."""
    services, query = asked.services, checked(UsageQuery, asked.given).model_dump(exclude_none=True)
    by = None
    if "by" in query:
        by = tuple(dict.fromkeys(map(str.strip, query.pop("by").split(","))))
        if not set(by) <= set(get_args(Grouping)):
            raise InvalidRequest(f"by: must be one or more of {GROUPINGS}")
    fields: Any = by
    among, timezone = read_filter(services, query), services.settings.budget.timezone
    groups = add_up(services.db, among, fields, timezone)
    return from_json(usage_json(groups if by else groups[None], fields))


def list_changes(asked: AdminRequest) -> list[Change]:
    """List who changed keys, budgets, limits and pauses, newest first."""
    return changes.newest(asked.services.db, checked(ChangeFilter, asked.given))


def get_openapi(asked: AdminRequest) -> Json:
    """This document."""
    return openapi.document(OPERATIONS)


def _route(
    method: str,
    path: str,
    handler: Callable[[AdminRequest], Any],
    takes: type[BaseModel] | None = None,
    gives: Any = None,
) -> openapi.Operation:
    return openapi.Operation(
        method, f"/admin/{path}", handler, takes, gives or handler.__annotations__["return"]
    )


OPERATIONS = (
    _route("GET", "keys", list_keys, KeyFilter),
    _route("POST", "keys", create_key, KeyRequest),
    _route("PATCH", "keys/{id}", update_key, KeyUpdate),
    _route("DELETE", "keys/{id}", revoke_key),
    _route("POST", "keys/{id}/rotate", rotate_key, Rotation),
    _route("GET", "accounts", list_accounts),
    _route("GET", "accounts/{name:any_text}", get_account),
    _route("PATCH", "accounts/{name:any_text}", update_account, AccountUpdate),
    _route("POST", "accounts/{name:any_text}/reset", reset_account),
    _route("GET", "usage", get_usage, UsageQuery, gives=Usage | list[Usage]),
    _route("GET", "changes", list_changes, ChangeFilter),
    _route("GET", "openapi.json", get_openapi),
)


def check_kind(key: ApiKey, path: str) -> None:
    """Keep admin keys to the admin API, and all other keys out of it."""
    if key.admin and not path.startswith("/admin/"):
        raise ApiError(403, "admin_key", "An admin key is for /admin only. Use an account's key.")
    if not key.admin and path.startswith("/admin/"):
        raise ApiError(403, "admin_key_required", "Only an admin key may use /admin.")


async def answer(backend: Backend, operation: openapi.Operation, caller: Caller) -> Response:
    given = _given(caller)
    if given and operation.takes is None:
        raise InvalidRequest("This route takes no options.")
    target = next(iter(caller.http.path_params.values()), "")
    asked = AdminRequest(backend.services, Actor(caller.key.id, "api"), target, given)
    try:
        body = await asyncio.to_thread(lambda: to_json(operation.handler(asked)))
    except KeyNotFound:
        raise ApiError(404, "not_found", "There is no key with that id.") from None
    return Response(body, headers={"cache-control": "no-store"}, media_type="application/json")


def _given(caller: Caller) -> Json:
    """Read a request's options. One that would be dropped unseen, such as a repeat, is refused."""
    query = caller.http.query_params
    if caller.http.method in ("GET", "HEAD"):
        if len(query.multi_items()) > len(query):
            raise InvalidRequest("Give each parameter of the query once.")
        return dict(query)
    if query:
        raise InvalidRequest("This route takes its options in the body, and not in the query.")
    if len(caller.body) > MAX_BODY_BYTES:
        raise ApiError(413, "request_too_large", "The body is over the limit of 64 KB.")
    try:
        body = from_json(caller.body or b"{}", allow_inf_nan=False)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return body
