"""Record what the prompt cache saved each call, and keep that in the daily totals."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"

COLUMNS = (
    ("sluiceway_attempts", "prompt_cache_saved"),
    ("sluiceway_totals", "cache_write_tokens"),
    ("sluiceway_totals", "prompt_cache_saved"),
)


def upgrade() -> None:
    for table, name in COLUMNS:
        op.add_column(table, sa.Column(name, sa.BigInteger(), server_default="0", nullable=False))


def downgrade() -> None:
    for table, name in COLUMNS:
        op.drop_column(table, name)
