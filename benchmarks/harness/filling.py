"""Large tables in seconds: SQL copies rows that the real code wrote."""

from sqlalchemy import Table

from sluiceway.models import attempts, jobs

from .system import System

DAY_S = 86_400


def fill_line(system: System, total: int) -> None:
    """Copy the jobs that stand in the line, to its back, until about `total` stand there."""
    seeds = system.count("SELECT count(*) FROM sluiceway_jobs WHERE turn IS NOT NULL")
    copies = -(-total // seeds) - 1
    changes = {"id": _copy_of("id"), "turn": f"turn + copy * {seeds}"}
    _copy(system, jobs, "turn IS NOT NULL", copies, changes)
    _come_to_rest(system)


def fill_history(system: System, total: int, days: int) -> None:
    """Copy finished jobs and their attempts up to `total`, spread over the days before today."""
    copies = -(-total // system.count("SELECT count(*) FROM sluiceway_attempts")) - 1
    age = f"({DAY_S} + {days * DAY_S}.0 * ({copies} - copy) / {copies})"
    times = {name: f"{name} - {age}" for name in ("created_at", "finished_at")}
    _copy(system, jobs, "finished_at IS NOT NULL", copies, {"id": _copy_of("id")} | times)
    changes = {
        "job_id": _copy_of("job_id"),
        "started_at": f"started_at - {age}",
        "day": f"to_char(to_timestamp(started_at - {age}) AT TIME ZONE 'UTC', 'YYYY-MM-DD')",
        "account": "'account-' || copy % 20",
    }
    _copy(system, attempts, "true", copies, changes)
    _come_to_rest(system)


def _copy_of(id_column: str) -> str:
    """Ids begin with the time, so a copy's id sorts as an older job's would."""
    return f"lpad(to_hex(copy), 8, '0') || substr({id_column}, 9)"


def _copy(system: System, table: Table, among: str, copies: int, changes: dict[str, str]) -> None:
    names = {column.name: f'"{column.name}"' for column in table.columns}
    system.sql(
        f"WITH seed AS MATERIALIZED (SELECT * FROM {table.name} WHERE {among}) "
        f"INSERT INTO {table.name} ({', '.join(names.values())}) "
        f"SELECT {', '.join((names | changes).values())} FROM generate_series(1, {copies}) copy, "
        "LATERAL (SELECT * FROM seed WHERE copy > 0 OFFSET 0) seed"  # One copy after another.
    )


def _come_to_rest(system: System) -> None:
    """Or PostgreSQL would catch up on the filling during the measurement."""
    system.sql("VACUUM ANALYZE")
    system.sql("CHECKPOINT")
