"""Index the transient jobs that still have their texts."""

from alembic import op

from sluiceway.alembic.indexes import add_index

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    to_erase = "is_transient AND request IS NOT NULL"
    add_index("sluiceway_transient", "sluiceway_jobs", "finished_at", to_erase)
    add_index("sluiceway_delivered", "sluiceway_jobs", "delivered_at", to_erase)


def downgrade() -> None:
    op.drop_index("sluiceway_delivered", "sluiceway_jobs")
    op.drop_index("sluiceway_transient", "sluiceway_jobs")
