"""Celery's results, under the keys and in the form that its Redis backend uses."""

import math
from datetime import UTC, datetime

from pydantic_core import from_json, to_json

from sluiceway.config.sections import ResultsSettings
from sluiceway.errors import JobFailed
from sluiceway.redis.client import RESULTS_KEY, Command, Script
from sluiceway.schemas import Json, Reply, Vectors

MAX_VECTOR_BYTES = 32_768  # Packed. Our own readers get more than this from SQL.

_SET_RESULT = Script(__package__, "results", "set_result")


def result_key(job_id: str) -> str:
    return f"celery-task-meta-{job_id}"


def copies_key(job_id: str) -> str:
    """The set of the other tasks whose results repeat this job's, so that erasing finds them."""
    return f"sluiceway:copies:{job_id}"


def encode(job_id: str, result: Reply | Json | JobFailed, is_transient: bool = False) -> bytes:
    meta: Json = {"status": "SUCCESS", "result": result}
    if isinstance(result, JobFailed):
        error = {"exc_type": "JobFailed", "exc_module": JobFailed.__module__}
        meta = {"status": state_of(result), "result": error | {"exc_message": result.args}}
    rest: Json = {
        "task_id": job_id,
        "traceback": None,
        "children": [],
        "date_done": datetime.now(UTC),
    }
    return to_json(meta | rest | ({"is_transient": True} if is_transient else {}))


def decode(encoded: bytes) -> Reply | JobFailed:
    meta = from_json(encoded)
    if meta["status"] == "SUCCESS":
        if "vectors" in (result := meta["result"]):
            result["embedding"] = Vectors.of(result["vectors"], result["refused"])
        return Reply.model_validate(result)
    return JobFailed(*meta["result"]["exc_message"])


def is_final(encoded: bytes) -> bool:
    """Whether a reader may take this result. The host's may say STARTED, or be a pickle.

    A transient job's result is here only for other apps. Our own readers take it from SQL.
    """
    try:
        meta = from_json(encoded)
        return meta["status"] in ("SUCCESS", "FAILURE", "REVOKED") and "is_transient" not in meta
    except (ValueError, KeyError, TypeError):
        return False


def state_of(error: JobFailed) -> str:
    return "REVOKED" if error.kind == "cancelled" else "FAILURE"


def storing(
    job_id: str,
    result: Reply | Json | JobFailed,
    limits: ResultsSettings,
    has_row: bool = True,
    has_canvas: bool = False,
    is_transient: bool = False,
) -> Command:
    """Build the command that stores a result and wakes those who wait for it.

    A result with no row in SQL is never trimmed, and stays for its whole ttl.

    A job with a canvas may be another app's, which can read only Redis. So its vectors go there if
    they fit, although as JSON they take five times the room. No other transient result goes there.
    """
    if is_transient and not has_canvas:
        return _announce_result_in_sql(job_id)
    if isinstance(result, Reply) and result.embedding:
        if len(result.embedding.float32) > (
            limits.max_bytes / 5 if has_canvas else MAX_VECTOR_BYTES
        ):
            return _announce_result_in_sql(job_id)
        result = result.as_result()
    key, encoded = result_key(job_id), encode(job_id, result, is_transient)
    if has_row and len(encoded) > limits.max_bytes:
        return _announce_result_in_sql(job_id)
    max_bytes = limits.max_bytes if has_row else ""
    return _SET_RESULT([key, RESULTS_KEY], encoded, math.ceil(limits.ttl), max_bytes)


def _announce_result_in_sql(job_id: str) -> Command:
    """Announce a state that is not final, which sends our own readers to SQL."""
    state = {"status": "STARTED", "result": None, "task_id": job_id}
    return ("PUBLISH", result_key(job_id), to_json(state))
