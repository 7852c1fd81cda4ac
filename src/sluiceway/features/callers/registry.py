"""Whether each HTTP job's caller is still there, kept in Redis for all servers and workers.

Identical requests have one digest, and a sorted set of their jobs. A job's score is the number of
the server that has its caller. Once the caller has gone, it is minus the time until which a repeat
may join the job. A job leaves the set when its caller has been given the outcome.

A server that is killed records nothing, and SDKs send again within a second, which is too soon for
a heartbeat to be missed. So each server subscribes to a channel of its own, and is lost as soon as
that channel has no subscriber.

A job that is not in the registry runs as any other does, so an emptied Redis loses no answer.
"""

from typing import Literal, NamedTuple

from sluiceway.models import jobs
from sluiceway.queue import edits
from sluiceway.queue.services import Services
from sluiceway.redis.client import Command, Script

REPEAT_S = 60  # How long after its caller has gone, or its failure, a job answers a repeat.
LOST_SERVERS = "sluiceway:lost_servers"

_JOIN = Script(__package__, "servers", "join")
_LEAVE = Script(__package__, "servers", "leave")
_AWAITED = Script(__package__, "servers", "awaited")


class HttpJob(NamedTuple):
    digest: str
    id: str


def channel(server: int) -> str:
    return f"sluiceway:server:{server}"


class Registry:
    def __init__(self, services: Services) -> None:
        self._db, self._redis = services.db, services.redis

    async def join(self, new: HttpJob, server: int) -> HttpJob:
        """Return an earlier job that may answer this request, or else the new one."""
        job_id = await self._redis.call(self._running(_JOIN, new, server, new.id))
        return HttpJob(new.digest, job_id.decode())

    async def leave(self, job: HttpJob, server: int, joinable_until: float) -> None:
        await self._redis.call(self._running(_LEAVE, job, server, job.id, joinable_until))

    async def caller(self, job: HttpJob) -> Literal["present", "unknown"] | float:
        """Whether the job's caller is there. If it has gone, until when a repeat may join."""
        answer = await self._redis.call(self._running(_AWAITED, job, job.id, REPEAT_S))
        if answer == b"present":
            return "present"
        return "unknown" if answer == b"unknown" else float(answer)

    def remove(self, job: HttpJob) -> None:
        """Let no repeat find this job or an earlier failure."""
        self._redis.send(("DEL", _failed_key(job)))
        self._redis.send(("ZREM", _jobs_key(job), job.id))

    async def keep_failure(self, job: HttpJob) -> None:
        """Let any number of repeats find this failed job."""
        self._redis.send(("ZREM", _jobs_key(job), job.id))
        await self._redis.call(("SET", _failed_key(job), job.id, "EX", REPEAT_S))

    def wake(self, job_ids: list[str]) -> None:
        """Wake those of these jobs that sleep for a caller. Each has the place of its arrival."""
        edits.make_due(self._db, jobs.c.id.in_(job_ids) & (jobs.c.waiting_for == "caller"))

    def _running(self, script: Script, job: HttpJob, *arguments: str | float) -> Command:
        keys = [_jobs_key(job), _failed_key(job), LOST_SERVERS]
        return script(keys, self._db.now(), *arguments)


def _jobs_key(job: HttpJob) -> str:
    return f"sluiceway:callers:{job.digest}"


def _failed_key(job: HttpJob) -> str:
    return f"sluiceway:failed_request:{job.digest}"
