"""A run's results so far, read from the database alone."""

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing

from sluiceway.errors import InvalidRequest
from sluiceway.features.embeddings import KEY_PREFIX
from sluiceway.queue import finished, queries, run_rows
from sluiceway.queue.edits import Among
from sluiceway.queue.finished import JobResult
from sluiceway.queue.queries import HAS_ROW, JobRow
from sluiceway.queue.run_rows import StoredRow, StoredRun
from sluiceway.runs import store
from sluiceway.runs.embedding import EMBEDDING_JOBS_AT_ONCE, EMPTY, by_text
from sluiceway.runs.matching import own_hash
from sluiceway.runs.rows import MADE_UP_KEY, SAMPLE_MARK, Layout, Row
from sluiceway.runs.stored_cells import from_stored
from sluiceway.schemas import Request
from sluiceway.sql.database import Database

JOBS_AT_ONCE = 100

Answered = Iterator[tuple[Row, JobResult]]


class StoredResults:
    """One result for each row that has ended, in the input's order and with the input's cells.

    After them come the run's jobs that have no stored row, in the order of submission: those that
    a program submitted under the run's name, and those of an earlier release.
    """

    def __init__(self, db: Database, run: str) -> None:
        if not queries.run_exists(db, run):
            raise InvalidRequest(f"No run named {run!r} is in this database")
        self._db, self._run = db, run
        embeds = store.only_embeds(db, run, KEY_PREFIX)
        self.layout = Layout(shows_request=True, embeds=embeds, has_vectors=embeds, unit="row")
        self.ended = self.unfinished = 0
        self._stored = run_rows.find(db, run)
        if self._stored and is_embedding_run(self._stored) != embeds:
            self._stored = None  # No one table holds both a run's vectors and its answers.
        self._rowless = [~HAS_ROW] if self._stored else []
        if self._stored:
            self._describe(self._stored)
        self.layout.has_samples |= store.has_key_containing(db, run, SAMPLE_MARK)

    def __iter__(self) -> Answered:
        for row, outcome in self._results():
            self.ended += 1
            self.layout.add_data_fields(row.request)
            yield row._replace(line=self.ended), outcome

    def _describe(self, run: StoredRun) -> None:
        layout, given = self.layout, run.description
        layout.columns, layout.request_fields = given.columns, set(given.request_fields)
        layout.delimiter, layout.prefix = given.delimiter, given.prefix
        layout.renames_input = True  # The run is paid for, so it is too late to refuse a column.
        layout.has_samples = "samples" in given.recipes[-1].options
        has_others = store.has_current_job(self._db, self._run, *self._rowless)
        layout.shows_request = given.shows_request or has_others

    def _results(self) -> Answered:
        if self._stored:
            self.unfinished += store.figures(self._db, [self._run])[self._run].unsubmitted
            yield from self._vectors() if self.layout.embeds else self._answers()
        for job in self._jobs(*self._rowless):
            if job.finished_at is None:
                self.unfinished += 1
                continue
            key, sample = _own_key(job.key)
            for asked, result in self._parts(job):
                yield Row(0, key, asked, sample=sample, cost=job.cost), result

    def _answers(self) -> Answered:
        for page in run_rows.pages(self._db, self._run):
            jobs = store.key_holders_with_texts(self._db, (row.live_key for row in page))
            for row in page:
                if (job := jobs.get(row.live_key)) and job.finished_at:
                    for asked, result in self._parts(job):
                        yield self._row(row, asked)._replace(cost=job.cost), result
                elif job:
                    self.unfinished += 1

    def _vectors(self) -> Answered:
        """Give each row its text's vector. Many rows share a job, so the vectors wait on disk."""
        with closing(sqlite3.connect("")) as scratch:
            scratch.execute("CREATE TABLE texts (name TEXT PRIMARY KEY, result BLOB NOT NULL)")
            for job in self._jobs(HAS_ROW):
                for asked, result in self._parts(job) if job.finished_at else ():
                    pair = (job.live_key + own_hash(asked), pickle.dumps((asked, result)))
                    scratch.execute("REPLACE INTO texts VALUES (?, ?)", pair)
            query = "SELECT result FROM texts WHERE name = ?"
            for row in (row for page in run_rows.pages(self._db, self._run) for row in page):
                name = row.live_key + row.content.own
                if row.state == "failed":
                    yield self._row(row, Request(messages=[], texts=[""])), EMPTY
                elif found := scratch.execute(query, [name]).fetchone():
                    asked, result = pickle.loads(found[0])
                    yield self._row(row, asked), result
                else:
                    self.unfinished += 1

    def _jobs(self, *among: Among) -> Iterator[JobRow]:
        size = EMBEDDING_JOBS_AT_ONCE if self.layout.embeds else JOBS_AT_ONCE
        for page in store.current_jobs(self._db, self._run, size, *among):
            yield from page

    def _parts(self, job: JobRow) -> Iterator[tuple[Request, JobResult]]:
        """Yield a finished job's request and result, or those of each text that it embeds."""
        request, outcome = Request.model_validate_json(job.request), finished.result_of(job)
        if not self.layout.embeds:
            yield request, outcome
            return
        for text, result in by_text(request, outcome):
            yield request.model_copy(update={"texts": [text]}), result

    def _row(self, row: StoredRow, request: Request) -> Row:
        content = row.content
        cells = [from_stored(content.cells.get(name)) for name in self.layout.columns]
        return Row(0, content.key, request, cells, sample=content.sample)


def is_embedding_run(run: StoredRun) -> bool:
    return "embed" in run.description.recipes[-1].options


def _own_key(job_key: str | None) -> tuple[str | None, int]:
    """The key that the row had in its file, and which sample of it this is."""
    key, mark, sample = (job_key or "").rpartition(SAMPLE_MARK)
    if not (mark and sample.isdecimal()):
        key, sample = job_key or "", "1"
    return None if MADE_UP_KEY.fullmatch(key) else key or None, int(sample)
