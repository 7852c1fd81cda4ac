"""Large tables in seconds: SQL copies rows that the real code wrote."""

from itertools import product

from sqlalchemy import Table

from sluiceway.models import attempts, jobs
from sluiceway.money.budgets import OVERALL, TOTAL

from .system import System

DAY_S = 86_400


def fill_line(system: System, total: int) -> None:
    """Copy the jobs that stand in the line, to its back, until about `total` stand there."""
    seeds = system.count("SELECT count(*) FROM sluiceway_jobs WHERE turn IS NOT NULL")
    copies = -(-total // seeds) - 1
    changes = {"id": _copy_of("id"), "turn": f"turn + copy * {seeds}"}
    _copy(system, jobs, "turn IS NOT NULL", copies, changes)
    _come_to_rest(system)


def fill_history(system: System, total: int, days: int, erased: bool = False) -> None:
    """Copy finished jobs and their attempts up to `total`, spread over the days before today."""
    copies = -(-total // system.count("SELECT count(*) FROM sluiceway_attempts")) - 1
    age = f"({DAY_S} + {days * DAY_S}.0 * ({copies} - copy) / {copies})"
    times = {name: f"{name} - {age}" for name in ("created_at", "finished_at")}
    changes = {"account": "'account-' || copy % 20"} | ({"request": "NULL"} if erased else {})
    own = {"id": _copy_of("id"), "live_key": "NULL"}  # A key has one holder.
    _copy(system, jobs, "finished_at IS NOT NULL", copies, changes | own | times)
    _copy(
        system, attempts, "true", copies, changes | {"job_id": _copy_of("job_id")} | _started(age)
    )
    _come_to_rest(system)


def fill_accounts(system: System, finished: int, waiting: int, accounts: int) -> None:
    """Copy jobs among many accounts and 100 runs, with their attempts and their budgets' sums.

    The finished ones are spread over the 30 days up to now, and one in a hundred of them failed.
    Every other run is of a file, and so has its rows stored.
    """
    seeds = system.count("SELECT count(*) FROM sluiceway_attempts")
    copies = finished // seeds - 1
    age = f"({30 * DAY_S}.0 * ({copies} - copy) / {copies})"

    def spread(id_column: str, among: int) -> str:
        return f"abs(hashtext({id_column} || copy) % {among})"

    def names(id_column: str) -> dict[str, str]:
        return {
            id_column: _copy_of(id_column),
            "account": f"'account-' || {spread(id_column, accounts)}",
            "run": f"'run-' || (100 * copy / {copies + 1})",
        }

    def if_failed(value: str, column: str) -> str:
        return f"CASE WHEN {spread('id', 101)} = 0 THEN '{value}' ELSE {column} END"

    times = {name: f"{name} - {age}" for name in ("created_at", "finished_at")}
    ends = {"state": if_failed("failed", "state"), "error": if_failed("server", "error")}
    is_from_file = f"100 * copy / {copies + 1} % 2 = 0"
    keys = dict.fromkeys(("key", "live_key"), f"CASE WHEN {is_from_file} THEN md5(id || copy) END")
    _copy(system, jobs, "finished_at IS NOT NULL", copies, names("id") | times | ends | keys)
    _store_rows(system)
    _copy(system, attempts, "true", copies, names("job_id") | _started(age))
    in_line = system.count("SELECT count(*) FROM sluiceway_jobs WHERE turn IS NOT NULL")
    later = {"id": f"'f' || substr({_copy_of('id')}, 2)", "turn": f"turn + copy * {in_line}"}
    changes = names("id") | later | {"run": "'run-100'"}
    _copy(system, jobs, "turn IS NOT NULL", -(-waiting // in_line) - 1, changes)

    system.sql("DELETE FROM sluiceway_budgets")
    for period, scope in (
        *product(("day", "left(day, 7)"), (f"'{OVERALL}'::text", "'account:' || account")),
        (f"'{TOTAL}'::text", "'run:' || run"),
    ):
        system.sql(
            "INSERT INTO sluiceway_budgets (period, scope, spent) "
            f"SELECT {period}, {scope}, sum(cost) FROM sluiceway_attempts GROUP BY 1, 2"
        )
    _come_to_rest(system)


def fill_people(system: System, users: int, keys: int) -> None:
    """Copy a job for each user to yesterday, and one for a tenth of them to the day before.

    Each user and key also gets counters for today, and each key a budget.
    """
    ((job_id,),) = system.sql("SELECT min(job_id) FROM sluiceway_attempts")
    age = f"(CASE WHEN copy <= {users} THEN 1 ELSE 2 END * {DAY_S})"
    names = {"api_key": f"'key_' || copy % {keys}", "end_user": f"'user-' || copy % {users}"}
    times = {name: f"{name} - {age}" for name in ("created_at", "finished_at")}
    copies = users + users // 10
    _copy(system, jobs, f"id = '{job_id}'", copies, names | {"id": _copy_of("id")} | times)
    changes = names | {"job_id": _copy_of("job_id")} | _started(age)
    _copy(system, attempts, f"job_id = '{job_id}'", copies, changes)
    for prefix, count in (("user:default/user-", users), ("api_key:key_", keys)):
        system.sql(
            "INSERT INTO sluiceway_budgets (period, scope) SELECT period, :prefix || number "
            "FROM sluiceway_budgets, generate_series(0, :count - 1) number WHERE scope = 'overall'",
            prefix=prefix,
            count=count,
        )
    system.sql(
        "INSERT INTO sluiceway_overrides SELECT 'api_key:key_' || number, 'monthly_usd', '50' "
        f"FROM generate_series(0, {keys - 1}) number"
    )
    _come_to_rest(system)


def _store_rows(system: System) -> None:
    """Give each job that has a key its row, as a run of a file does."""
    system.sql(
        "INSERT INTO sluiceway_run_rows (run, id, position, live_key, content) "
        "SELECT run, row_number() OVER (), row_number() OVER (), live_key, repeat('cell ', 40) "
        "FROM sluiceway_jobs WHERE live_key IS NOT NULL"
    )
    system.sql(
        "INSERT INTO sluiceway_run_inputs (name, total_rows, began_at, stored_at) "
        "SELECT run, count(*), 0, 0 FROM sluiceway_run_rows GROUP BY run"
    )


def _started(age: str) -> dict[str, str]:
    return {
        "started_at": f"started_at - {age}",
        "day": f"to_char(to_timestamp(started_at - {age}) AT TIME ZONE 'UTC', 'YYYY-MM-DD')",
    }


def _copy_of(id_column: str) -> str:
    """Ids begin with the time, so a copy's id sorts as an older job's would."""
    return f"lpad(to_hex(copy), 8, '0') || substr({id_column}, 9)"


def _copy(system: System, table: Table, among: str, copies: int, changes: dict[str, str]) -> None:
    columns = "SELECT column_name FROM information_schema.columns WHERE table_name = :table"
    names = {name: f'"{name}"' for (name,) in system.sql(columns, table=table.name)}  # Of any age.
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
