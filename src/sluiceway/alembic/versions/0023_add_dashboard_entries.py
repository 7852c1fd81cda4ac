"""Add what the dashboard remembers between requests: quotes, actions' results and sign-outs."""

import sqlalchemy as sa
from alembic import op

revision = "0023"
down_revision = "0022"


def upgrade() -> None:
    op.create_table(
        "sluiceway_dashboard_entries",
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("value", sa.Text(), nullable=False),
        sa.Column("ends_at", sa.Double(), nullable=False),
    )


def downgrade() -> None:
    op.drop_table("sluiceway_dashboard_entries")
