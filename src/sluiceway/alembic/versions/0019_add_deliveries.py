"""Mark the jobs whose texts are erased once their result is delivered."""

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    op.add_column("sluiceway_jobs", sa.Column("is_transient", sa.Boolean(), nullable=True))
    op.add_column("sluiceway_jobs", sa.Column("delivered_at", sa.Double(), nullable=True))


def downgrade() -> None:
    op.drop_column("sluiceway_jobs", "delivered_at")
    op.drop_column("sluiceway_jobs", "is_transient")
