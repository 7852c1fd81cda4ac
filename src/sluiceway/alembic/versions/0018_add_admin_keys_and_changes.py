"""Add admin keys, the secrets that keys had before a rotation, and the history of changes."""

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    op.add_column(
        "sluiceway_api_keys",
        sa.Column("admin", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    op.create_table(
        "sluiceway_old_secrets",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("key_id", sa.Text(), nullable=False),
        sa.Column("ends_at", sa.Double(), nullable=False),
    )
    op.create_table(
        "sluiceway_changes",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("via", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("details", sa.Text(), nullable=False),
    )


def downgrade() -> None:
    op.drop_table("sluiceway_changes")
    op.drop_table("sluiceway_old_secrets")
    # Without their flag, admin keys would be able to call models.
    op.execute("DELETE FROM sluiceway_api_keys WHERE admin")
    op.drop_column("sluiceway_api_keys", "admin")
