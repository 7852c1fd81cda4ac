"""Fill in `has_fallback` for the unfinished jobs that were stored before that column existed."""

from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    # A request that only mentions the word is flagged too. That is safe: a worker then looks at
    # the job, where it might have been moved or failed in bulk.
    for unfinished in ("state IN ('queued', 'waiting')", "lease_until IS NOT NULL"):
        op.execute(
            """UPDATE sluiceway_jobs SET has_fallback = (request LIKE '%"fallback"%') """
            f"WHERE has_fallback IS NULL AND {unfinished}"
        )


def downgrade() -> None:
    pass
