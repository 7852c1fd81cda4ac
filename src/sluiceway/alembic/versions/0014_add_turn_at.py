"""Let a job wait beside the jobs that share its prompt's prefix."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.add_column("sluiceway_jobs", sa.Column("turn_at", sa.Double(), nullable=True))


def downgrade() -> None:
    op.drop_column("sluiceway_jobs", "turn_at")
