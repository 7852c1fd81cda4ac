"""Chords that survive an emptied Redis.

Celery counts a chord's finished parts in Redis, and the part that completes the count sends the
body. We record each chord's parts in SQL too. A part that finds the count gone rebuilds it from
the other parts' rows, and Celery then goes on as if nothing had been lost.

Celery's keys for a chord end in `.s` (its size), `.t` (parts added later) and `.c` (the claim to
send the body). We set `.t` to 0 at the start, so its absence shows that the count was lost.
"""

import json
from collections.abc import Iterator
from typing import Any

from celery import states
from celery.app.task import Context
from celery.backends.redis import RedisBackend
from celery.result import AsyncResult, GroupResult, result_from_tuple
from redis.exceptions import LockNotOwnedError

from sluiceway.errors import JobFailed
from sluiceway.queue.services import Services
from sluiceway.tasks import chords

LOCK_S = 30  # How long the other parts wait for a worker that died while it was rebuilding.


class ChordBackend(RedisBackend):  # type: ignore[misc]
    @property
    def services(self) -> Services:
        services: Services = self.app.services.open()
        return services

    def apply_chord(self, header_result_args: Any, body: Any, **options: Any) -> None:
        """Record the chord. Celery calls this before it sends the first part."""
        header = self.app.GroupResult(*header_result_args)
        chords.add(self.services.db, header.id, json.dumps(header.as_tuple()))
        self._mark_as_counted(header.id)
        super().apply_chord(header_result_args, body, **options)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **options: Any) -> None:
        """Count a finished part, and send the body if it was the last."""
        chord_id = request.group
        while chord_id:
            super().on_chord_part_return(request, state, result, **options)
            # Look afterwards: Redis may have been emptied just before the part was counted.
            has_size, is_counted, is_claimed = self._keys(chord_id)
            if is_claimed and not has_size:  # The body was sent, or was failed.
                chords.remove(self.services.db, chord_id)
                # Celery keeps a failed chord's answers and errors, where erasing cannot find them.
                self.client.delete(self.get_key_for_group(chord_id, ".j"))
            if is_counted or is_claimed:
                return
            if not (header := chords.header_of(self.services.db, chord_id)):
                return
            self._rebuild(result_from_tuple(json.loads(header), self.app))

    def _rebuild(self, header: GroupResult) -> None:
        """Count the finished parts again. One worker does it, while the others wait."""
        lock = self.client.lock(self.get_key_for_group(header.id, ".lock"), timeout=LOCK_S)
        try:
            with lock:
                _, is_counted, is_claimed = self._keys(header.id)
                if is_counted or is_claimed:
                    return
                # With no size, Celery only counts. The caller's own part then sends the body.
                self.client.delete(self.get_key_for_group(header.id, ".s"))
                parts = list(_parts(header))
                for index, part in parts:
                    if outcome := self._outcome(part):
                        request = Context(id=part.id, group=header.id, group_index=index)
                        super().on_chord_part_return(request, *outcome)
                    lock.reacquire()
                super().apply_chord((header.id, header.results), None)  # Saves nested groups.
                # `set_chord_size` would also erase the claim, and the body might be sent twice.
                self._set_chord_key(self.get_key_for_group(header.id, ".s"), len(parts))
                self._mark_as_counted(header.id)
        except LockNotOwnedError:  # Redis may have been emptied again, so the count is in doubt.
            self.client.delete(self.get_key_for_group(header.id, ".t"))

    def _outcome(self, part: AsyncResult) -> tuple[str, Any] | None:
        """A part's state and result, or None if it is unfinished.

        The last step of a chain never runs once an earlier step has failed, and fails with it.
        """
        step = part
        while step is not None and not isinstance(step, GroupResult):
            meta = self.get_task_meta(step.id, cache=False)
            is_erased = step is part and isinstance(meta["result"], JobFailed)
            if meta["status"] in states.PROPAGATE_STATES or is_erased:
                return states.FAILURE, meta["result"]
            if meta["status"] == states.SUCCESS:
                return (states.SUCCESS, meta["result"]) if step is part else None
            step = step.parent
        return None

    def _keys(self, chord_id: str) -> list[bool]:
        names = [self.get_key_for_group(chord_id, suffix) for suffix in (".s", ".t", ".c")]
        return [value is not None for value in self.client.mget(names)]

    def _mark_as_counted(self, chord_id: str) -> None:
        self.client.set(self.get_key_for_group(chord_id, ".t"), 0, ex=self.chord_expires, nx=True)


def _parts(group: GroupResult) -> Iterator[tuple[int, AsyncResult]]:
    """Each part, with its position in its own group. Celery knows a part again by the two."""
    for index, member in enumerate(group.results):
        if isinstance(member, GroupResult):
            yield from _parts(member)
        else:
            yield index, member
