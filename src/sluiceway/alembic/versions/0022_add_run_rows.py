"""Store the input of each run of a file or a frame."""

import sqlalchemy as sa
from alembic import op

revision = "0022"
down_revision = "0021"


def upgrade() -> None:
    op.create_table(
        "sluiceway_run_inputs",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("total_rows", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("began_at", sa.Double(), nullable=False),
        sa.Column("stored_at", sa.Double(), nullable=False),
        sa.Column("completed_at", sa.Double()),
        sa.Column("description", sa.Text()),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "sluiceway_run_rows",
        sa.Column("run", sa.Text(), nullable=False),
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("live_key", sa.Text()),
        sa.Column("content", sa.Text()),
        sa.Column("state", sa.Text()),
        sa.PrimaryKeyConstraint("run", "id"),
    )
    _index("sluiceway_rows_in_order", ["run", "position", "id"], "content IS NOT NULL")
    _index("sluiceway_row_keys", ["live_key"], "live_key IS NOT NULL")
    _index("sluiceway_row_states", ["run", "state"], "state IS NOT NULL")


def downgrade() -> None:
    op.drop_table("sluiceway_run_rows")
    op.drop_table("sluiceway_run_inputs")


def _index(name: str, columns: list[str], where: str) -> None:
    condition = sa.text(where)
    op.create_index(
        name, "sluiceway_run_rows", columns, postgresql_where=condition, sqlite_where=condition
    )
