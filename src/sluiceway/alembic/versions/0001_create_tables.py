"""Create the jobs, the ledger, the budgets and the overrides"""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "sluiceway_attempts",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("day", sa.Text(), nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("run", sa.Text(), nullable=False),
        sa.Column("entity", sa.Text(), nullable=True),
        sa.Column("prompt_version", sa.Text(), nullable=True),
        sa.Column("provider", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("billing", sa.Text(), nullable=False),
        sa.Column("hold", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("cost", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("input_tokens", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("cached_tokens", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("cache_write_tokens", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("output_tokens", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("reasoning_tokens", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("latency_ms", sa.Integer(), nullable=True),
        sa.Column("price", sa.Text(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("error_message", sa.Text(), nullable=True),
        sa.Column("request", sa.Text(), nullable=True),
        sa.Column("response", sa.Text(), nullable=True),
        sa.CheckConstraint(
            "billing = 'billed' OR (billing IN ('held', 'uncertain', 'rejected', 'unsent') AND cost = 0)",
            name="sluiceway_only_billed_costs",
        ),
        sa.PrimaryKeyConstraint("job_id", "number"),
    )
    with op.batch_alter_table("sluiceway_attempts", schema=None) as batch_op:
        batch_op.create_index("sluiceway_ledger", ["started_at"], unique=False)
        batch_op.create_index(
            "sluiceway_run_ledgers",
            ["run"],
            unique=False,
            postgresql_where=sa.text("run <> ''"),
            sqlite_where=sa.text("run <> ''"),
        )

    op.create_table(
        "sluiceway_budgets",
        sa.Column("period", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("cap", sa.BigInteger(), nullable=True),
        sa.Column("spent", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("uncertain", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("held", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("warned", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("exhausted", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.PrimaryKeyConstraint("period", "scope"),
    )
    op.create_table(
        "sluiceway_jobs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("priority", sa.SmallInteger(), nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("run", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=True),
        sa.Column("entity", sa.Text(), nullable=True),
        sa.Column("prompt_version", sa.Text(), nullable=True),
        sa.Column("route", sa.Text(), nullable=False),
        sa.Column("request", sa.Text(), nullable=True),
        sa.Column("canvas", sa.Text(), nullable=True),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("live_key", sa.Text(), nullable=True),
        sa.Column("conversation", sa.Text(), nullable=True),
        sa.Column("occurrence", sa.Integer(), nullable=True),
        sa.Column("retry_of", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("deadline_at", sa.Double(), nullable=True),
        sa.Column("line", sa.Text(), nullable=False),
        sa.Column("turn", sa.BigInteger(), nullable=True),
        sa.Column("due_at", sa.Double(), nullable=True),
        sa.Column("waiting_for", sa.Text(), nullable=True),
        sa.Column("input_estimate", sa.Integer(), nullable=False),
        sa.Column("max_tokens", sa.Integer(), nullable=True),
        sa.Column("hold_needed", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("released_at", sa.Double(), nullable=True),
        sa.Column("published_at", sa.Double(), nullable=True),
        sa.Column("lease", sa.Text(), nullable=True),
        sa.Column("lease_until", sa.Double(), nullable=True),
        sa.Column("passes", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("deaths", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("attempts", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("cost", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("progress", sa.Text(), nullable=True),
        sa.Column("cache_key", sa.Text(), nullable=True),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.Column("reply", sa.Text(), nullable=True),
        sa.Column("provider", sa.Text(), nullable=True),
        sa.Column("model", sa.Text(), nullable=True),
        sa.Column("source", sa.Text(), nullable=True),
        sa.Column("degraded", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("saved", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("error_message", sa.Text(), nullable=True),
        sa.CheckConstraint(
            "CASE WHEN finished_at IS NULL THEN state IN ('queued', 'waiting', 'running') ELSE state IN ('succeeded', 'failed', 'cancelled') END",
            name="sluiceway_state_is_known",
        ),
        sa.CheckConstraint(
            "CASE state WHEN 'queued' THEN published_at IS NOT NULL WHEN 'waiting' THEN turn IS NOT NULL OR due_at IS NOT NULL WHEN 'running' THEN lease_until IS NOT NULL WHEN 'succeeded' THEN source IS NOT NULL ELSE error IS NOT NULL END",
            name="sluiceway_state_has_its_mark",
        ),
        sa.CheckConstraint(
            "state = 'waiting' OR (turn IS NULL AND due_at IS NULL)",
            name="sluiceway_only_waiting_waits",
        ),
        sa.PrimaryKeyConstraint("id"),
    )
    with op.batch_alter_table("sluiceway_jobs", schema=None) as batch_op:
        batch_op.create_index(
            "sluiceway_conversations",
            ["conversation", "created_at"],
            unique=False,
            postgresql_where=sa.text("conversation IS NOT NULL"),
            sqlite_where=sa.text("conversation IS NOT NULL"),
        )
        batch_op.create_index(
            "sluiceway_deadlines",
            ["deadline_at"],
            unique=False,
            postgresql_where=sa.text("deadline_at IS NOT NULL"),
            sqlite_where=sa.text("deadline_at IS NOT NULL"),
        )
        batch_op.create_index(
            "sluiceway_due",
            ["due_at"],
            unique=False,
            postgresql_where=sa.text("due_at IS NOT NULL"),
            sqlite_where=sa.text("due_at IS NOT NULL"),
        )
        batch_op.create_index(
            "sluiceway_keys",
            ["live_key"],
            unique=True,
            postgresql_where=sa.text("live_key IS NOT NULL"),
            sqlite_where=sa.text("live_key IS NOT NULL"),
        )
        batch_op.create_index(
            "sluiceway_leases",
            ["lease_until"],
            unique=False,
            postgresql_where=sa.text("lease_until IS NOT NULL"),
            sqlite_where=sa.text("lease_until IS NOT NULL"),
        )
        batch_op.create_index(
            "sluiceway_line",
            ["scope", "line", "priority", "turn", "created_at"],
            unique=False,
            postgresql_where=sa.text("turn IS NOT NULL"),
            sqlite_where=sa.text("turn IS NOT NULL"),
        )
        batch_op.create_index("sluiceway_newest", ["created_at"], unique=False)
        batch_op.create_index(
            "sluiceway_published",
            ["published_at"],
            unique=False,
            postgresql_where=sa.text("published_at IS NOT NULL"),
            sqlite_where=sa.text("published_at IS NOT NULL"),
        )
        batch_op.create_index(
            "sluiceway_recordings",
            ["fingerprint", "run", "created_at"],
            unique=False,
            postgresql_where=sa.text("run <> ''"),
            sqlite_where=sa.text("run <> ''"),
        )
        batch_op.create_index(
            "sluiceway_released",
            ["released_at"],
            unique=False,
            postgresql_where=sa.text("released_at IS NOT NULL"),
            sqlite_where=sa.text("released_at IS NOT NULL"),
        )
        batch_op.create_index(
            "sluiceway_retries",
            ["retry_of"],
            unique=False,
            postgresql_where=sa.text("retry_of IS NOT NULL"),
            sqlite_where=sa.text("retry_of IS NOT NULL"),
        )
        batch_op.create_index(
            "sluiceway_runs",
            ["run", "created_at"],
            unique=False,
            postgresql_where=sa.text("run <> ''"),
            sqlite_where=sa.text("run <> ''"),
        )
        batch_op.create_index(
            "sluiceway_savings",
            ["finished_at"],
            unique=False,
            postgresql_where=sa.text("saved > 0"),
            sqlite_where=sa.text("saved > 0"),
        )
        batch_op.create_index(
            "sluiceway_turns",
            ["account", "scope", "line", "priority", "turn"],
            unique=False,
            postgresql_where=sa.text("turn IS NOT NULL"),
            sqlite_where=sa.text("turn IS NOT NULL"),
        )
        batch_op.create_index(
            "sluiceway_unstarted",
            ["priority", "created_at"],
            unique=False,
            postgresql_where=sa.text("state IN ('queued', 'waiting')"),
            sqlite_where=sa.text("state IN ('queued', 'waiting')"),
        )

    op.create_table(
        "sluiceway_overrides",
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("subject", "name"),
    )


def downgrade() -> None:
    op.drop_table("sluiceway_overrides")
    with op.batch_alter_table("sluiceway_jobs", schema=None) as batch_op:
        batch_op.drop_index(
            "sluiceway_unstarted",
            postgresql_where=sa.text("state IN ('queued', 'waiting')"),
            sqlite_where=sa.text("state IN ('queued', 'waiting')"),
        )
        batch_op.drop_index(
            "sluiceway_turns",
            postgresql_where=sa.text("turn IS NOT NULL"),
            sqlite_where=sa.text("turn IS NOT NULL"),
        )
        batch_op.drop_index(
            "sluiceway_savings",
            postgresql_where=sa.text("saved > 0"),
            sqlite_where=sa.text("saved > 0"),
        )
        batch_op.drop_index(
            "sluiceway_runs",
            postgresql_where=sa.text("run <> ''"),
            sqlite_where=sa.text("run <> ''"),
        )
        batch_op.drop_index(
            "sluiceway_retries",
            postgresql_where=sa.text("retry_of IS NOT NULL"),
            sqlite_where=sa.text("retry_of IS NOT NULL"),
        )
        batch_op.drop_index(
            "sluiceway_released",
            postgresql_where=sa.text("released_at IS NOT NULL"),
            sqlite_where=sa.text("released_at IS NOT NULL"),
        )
        batch_op.drop_index(
            "sluiceway_recordings",
            postgresql_where=sa.text("run <> ''"),
            sqlite_where=sa.text("run <> ''"),
        )
        batch_op.drop_index(
            "sluiceway_published",
            postgresql_where=sa.text("published_at IS NOT NULL"),
            sqlite_where=sa.text("published_at IS NOT NULL"),
        )
        batch_op.drop_index("sluiceway_newest")
        batch_op.drop_index(
            "sluiceway_line",
            postgresql_where=sa.text("turn IS NOT NULL"),
            sqlite_where=sa.text("turn IS NOT NULL"),
        )
        batch_op.drop_index(
            "sluiceway_leases",
            postgresql_where=sa.text("lease_until IS NOT NULL"),
            sqlite_where=sa.text("lease_until IS NOT NULL"),
        )
        batch_op.drop_index(
            "sluiceway_keys",
            postgresql_where=sa.text("live_key IS NOT NULL"),
            sqlite_where=sa.text("live_key IS NOT NULL"),
        )
        batch_op.drop_index(
            "sluiceway_due",
            postgresql_where=sa.text("due_at IS NOT NULL"),
            sqlite_where=sa.text("due_at IS NOT NULL"),
        )
        batch_op.drop_index(
            "sluiceway_deadlines",
            postgresql_where=sa.text("deadline_at IS NOT NULL"),
            sqlite_where=sa.text("deadline_at IS NOT NULL"),
        )
        batch_op.drop_index(
            "sluiceway_conversations",
            postgresql_where=sa.text("conversation IS NOT NULL"),
            sqlite_where=sa.text("conversation IS NOT NULL"),
        )

    op.drop_table("sluiceway_jobs")
    op.drop_table("sluiceway_budgets")
    with op.batch_alter_table("sluiceway_attempts", schema=None) as batch_op:
        batch_op.drop_index(
            "sluiceway_run_ledgers",
            postgresql_where=sa.text("run <> ''"),
            sqlite_where=sa.text("run <> ''"),
        )
        batch_op.drop_index("sluiceway_ledger")

    op.drop_table("sluiceway_attempts")
