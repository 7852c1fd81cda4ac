"""Finding the first call at which two runs diverge."""

import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from sluiceway.features.replay.difference import difference, text_difference
from sluiceway.features.replay.recorded import Recorded
from sluiceway.schemas import FrozenModel

# What pairs a call with one in the other run, as in a replay: its account and key or, with no key,
# its account, entity, fingerprint and position among identical calls.
Identity = tuple[str | int | None, ...]
Part = Literal["request", "outcome", "missing"]


class Divergence(FrozenModel):
    call: int  # Counted from 1, in order of submission.
    part: Part
    account: str
    entity: str | None
    key: str | None
    job_ids: tuple[str | None, str | None]
    difference: str


class _Call(NamedTuple):
    """A job's summary. The texts are only hashed, so that long runs fit in memory."""

    number: int
    job_id: str
    subject: tuple[str, str | None, str | None]
    content: int


def first_divergence(
    old: Iterable[Recorded], new: Iterable[Recorded], load: Callable[[str], Recorded]
) -> Divergence | None:
    """Compare two runs. Return None if they have the same calls and outcomes, in any order."""
    olds, news = dict(_calls(old)), dict(_calls(new))
    only_old, only_new = _unmatched(olds, news), _unmatched(news, olds)
    if not (unmatched := [*only_old.items(), *only_new.items()]):
        return None
    identity, first = min(unmatched, key=lambda each: each[1].number)

    def counterpart(own: dict[Identity, _Call], others: dict[Identity, _Call]) -> Recorded | None:
        # With no key, an edited request looks like one call dropped and another added.
        edits = (c for i, c in own.items() if i not in others and c.subject == first.subject)
        call = own.get(identity) or next(edits, None)
        return load(call.job_id) if call else None

    return _describe(first, counterpart(only_old, news), counterpart(only_new, olds))


def _unmatched(own: dict[Identity, _Call], others: dict[Identity, _Call]) -> dict[Identity, _Call]:
    return {
        identity: call
        for identity, call in own.items()
        if identity not in others or others[identity].content != call.content
    }


def _calls(jobs: Iterable[Recorded]) -> Iterator[tuple[Identity, _Call]]:
    seen = Counter[Identity]()
    for number, job in enumerate(jobs, 1):
        identity: Identity = (job.account, job.key)
        if not job.key:
            seen[same := (job.account, job.entity, job.fingerprint)] += 1
            identity = (*same, seen[same])
        subject = (job.account, job.entity, job.key)
        yield identity, _Call(number, job.id, subject, hash((job.fingerprint, *_outcome(job))))


def _describe(call: _Call, old: Recorded | None, new: Recorded | None) -> Divergence:
    part: Part
    if old is None or new is None:
        part, changes = "missing", f"Only the {'first' if old else 'second'} run made this call."
    elif old.request and new.request and old.fingerprint != new.fingerprint:
        part, changes = "request", difference(old.request, new.request)
    else:
        part, changes = "outcome", text_difference(_outcome(old), _outcome(new))
    account, entity, key = call.subject
    return Divergence(
        call=call.number,
        part=part,
        account=account,
        entity=entity,
        key=key,
        job_ids=(old.id if old else None, new.id if new else None),
        difference=changes,
    )


def _outcome(job: Recorded) -> list[str]:
    """Describe an outcome for comparison, without source, time and cost, which a replay changes."""
    if job.error:
        return [f"failed: {job.error.kind}"]
    if (reply := job.reply) is None:
        return ["no outcome: it has not ended, or was erased"]
    # Providers make up a new id for each tool call.
    calls = [json.dumps(each.get("function", each), sort_keys=True) for each in reply.tool_calls]
    return [
        *(f"text: {line}" for line in reply.text.split("\n")),
        *(f"tool call: {each}" for each in calls),
        *(
            [f"vectors: CRC-32 {zlib.crc32(reply.embedding.float32):08x}"]
            if reply.embedding
            else ()
        ),
        f"finish_reason: {reply.finish_reason}",
        f"degraded: {reply.cause if reply.degraded else 'no'}",
    ]
