"""Whether `sluiceway run` copes with long files, and how soon `local()` answers."""

import csv
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.meters import MB, memory_mb
from benchmarks.harness.ours import COMMAND, Sluiceway, embedder_at
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import prompts

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def dry_run(bench: Bench) -> Iterator[Row]:
    """`run --dry-run` on a CSV file of keys and prompts, timed from start to exit. Its resident
    memory is read 10 times a second."""
    short, long = bench.size((50_000, 500_000), (50, 500))
    base = f"{short:,} rows"
    with bench.system(OURS, {}, rpm=1200) as system:
        few, many = (_run(system, rows, "--dry-run") for rows in (short, long))
        if system.sim.totals.calls or system.jobs_where("true"):
            raise RuntimeError("A dry run submitted jobs")
    seconds, memory = ({OURS: many[name], base: few[name]} for name in ("seconds", "all"))
    yield Row(f"Time for {long:,} rows", seconds, "s", Target("under", 40))
    yield Row("That time beside a tenth of the rows", seconds, "s", Target("at most", 12, base))
    yield Row("Peak memory", memory, "MB", Target("under", 300))


def run_memory(bench: Bench) -> Iterator[Row]:
    """A real `run`, with its embedded worker and Redis, on PostgreSQL and an instant provider. The
    resident memory of the command and all its children is read 10 times a second. Five times the
    rows may take a tenth more, which allows for noise."""
    short, long = bench.size((3000, 15_000), (10, 50))
    base = f"{short:,} rows"

    def measure(rows: int) -> Figures:
        with bench.system(OURS, {}, redis_url=None) as system:
            figures = _run(system, rows, "-o", "answers.jsonl")
            written = len((system.folder / "answers.jsonl").read_bytes().splitlines())
            if not written == system.sim.totals.billed_calls == rows:
                raise RuntimeError(f"Of {rows} rows, not each had one call and one answer")
            return figures

    few, many = measure(short), measure(long)
    whole, own = ({OURS: many[name], base: few[name]} for name in ("all", "own"))
    yield Row(f"Peak memory for {long:,} rows", whole, "MB", Target("at most", 1.1, base))
    yield Row("Of that, the command's own process", own, "MB")


def parquet_memory(bench: Bench) -> Iterator[Row]:
    """`run` from Parquet to Parquet, as in `run_memory`, and `--dry-run` on far longer files. Each
    row carries 1 KB of text that does not compress, and each file is one row group. Ten times the
    rows may take a tenth more."""

    def measure(rows: int, *options: str) -> float:
        with bench.system(OURS, {}, redis_url=None, cache={"enabled": False}) as system:
            table = {
                "id": range(rows),
                "prompt": list(prompts(rows)),
                "notes": [os.urandom(500).hex() for _ in range(rows)],
            }
            pq.write_table(pa.table(table), system.folder / "requests.parquet", row_group_size=rows)
            figures = _measure(system, "requests.parquet", *options)
            if "-o" in options:
                written = pq.read_metadata(system.folder / "answers.parquet").num_rows
                if not written == system.sim.totals.billed_calls == rows:
                    raise RuntimeError(f"Of {rows} rows, not each had one call and one answer")
            return figures["all"]

    for label, short, options in (
        ("a run of", bench.size(1000, 5), ("-o", "answers.parquet")),
        ("checking", bench.size(8000, 50), ("--dry-run",)),
    ):
        base = f"{short:,} rows"
        peaks = {base: measure(short, *options), OURS: measure(10 * short, *options)}
        yield Row(
            f"Peak memory for {label} {10 * short:,} rows",
            peaks,
            "MB",
            Target("at most", 1.1, base),
        )


