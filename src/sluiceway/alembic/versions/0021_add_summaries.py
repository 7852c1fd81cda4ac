"""Add the ledger's daily summaries, and index the failed jobs by their end."""

import sqlalchemy as sa
from alembic import op

from sluiceway.alembic.indexes import add_index

revision = "0021"
down_revision = "0020"

NAMES = ("day", "account", "run", "provider", "model", "prompt_version", "api_key", "end_user")
SUMS = (
    *("calls", "input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"),
    *("cost", "uncertain", "batched_calls", "batch_saved"),
    *("cache_write_tokens", "prompt_cache_saved"),
)


def upgrade() -> None:
    add_index("sluiceway_failures", "sluiceway_jobs", "finished_at", "state = 'failed'")
    op.create_table(
        "sluiceway_summaries",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("utc_day", sa.Integer(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("made_at", sa.Double(), nullable=False),
        *(sa.Column(name, sa.Text()) for name in NAMES),
        *(sa.Column(name, sa.BigInteger(), server_default="0", nullable=False) for name in SUMS),
        sa.PrimaryKeyConstraint("kind", "utc_day", "number"),
    )


def downgrade() -> None:
    op.drop_table("sluiceway_summaries")
    op.drop_index("sluiceway_failures", "sluiceway_jobs")
