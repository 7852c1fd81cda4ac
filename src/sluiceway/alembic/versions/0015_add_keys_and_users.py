"""Record each job's API key and end user, and open the counters of weeks and of unnamed users."""

from collections import Counter, defaultdict
from datetime import UTC, date, datetime, timedelta

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"

NAMES = ("api_key", "end_user")
SUMS = ("spent", "uncertain", "held")
LOOK_BACK = timedelta(days=40)  # Further than the current month, and than any open batch.
budgets = sa.table("sluiceway_budgets", *map(sa.column, ("scope", "period", *SUMS)))


def upgrade() -> None:
    for name in NAMES:
        for table in ("sluiceway_jobs", "sluiceway_attempts"):
            op.add_column(table, sa.Column(name, sa.Text(), server_default="", nullable=False))
        op.add_column("sluiceway_totals", sa.Column(name, sa.Text()))
    _open_counters()


def _open_counters() -> None:
    """Count recent spend in its week too, and as that of requests which named no user."""
    since = f"{datetime.now(UTC) - LOOK_BACK:%Y-%m}"
    recent = sa.select(budgets).where(budgets.c.period >= since, budgets.c.period != "total")
    opened: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for scope, period, *sums in op.get_bind().execute(recent).all():
        scopes, periods = [scope], [period]
        if scope.startswith("account:"):
            account = scope.removeprefix("account:").replace("%", "%25").replace("/", "%2F")
            scopes.append(f"user:{account}/")
        if period.count("-") == 2:
            periods.append(f"{date.fromisoformat(period):%G-W%V}")
        for key in {(s, p) for s in scopes for p in periods} - {(scope, period)}:
            opened[key].update(dict(zip(SUMS, sums, strict=True)))
    op.bulk_insert(budgets, [{"scope": s, "period": p, **sums} for (s, p), sums in opened.items()])


def downgrade() -> None:
    scope, period = budgets.c.scope, budgets.c.period
    is_new = period.contains("W") | scope.startswith("user:") | scope.startswith("api_key:")
    op.execute(budgets.delete().where(is_new))
    for table in ("sluiceway_jobs", "sluiceway_attempts", "sluiceway_totals"):
        for name in NAMES:
            op.drop_column(table, name)
