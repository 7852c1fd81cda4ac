"""A quote: the jobs that a cancel or a retry will take, and the most that they can cost.

The quote is stored with its jobs' ids, so that the action takes those jobs and no others.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from heapq import nlargest
from operator import attrgetter
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from sluiceway.calls.caps import GENEROUS_CAP, largest_cap
from sluiceway.config import Settings
from sluiceway.dashboard import store
from sluiceway.errors import ConfigError, InvalidRequest
from sluiceway.monitoring import stats
from sluiceway.queue import actions, queries
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services
from sluiceway.runs.estimate import estimate_requests
from sluiceway.schemas import Json, Request
from sluiceway.sql.database import Database

Verb = Literal["cancel", "retry"]
Conversation = tuple[str, str | None, str | None]  # An account, a run and an entity.

QUOTE_S = 3600
BYTES_PER_TOKEN = 4


class Quote(BaseModel):
    verb: Verb
    job_ids: list[str]
    most_usd: Decimal | None


class Cost(NamedTuple):
    """What some jobs can cost, and how long they would take. None is unknown."""

    one_call_usd: Decimal | None = None  # The most, if each is answered by its first call.
    most_usd: Decimal | None = None  # The most, if each uses every attempt that its route allows.
    seconds: float | None = None


class _Question(NamedTuple):
    """What a later job's history would repeat of a job that has no answer yet."""

    messages: list[Json]
    answer_bytes: int  # At most.
    exchange_bytes: int


def keep(db: Database, quote: Quote) -> str:
    """Store a quote, and return the name by which its form refers to it."""
    store.add(db, "quote", name := secrets.token_hex(16), quote.model_dump_json(), QUOTE_S)
    return name


def kept(db: Database, verb: Verb, name: str) -> Quote:
    stored = store.get(db, "quote", name)
    if stored and (quote := Quote.model_validate_json(stored)).verb == verb:
        return quote
    raise InvalidRequest("Nothing was done, since this count is over an hour old. Ask again.")


def cost_of(services: Services, job_ids: Sequence[str]) -> Cost:
    """Price each of these jobs as its budgets would hold it."""
    try:
        requests = _at_their_largest(services, job_ids)
        found = estimate_requests(services.settings, len(job_ids), requests, None)
    except (ConfigError, ValidationError):  # A price is unknown, or a later release stored a job.
        return Cost()
    seconds = found.seconds
    if not seconds:  # No limit is set, so go by the last minute's pace.
        traffic = stats.traffic(services.db, services.db.now() - 60)
        calls = sum(each.calls for each in traffic.values())
        seconds = 60 * len(job_ids) / calls if calls else None
    return Cost(found.most_usd, found.most_with_retries_usd, seconds)


def _at_their_largest(services: Services, job_ids: Sequence[str]) -> Iterator[Request]:
    """Yield each job's request, with the most that a worker could add to its messages.

    A worker adds the conversation's history, and an answer that has to be corrected.
    """
    histories = _Histories(services)
    for job in actions.with_requests(services.db, job_ids):
        request = Request.model_validate_json(job.request)
        if not services.settings.route(request.route):  # It would be counted as costing nothing.
            raise ConfigError(f"No route is named {request.route!r}")
        added = histories.largest(request, job.id) if request.entity else []
        if request.json_schema:
            added.append(_answer_of(_longest_answer(request, services.settings)))
        messages = [*request.messages, *added]
        yield request.model_copy(update={"messages": messages}) if added else request


class _Histories:
    """Bounds the history that each of some jobs will be sent with. Give it the jobs oldest first.

    A job's history is its conversation's latest exchanges when it runs. By then these may include
    jobs that have no answer yet: those that are unfinished, and those that are retried before it.
    """

    def __init__(self, services: Services) -> None:
        self._db, self._settings = services.db, services.settings
        self._unanswered: defaultdict[Conversation, dict[str, _Question]] = defaultdict(dict)
        self._has_read: set[Conversation] = set()

    def largest(self, request: Request, job_id: str) -> list[Json]:
        """Return the largest history that this job could have, as messages."""
        unanswered = self._unanswered[request.account, request.run, request.entity]
        unanswered[job_id] = self._question_of(request)
        if not request.history:
            return []
        unanswered |= self._unfinished_in_conversation(request)
        stored = queries.history(self._db, request, self._db.now() + 1)
        exchanges = [stored[at : at + 2] for at in range(0, len(stored), 2)]
        others = (question for other_id, question in unanswered.items() if other_id != job_id)
        for question in nlargest(request.history, others, key=attrgetter("exchange_bytes")):
            exchanges.append([*question.messages, _answer_of(question.answer_bytes)])
        largest = nlargest(request.history, exchanges, key=lambda each: len(to_json(each)))
        return [message for exchange in largest for message in exchange]

    def _unfinished_in_conversation(self, request: Request) -> dict[str, _Question]:
        """Read the unfinished jobs of the request's conversation, unless that has been done."""
        if (conversation := (request.account, request.run, request.entity)) in self._has_read:
            return {}
        self._has_read.add(conversation)
        among = JobFilter(account=request.account, run=request.run, entity=request.entity)
        return {
            job.id: self._question_of(Request.model_validate_json(job.request))
            for job in actions.with_requests(self._db, actions.to_cancel(self._db, among))
        }

    def _question_of(self, request: Request) -> _Question:
        last = [each for each in request.messages if each.get("role") == "user"][-1:]
        answer_bytes = _longest_answer(request, self._settings)
        return _Question(last, answer_bytes, len(to_json(last)) + answer_bytes)


def _answer_of(size: int) -> Json:
    return {"role": "assistant", "content": "x" * size}


def _longest_answer(request: Request, settings: Settings) -> int:
    """The bytes of an answer that fills the largest cap on the request's route."""
    providers = (
        settings.providers[n] for pool in settings.route(request.route) or () for n in pool
    )
    caps = (largest_cap(request, provider) for provider in providers)
    return BYTES_PER_TOKEN * max(caps, default=GENEROUS_CAP)