def embed_memory(bench: Bench) -> Iterator[Row]:
    """`run --embed` from Parquet to Parquet with 1,536 dimensions and its default concurrency, as
    in `run_memory`. Ten times the rows may take a tenth more."""
    short = bench.size(10_000, 30)
    base = f"{short:,} rows"

    def measure(rows: int) -> Figures:
        with bench.system(OURS, {}) as system:
            system.configure(redis_url=None, providers={"vectors": embedder_at(system.sim)})
            table = pa.table({"id": range(rows), "text": prompts(rows)})
            pq.write_table(table, system.folder / "texts.parquet")
            figures = _measure(system, "texts.parquet", "--embed", "text", "-o", "vectors.parquet")
            batches = pq.ParquetFile(system.folder / "vectors.parquet").iter_batches(1000)
            if sum(len(each["vector"].flatten()) for each in batches) != rows * 1536:
                raise RuntimeError(f"Of {rows} rows, not each has its vector")
            return figures

    few, many = measure(short), measure(10 * short)
    whole, own = ({OURS: many[name], base: few[name]} for name in ("all", "own"))
    yield Row(f"Peak memory for {10 * short:,} rows", whole, "MB", Target("at most", 1.1, base))
    yield Row("Of that, the command's own process", own, "MB")
    yield Row("Time", {OURS: many["seconds"], base: few["seconds"]}, "s")


def folder_memory(bench: Bench) -> Iterator[Row]:
    """`run` on a folder of images of 50 KB that do not compress, as in `run_memory`. Ten times the
    images may take a tenth more."""
    short = bench.size(500, 5)
    base = f"{short:,} images"

    def measure(images: int) -> Figures:
        with bench.system(OURS, {}, redis_url=None) as system:
            (folder := system.folder / "photos").mkdir()
            for number in range(images):
                (folder / f"{number}.png").write_bytes(PNG_SIGNATURE + os.urandom(50_000))
            options = ("--prompt", "Describe this photo.", "-o", "answers.jsonl")
            figures = _measure(system, "photos", *options, key_column="path")
            written = len((system.folder / "answers.jsonl").read_bytes().splitlines())
            if not written == system.sim.totals.billed_calls == images:
                raise RuntimeError(f"Of {images} images, not each had one call and one answer")
            return figures

    few, many = measure(short), measure(10 * short)
    whole, own = ({OURS: many[name], base: few[name]} for name in ("all", "own"))
    yield Row(f"Peak memory for {10 * short:,} images", whole, "MB", Target("at most", 1.1, base))
    yield Row("Of that, the command's own process", own, "MB")
    yield Row("Time", {OURS: many["seconds"], base: few["seconds"]}, "s")


def local_start(bench: Bench) -> Iterator[Row]:
    """From starting Python to the first answer of `sluiceway.local()`, on SQLite and an instant
    provider. One start before those that are timed warms the caches and creates the database."""
    script = (
        "import sluiceway, sys; client = sluiceway.local(); "
        "print(client.submit(sys.argv[1]).result(60).source, flush=True)"
    )

    def measure() -> Figures:
        command, started = [sys.executable, "-c", script, *prompts(1)], time.perf_counter()
        with subprocess.Popen(
            command, cwd=system.folder, env=environment, stdout=subprocess.PIPE
        ) as process:
            source, seconds = process.stdout.readline().strip(), time.perf_counter() - started
        if source != b"provider":
            raise RuntimeError("local() gave no answer")
        return {OURS: seconds}

    with bench.system(OURS, {}, redis_url=None, database_url=None) as system:
        environment = system.environment | {"PYTHONDONTWRITEBYTECODE": ""}
        measure()
        yield Row("First answer, median", bench.medians(measure), "s", Target("under", 5))


def _run(system: Sluiceway, rows: int, *options: str) -> Figures:
    with (system.folder / "requests.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "prompt"])
        writer.writerows([number, *prompts(1)] for number in range(rows))
    return _measure(system, "requests.csv", *options)


def _measure(system: Sluiceway, file: str, *options: str, key_column: str = "id") -> Figures:
    log, started, whole, own = system.folder / "run.log", time.perf_counter(), 0.0, 0.0
    with log.open("wb") as output:
        process = psutil.Popen(
            [*COMMAND, "run", file, "--key-column", key_column, *options],
            cwd=system.folder,
            env=system.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        # The kernel's own peak would not do: a child starts with that of its parent.
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                whole = max(whole, memory_mb(process.pid))
                own = max(own, process.memory_info().rss / MB)
            time.sleep(0.1)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    if process.returncode:
        raise RuntimeError(f"run ended with {process.returncode}: {log.read_text()[-1000:]}")
    return {"seconds": time.perf_counter() - started, "all": whole, "own": own}
