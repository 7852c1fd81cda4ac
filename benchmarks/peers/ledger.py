"""A peer's record of its jobs: one row and one commit for each answer."""

from typing import TypedDict

import sqlalchemy as sa


class Reply(TypedDict):
    text: str
    source: str  # "provider" or "cache".
    input_tokens: int
    output_tokens: int
    cost_usd: float


calls = sa.Table(
    "peer_calls",
    sa.MetaData(),
    sa.Column("id", sa.BigInteger, primary_key=True),
    sa.Column("job_id", sa.Text, nullable=False, index=True),
    sa.Column("account", sa.Text, nullable=False),
    sa.Column("prompt", sa.Text, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("input_tokens", sa.Integer, nullable=False),
    sa.Column("output_tokens", sa.Integer, nullable=False),
    sa.Column("cost_usd", sa.Numeric(18, 9), nullable=False),
    sa.Column("created_at", sa.DateTime(timezone=True), server_default=sa.func.now()),
)


class Ledger:
    def __init__(self, database_url: str) -> None:
        # Autocommit saves the round trips of BEGIN and COMMIT around a single statement.
        self._engine = sa.create_engine(
            database_url, pool_size=10, max_overflow=0, isolation_level="AUTOCOMMIT"
        )
        with self._engine.connect() as connection:
            # Workers that start together would race to create the table.
            connection.execute(sa.select(sa.func.pg_advisory_lock(1)))
            calls.create(connection, checkfirst=True)
            connection.execute(sa.select(sa.func.pg_advisory_unlock(1)))

    def record(self, job_id: str, account: str, prompt: str, reply: Reply) -> None:
        row = {"job_id": job_id, "account": account, "prompt": prompt, **reply}
        with self._engine.connect() as connection:
            connection.execute(calls.insert(), row)
