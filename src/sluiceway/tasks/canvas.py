"""Converting a Celery call (arguments, options, callbacks, canvas) into a job to store."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from celery.utils.functional import maybe_list
from kombu.utils import json

from sluiceway.errors import InvalidRequest
from sluiceway.queue.broker import EMBED_TASK_NAME, QUEUES, TASK_NAME
from sluiceway.queue.services import Services
from sluiceway.queue.submit import NewJob
from sluiceway.requests.build import FIELDS, build_request, check_route
from sluiceway.schemas import PRIORITIES, Json

# Each of `apply_async`'s options that must outlive the message, and its name in a running task.
CALLBACKS = {"link": "callbacks", "link_error": "errbacks", "chain": "chain", "chord": "chord"}
LINEAGE = {"group_id": "group", "group_index": "group_index", "root_id": "root_id"}


def new_job(
    args: Sequence[Any], fields: Mapping[str, Any], options: Json, services: Services
) -> NewJob:
    """Validate a task's arguments and options, and build the job that they ask for."""
    fields = _with_argument(args, dict(fields))
    if options.get("queue") in QUEUES:
        fields.setdefault("priority", PRIORITIES[QUEUES.index(options["queue"])])
    is_step = any(options.get(name) for name in ("chain", "chord", "group_id"))
    if (is_step and fields.get("key")) or any(step.get("key") for step in _later_steps(options)):
        raise InvalidRequest("key: a step of a group, chain or chord cannot have one")
    request = build_request(fields, services.templates)
    check_route(request, services.settings)
    return NewJob(
        request,
        id=options.get("task_id"),
        canvas=_pack(options),
        starts_in=_seconds("countdown", options) or _seconds("eta", options),
        expires_in=_seconds("expires", options),
    )


def refuse_misplaced_fields(options: Json) -> None:
    """Refuse a field given as an option: Celery would ignore it, and the wrong account pay."""
    for name in FIELDS.intersection(options).difference(options.get("stamped_headers") or ()):
        if options[name] is not None:
            raise InvalidRequest(
                f"{name}: as an option of Celery's it is not used. "
                f'Pass the field: apply_async(args, {{"{name}": ...}}).'
            )


def restore(context: Any, canvas: str | None) -> None:
    """Give a running task the callbacks from its job's row. Celery sends them when it returns."""
    stored = json.loads(canvas or "{}")
    for option, attribute in (CALLBACKS | LINEAGE).items():
        setattr(context, attribute, stored.get(option))


def passes_on(context: Any, has_succeeded: bool) -> bool:
    """Whether Celery will give a running task's outcome to a callback, or to a later step."""
    hooks = context.callbacks if has_succeeded else context.errbacks
    return bool(hooks or context.chain or context.chord)


def with_texts(args: Sequence[Any], fields: Json) -> Json:
    """The first argument of `embed` is its texts, or the replies of the step before."""
    given = [each for each in (*args, fields.get("texts")) if each is not None]
    if len(given) != 1:
        raise InvalidRequest("texts: give them once, as a list, and all other fields by name")
    replies = _as_replies(given[0])
    return fields | {"texts": [each.get("text") for each in replies] if replies else given[0]}


def _as_replies(previous: Any) -> list[Json]:
    replies = previous if isinstance(previous, list) else [previous]
    return replies if all(isinstance(each, dict) and "job_id" in each for each in replies) else []


def _with_argument(args: Sequence[Any], fields: Json) -> Json:
    """The first argument is the prompt, or the result of the step before."""
    if not args:
        return fields
    if len(args) > 1 or "prompt" in fields:
        raise InvalidRequest(
            "prompt: give it once, and all other fields by name. In a chain the previous text is "
            "the prompt; use `.si()` to ignore it, or a `template` to combine the two."
        )
    previous = args[0]
    if "template" in fields:
        return fields | {"variables": {**(fields.get("variables") or {}), "previous": previous}}
    if replies := _as_replies(previous):
        previous = "\n\n".join(str(each.get("text")) for each in replies)
    return fields | {"prompt": previous}


def _pack(options: Json) -> str | None:
    """Serialise the callbacks for the job's `canvas` column. None if there are none."""
    stored = {name: options[name] for name in CALLBACKS if options.get(name)}
    if not stored:
        return None
    for name in ("link", "link_error"):
        stored[name] = maybe_list(stored.get(name))
    try:
        return str(json.dumps(stored | {name: options.get(name) for name in LINEAGE}))
    except TypeError as error:
        raise InvalidRequest(f"A callback's arguments must be JSON: {error}") from None


def _later_steps(value: Any) -> Iterator[Json]:
    """The fields of every `generate` among these options' signatures."""
    if isinstance(value, dict):
        if value.get("task") in (TASK_NAME, EMBED_TASK_NAME):
            yield value.get("kwargs", {})
        value = [value.get(name) for name in (*CALLBACKS, "options", "kwargs", "tasks", "body")]
    if isinstance(value, list | tuple):
        for each in value:
            yield from _later_steps(each)


def _seconds(option: str, options: Json) -> float | None:
    """Read a time option as seconds from now, so that this machine's clock need not be right."""
    value = options.get(option)
    try:
        if isinstance(value, str):
            value = datetime.fromisoformat(value)
        if isinstance(value, datetime):  # Celery reads a time with no zone as UTC.
            value = value.replace(tzinfo=value.tzinfo or UTC) - datetime.now(UTC)
        seconds = value.total_seconds() if isinstance(value, timedelta) else value
        if seconds is None or abs(seconds) < 1e10:
            return seconds
    except (TypeError, ValueError):
        pass
    raise InvalidRequest(f"{option}: must be seconds or a datetime")
