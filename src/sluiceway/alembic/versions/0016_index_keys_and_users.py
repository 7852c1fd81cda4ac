"""Index jobs and attempts by API key and end user, and the budgets that belong to neither."""

from alembic import op

from sluiceway.alembic.indexes import add_index

revision = "0016"
down_revision = "0015"

SHARED = "substr(scope, 1, 4) IN ('over', 'acco', 'run:')"
INDEXES = (
    ("sluiceway_api_key_jobs", "sluiceway_jobs", "api_key, created_at", "api_key <> ''"),
    ("sluiceway_user_jobs", "sluiceway_jobs", "end_user, created_at", "end_user <> ''"),
    ("sluiceway_api_key_ledgers", "sluiceway_attempts", "api_key, started_at", "api_key <> ''"),
    ("sluiceway_user_ledgers", "sluiceway_attempts", "end_user, started_at", "end_user <> ''"),
    ("sluiceway_shared_budgets", "sluiceway_budgets", "period", SHARED),
)


def upgrade() -> None:
    for index in INDEXES:
        add_index(*index)


def downgrade() -> None:
    for name, table, *_ in INDEXES:
        op.drop_index(name, table)
