"""`--embed`: packing the rows' texts into jobs of many, and giving each row its own vector."""

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from sluiceway.errors import JobFailed
from sluiceway.features import embeddings
from sluiceway.queue.finished import JobResult
from sluiceway.runs.answers import Results
from sluiceway.runs.rows import Entry, Spool, digest
from sluiceway.schemas import Reply, Request, Vectors
from sluiceway.sql.database import Database

EMBEDDING_JOBS_AT_ONCE = 4  # How many are read together. One job's vectors take megabytes.
EMPTY = JobFailed("its text is empty, and an empty text has no vector", "bad_request", job_id="")


def pack(rows: Spool, db: Database | None, most_tokens: float = embeddings.TOKENS_PER_JOB) -> Spool:
    """Return the jobs for rows of one text each, so that a run sends no text twice.

    First come the run's earlier jobs that hold any of the texts, just as they were asked, which
    the runner resumes or replays like any rows. Then come new jobs for the other texts.
    """
    jobs = rows.packed = Spool(rows.layout)
    like = next(iter(rows)).request
    with closing(sqlite3.connect("")) as scratch:

        def take(text: Any) -> bool:
            """Return whether the text was still without a job."""
            return bool(
                scratch.execute("DELETE FROM missing WHERE text = ?", [digest(text)]).rowcount
            )

        scratch.execute("CREATE TABLE missing (text BLOB PRIMARY KEY) WITHOUT ROWID")
        scratch.executemany("REPLACE INTO missing VALUES (?)", ([digest(t)] for t in _texts(rows)))
        for earlier in embeddings.earlier_jobs(db, like, like.replay or like.run) if db else ():
            is_current = earlier.job.live_key or (like.replay and earlier.job.key)
            if is_current and sum(map(take, earlier.held)):
                asked = {"texts": earlier.request.texts, "key": earlier.job.key}
                jobs.add(Entry(0, {}), like.model_copy(update=asked), 1)
        for texts in embeddings.split(filter(take, _texts(rows)), most_tokens):
            jobs.add(Entry(0, {}), embeddings.keyed(like.model_copy(update={"texts": texts})), 1)
    return jobs


def by_row(rows: Spool, results: Results) -> Results:
    """Turn the packed jobs' results into the rows'. Between the two, they are kept on disk."""
    kinds = set()
    with closing(sqlite3.connect("")) as scratch:
        scratch.execute("CREATE TABLE results (text BLOB PRIMARY KEY, result BLOB NOT NULL)")
        for job, outcome in results:
            if isinstance(outcome, Reply) and outcome.embedding:
                kinds.add((outcome.model, outcome.embedding.dimensions))
            for text, result in by_text(job.request, outcome):
                # A text that one job could not embed may be in a later one, or an earlier one.
                verb = "INSERT OR IGNORE" if isinstance(result, JobFailed) else "REPLACE"
                pair = (digest(text), pickle.dumps(result))
                scratch.execute(f"{verb} INTO results VALUES (?, ?)", pair)
        embeddings.check_comparable(kinds)
        for row in rows:
            if text := row.request.texts[0]:
                found = scratch.execute("SELECT result FROM results WHERE text = ?", [digest(text)])
                yield row, pickle.loads(found.fetchone()[0])
            else:
                yield row, EMPTY


def by_text(request: Request, outcome: JobResult) -> Iterator[tuple[Any, JobResult]]:
    """Split an embedding job's result into one for each text."""
    if isinstance(outcome, JobFailed) or not (vectors := outcome.embedding):
        yield from ((text, outcome) for text in request.texts)
        return
    for at, (text, vector) in enumerate(zip(request.texts, vectors.rows(), strict=True)):
        if vector is None:
            yield text, outcome.refusals()[at]
        else:
            own = Vectors(dimensions=vectors.dimensions, float32=vector)
            yield text, outcome.model_copy(update={"embedding": own, "degraded": False})


def _texts(rows: Spool) -> Iterator[Any]:
    """Yield the rows' texts. An empty one goes in no job, since a provider would refuse it."""
    return filter(None, (row.request.texts[0] for row in rows))
