"""A run's results so far, read from the database alone."""

from collections.abc import Iterator

from sluiceway.errors import InvalidRequest
from sluiceway.features.embeddings import KEY_PREFIX
from sluiceway.queue import finished, queries
from sluiceway.queue.finished import JobResult
from sluiceway.runs import store
from sluiceway.runs.embedding import by_text
from sluiceway.runs.rows import MADE_UP_KEY, SAMPLE_MARK, Layout, Row
from sluiceway.schemas import Request
from sluiceway.sql.database import Database


class StoredResults:
    """The ended jobs in the order of submission. The input's other columns were never stored."""

    def __init__(self, db: Database, run: str) -> None:
        if not queries.run_exists(db, run):
            raise InvalidRequest(f"No run named {run!r} is in this database")
        self._db, self._run = db, run
        has_samples = store.has_key_containing(db, run, SAMPLE_MARK)
        embeds = store.only_embeds(db, run, KEY_PREFIX)
        self.layout = Layout(
            shows_request=True, has_samples=has_samples, embeds=embeds, has_vectors=embeds
        )
        self.ended = self.unfinished = 0

    def __iter__(self) -> Iterator[tuple[Row, JobResult]]:
        for page in store.current_jobs(self._db, self._run, 4 if self.layout.embeds else 100):
            for job in page:
                if job.finished_at is None:
                    self.unfinished += 1
                    continue
                request, outcome = Request.model_validate_json(job.request), finished.result_of(job)
                self.layout.add_data_fields(request)
                key, sample = _own_key(job.key)
                for asked, result in self._rows_of(request, outcome):
                    self.ended += 1
                    yield Row(self.ended, key, asked, sample=sample), result

    def _rows_of(self, request: Request, outcome: JobResult) -> Iterator[tuple[Request, JobResult]]:
        if not self.layout.embeds:
            yield request, outcome
            return
        for text, result in by_text(request, outcome):
            yield request.model_copy(update={"texts": [text]}), result


def _own_key(job_key: str | None) -> tuple[str | None, int]:
    """The key that the row had in its file, and which sample of it this is."""
    key, mark, sample = (job_key or "").rpartition(SAMPLE_MARK)
    if not (mark and sample.isdecimal()):
        key, sample = job_key or "", "1"
    return None if MADE_UP_KEY.fullmatch(key) else key or None, int(sample)
