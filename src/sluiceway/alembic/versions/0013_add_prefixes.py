"""Store the prefixes that long requests share."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("sluiceway_jobs", sa.Column("request_size", sa.Integer(), nullable=True))
    op.create_table(
        "sluiceway_prefixes",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("parent", sa.Text(), nullable=True),
        sa.Column("text", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_index("sluiceway_prefix_children", "sluiceway_prefixes", ["parent"])
    op.create_table(
        "sluiceway_prefix_uses",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("is_call", sa.Boolean(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "is_call", "name"),
    )
    op.create_index("sluiceway_prefix_users", "sluiceway_prefix_uses", ["name"])


def downgrade() -> None:
    op.drop_table("sluiceway_prefix_uses")
    op.drop_table("sluiceway_prefixes")
    op.drop_column("sluiceway_jobs", "request_size")
