"""The schema: its migrations, and what happens without them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy
from alembic.script import ScriptDirectory

from sluiceway import ConfigError
from sluiceway.models import REVISION, VERSION_TABLE, metadata
from tests.support import ROOT
from tests.support.stack import Stack
from tests.support.waiting import wait_until

MIGRATIONS = Path("src/sluiceway/alembic")


@pytest.fixture
def bare(tmp_path, redis_server, database_url):
    with Stack(tmp_path, redis_server.url, database_url) as stack:
        yield stack


def exit_code(process):
    wait_until(lambda: process.exit_code is not None, 60)
    return process.exit_code


def schema(url):
    """Alembic compares neither constraints nor an index's condition, so the database is asked."""
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    found = sqlalchemy.inspect(engine)
    return {
        table: (
            [
                (c["name"], str(c["type"]), c["nullable"], c["default"])
                for c in found.get_columns(table)
            ],
            found.get_pk_constraint(table)["constrained_columns"],
            sorted((c["name"], c["sqltext"]) for c in found.get_check_constraints(table)),
            sorted(map(_index, found.get_indexes(table))),
        )
        for table in metadata.tables
    }


def _index(index):
    conditions = [str(each) for each in index.get("dialect_options", {}).values()]
    return index["name"], index["column_names"], bool(index["unique"]), conditions


def test_revision_is_the_head():
    assert ScriptDirectory(ROOT / MIGRATIONS).get_heads() == [REVISION]


@pytest.mark.on_both_databases
def test_the_migrations_build_what_the_models_say(stack):
    migrated = schema(stack.database_url)
    engine = sqlalchemy.create_engine(stack.database_url, poolclass=sqlalchemy.NullPool)

    metadata.drop_all(engine)
    metadata.create_all(engine)

    assert migrated == schema(stack.database_url)


@pytest.mark.on_both_databases
def test_several_migrate_at_once(bare):
    processes = [bare.spawn("migrate") for _ in range(5)]

    assert [exit_code(each) for each in processes] == [0] * 5, bare.logs
    assert bare.sql(f"SELECT * FROM {VERSION_TABLE}") == [(REVISION,)]


@pytest.mark.parametrize("found", [None, "0000"])
def test_a_missing_or_old_schema_is_refused_with_what_to_do(bare, found):
    if found:
        bare.migrate()
        bare.sql(f"UPDATE {VERSION_TABLE} SET version_num = :found", found=found)

    worker = bare.spawn("worker")

    assert exit_code(worker) == 2
    assert "sluiceway migrate" in worker.log
    assert "Traceback" not in worker.log
    with pytest.raises(ConfigError, match="sluiceway migrate"):
        bare.client.submit("Hello")


def test_a_newer_schema_is_accepted_so_that_a_deploy_can_migrate_first(stack):
    stack.sql(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")

    assert stack.start().submit("Hello").result(30).attempts == 1


@pytest.mark.slow
@pytest.mark.on_both_databases
def test_alembic_runs_in_a_checkout_and_leaves_a_hosts_history_alone(bare):
    shutil.copy(ROOT / "pyproject.toml", bare.folder)
    shutil.copytree(ROOT / MIGRATIONS, bare.folder / MIGRATIONS)
    bare.sql("CREATE TABLE users (id integer)")
    bare.sql("CREATE TABLE alembic_version AS SELECT 'the_hosts' AS version_num")

    def alembic(*arguments):
        subprocess.run([sys.executable, "-m", "alembic", *arguments], cwd=bare.folder, check=True)

    alembic("upgrade", "head")
    bare.sql("ALTER TABLE sluiceway_jobs DROP COLUMN error_message")
    alembic("revision", "--autogenerate", "-m", "put it back")

    (new,) = (bare.folder / MIGRATIONS / "versions").glob(f"{int(REVISION) + 1:04}_*.py")
    operations = [line for line in new.read_text().splitlines() if "op." in line]
    assert "add_column" in "".join(operations)
    assert all("error_message" in line or "batch_alter_table" in line for line in operations)
    assert bare.sql("SELECT * FROM alembic_version") == [("the_hosts",)]
