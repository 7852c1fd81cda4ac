"""Times are seconds since the epoch on the database's clock, and money is nano-dollars.

JSON is kept as text, because PostgreSQL's JSON functions refuse a NUL that users' texts may hold.
A column whose stored name is not the code's word for it has that word as its `key`.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    false,
    text,
)

REVISION = "0023"  # The oldest migration that this code can run on.
VERSION_TABLE = "sluiceway_version"
UNSTARTED = "state IN ('queued', 'waiting')"
IN_BACKLOG = "turn IS NOT NULL"
TROUBLED = "(error IS NOT NULL OR degraded)"
FAILED = "state = 'failed'"
TO_ERASE = "is_transient AND request IS NOT NULL"
FLAGGED = "(warned OR exhausted)"
# The overall budgets, and those of accounts and runs. Keys and end users may have millions more.
SHARED = "substr(scope, 1, 4) IN ('over', 'acco', 'run:')"

metadata = MetaData()


def _counter(name: str, key: str | None = None) -> Column[int]:
    return Column(name, BigInteger, key=key, nullable=False, server_default="0")


def _flag(name: str) -> Column[bool]:
    return Column(name, Boolean, nullable=False, server_default=false())


def _sender() -> tuple[Column[str], Column[str]]:
    """The id of the API key that sent a job, and the name of its end user. "" is none."""
    return (
        Column("api_key", Text, nullable=False, server_default=""),
        Column("end_user", Text, key="user", nullable=False, server_default=""),
    )


def _partial(name: str, *columns: str, where: str, **options: Any) -> Index:
    condition = text(where)
    return Index(
        f"sluiceway_{name}", *columns, postgresql_where=condition, sqlite_where=condition, **options
    )


def _rule(name: str, condition: str) -> CheckConstraint:
    return CheckConstraint(condition, name=f"sluiceway_{name}")


jobs = Table(
    "sluiceway_jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("state", Text, nullable=False),
    # What was asked.
    Column("scope", Text, key="namespace", nullable=False),  # "", or that of an embedded stack.
    Column("priority", SmallInteger, nullable=False),
    Column("account", Text, nullable=False),
    Column("run", Text, nullable=False),  # "" for none.
    Column("key", Text),
    Column("entity", Text),
    Column("prompt_version", Text),
    Column("route", Text, nullable=False),
    Column("request", Text),  # NULL once erased. Read it with queue/prefixes.py.
    Column("canvas", Text),  # Celery's callbacks, until they have been sent.
    Column("fingerprint", Text, nullable=False),
    Column("live_key", Text),  # The key in its account and run, until a later job takes it over.
    Column("conversation", Text),  # The entity in its account and run.
    Column("occurrence", Integer),  # Of a replaying job among its identical ones.
    Column("retry_of", Text),
    Column("created_at", Double, nullable=False),
    Column("deadline_at", Double),
    # How it waits. A job is in its backlog while it has a position there, and sleeps while it has
    # a `due_at`.
    Column("line", Text, key="backlog", nullable=False),
    Column("turn", BigInteger, key="position"),
    Column("due_at", Double),
    Column("waiting_for", Text),
    Column("input_estimate", Integer, nullable=False),
    Column("max_tokens", Integer),
    _counter("hold_needed"),
    Column("released_at", Double),  # Set from leaving the backlog until it has taken its quota.
    Column("published_at", Double),  # Set while a message for it should be in a queue.
    # How it runs.
    Column("lease", Text),
    Column("lease_until", Double),
    _counter("passes", key="executions"),
    _counter("deaths", key="crashes"),  # How often its worker went silent.
    _counter("attempts"),
    _counter("cost"),
    Column("progress", Text, key="retry_state"),  # As JSON.
    Column("cache_key", Text),
    # How it ended.
    Column("finished_at", Double),
    Column("reply", Text),
    Column("provider", Text),
    Column("model", Text),
    Column("source", Text),
    _flag("degraded"),
    _counter("saved"),
    Column("error", Text),
    Column("error_message", Text),
    # Columns added by a migration go last, in its order.
    Column("trace", Text),  # The submitter's trace context, as W3C headers in JSON.
    Column("has_fallback", Boolean),  # Whether the request has a `fallback`.
    Column("vectors", LargeBinary),  # An embedding job's, as float32. `reply` has their shape.
    Column("request_size", Integer),  # Roughly, with its prefixes. NULL if it refers to none.
    Column("turn_at", Double),  # If set, its position is that of a job that arrived then.
    *_sender(),
    Column("is_transient", Boolean),  # Its account keeps no texts: see queue/deliveries.py.
    Column("delivered_at", Double),  # Of a transient job's result.
    _rule(
        "state_is_known",
        "CASE WHEN finished_at IS NULL THEN state IN ('queued', 'waiting', 'running') "
        "ELSE state IN ('succeeded', 'failed', 'cancelled') END",
    ),
    # No unfinished job can be forgotten: each has a column set that maintenance looks for.
    _rule(
        "state_has_its_mark",
        "CASE state WHEN 'queued' THEN published_at IS NOT NULL "
        "WHEN 'waiting' THEN turn IS NOT NULL OR due_at IS NOT NULL "
        "WHEN 'running' THEN lease_until IS NOT NULL "
        "WHEN 'succeeded' THEN source IS NOT NULL ELSE error IS NOT NULL END",
    ),
    _rule("only_waiting_waits", "state = 'waiting' OR (turn IS NULL AND due_at IS NULL)"),
    _partial(
        "line", "namespace", "backlog", "priority", "position", "created_at", where=IN_BACKLOG
    ),
    _partial("turns", "account", "namespace", "backlog", "priority", "position", where=IN_BACKLOG),
    _partial("unstarted", "priority", "created_at", where=UNSTARTED),
    _partial("account_backlogs", "account", "created_at", where=UNSTARTED),
    _partial("due", "due_at", where="due_at IS NOT NULL"),
    _partial("deadlines", "deadline_at", where="deadline_at IS NOT NULL"),
    _partial("released", "released_at", where="released_at IS NOT NULL"),
    _partial("published", "published_at", where="published_at IS NOT NULL"),
    _partial("leases", "lease_until", where="lease_until IS NOT NULL"),
    _partial("keys", "live_key", where="live_key IS NOT NULL", unique=True),
    _partial("conversations", "conversation", "created_at", where="conversation IS NOT NULL"),
    _partial("runs", "run", "created_at", where="run <> ''"),
    _partial("recordings", "fingerprint", "run", "created_at", where="run <> ''"),
    _partial("retries", "retry_of", where="retry_of IS NOT NULL"),
    _partial("savings", "finished_at", where="saved > 0"),
    Index("sluiceway_newest", "created_at"),
    # For the filters of the dashboard and the commands.
    Index("sluiceway_accounts", "account", "created_at"),
    _partial("entities", "entity", "created_at", where="entity IS NOT NULL"),
    _partial("api_key_jobs", "api_key", "created_at", where="api_key <> ''"),
    _partial("user_jobs", "user", "created_at", where="end_user <> ''"),
    _partial("troubled", "created_at", where=TROUBLED),
    _partial("failures", "finished_at", where=FAILED),
    _partial("unerased", "created_at", where="finished_at IS NOT NULL AND request IS NOT NULL"),
    _partial("transient", "finished_at", where=TO_ERASE),
    _partial("delivered", "delivered_at", where=TO_ERASE),
)

# The ledger. It repeats the job's names so that adding it up needs no join.
attempts = Table(
    "sluiceway_attempts",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("started_at", Double, nullable=False),
    Column("day", Text, nullable=False),  # In the budget's time zone, when the hold was taken.
    Column("account", Text, nullable=False),
    Column("run", Text, nullable=False),
    Column("entity", Text),
    Column("prompt_version", Text),
    Column("provider", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("billing", Text, nullable=False),
    _counter("hold"),
    _counter("cost"),
    _counter("input_tokens"),
    _counter("cached_tokens"),
    _counter("cache_write_tokens"),
    _counter("output_tokens"),
    _counter("reasoning_tokens"),
    Column("latency_ms", Integer),
    Column("price", Text),
    Column("error", Text),
    Column("error_message", Text),
    Column("request", Text),  # Both refer to the job's long texts: see money/texts.py.
    Column("response", Text),
    Column("settled_at", Double),  # When an operator gave an uncertain call its `cost`.
    Column("request_id", Text),  # The provider's own.
    Column("batch", Text),  # The provider batch that it is a line of.
    _counter("discount"),  # What that saved against the live price.
    *_sender(),
    _counter("prompt_cache_saved"),  # Net of writes, so it may be negative.
    _rule(
        "only_billed_costs",
        "billing = 'billed' "
        "OR (billing IN ('held', 'uncertain', 'rejected', 'unsent') AND cost = 0)",
    ),
    Index("sluiceway_ledger", "started_at"),
    _partial("run_ledgers", "run", where="run <> ''"),
    _partial("api_key_ledgers", "api_key", "started_at", where="api_key <> ''"),
    _partial("user_ledgers", "user", "started_at", where="end_user <> ''"),
    _partial("batched", "batch", where="batch IS NOT NULL"),
    Index("sluiceway_account_ledgers", "account", "started_at"),
)

# The parts of long requests that later ones repeat. queue/prefixes.py keeps these two tables.
prefixes = Table(
    "sluiceway_prefixes",
    metadata,
    Column("name", Text, primary_key=True),
    Column("parent", Text),
    Column("text", Text, nullable=False),  # What it adds to its parent.
    Index("sluiceway_prefix_children", "parent"),
)
prefix_uses = Table(
    "sluiceway_prefix_uses",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("is_call", Boolean, primary_key=True),  # An attempt refers to it, not the job's row.
    Column("name", Text, primary_key=True),
    Column("account", Text, nullable=False),
    Index("sluiceway_prefix_users", "name"),
)

# The sums of deleted jobs and attempts, for each day and set of names.
TOTAL_NAMES = ("day", "account", "run", "provider", "model", "prompt_version", "api_key", "user")
TOTAL_SUMS = (
    *("calls", "input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"),
    *("cost", "uncertain", "saved", "batched_calls", "batch_saved"),
    *("cache_write_tokens", "prompt_cache_saved"),
)
totals = Table(
    "sluiceway_totals",
    metadata,
    Column("day_start", Double, primary_key=True),
    Column("digest", Text, primary_key=True),  # Of the names, which are too long for an index.
    *(Column(name, Text, nullable=name not in ("day", "account")) for name in TOTAL_NAMES[:-2]),
    *map(_counter, TOTAL_SUMS[:-2]),
    Column("api_key", Text),
    Column("end_user", Text, key="user"),
    *map(_counter, TOTAL_SUMS[-2:]),
    Index("sluiceway_account_totals", "account", "day_start"),
    Index("sluiceway_run_totals", "run"),
)

# The ledger's sums for each past day in UTC, which make long reports quick. They can be made again
# from the ledger at any time: see money/summaries.py.
summaries = Table(
    "sluiceway_summaries",
    metadata,
    Column("kind", Text, primary_key=True),  # Says which of the names are filled in.
    Column("utc_day", Integer, primary_key=True),  # Counted from the epoch.
    Column("number", Integer, primary_key=True),  # A table needs a key to be replicated.
    Column("made_at", Double, nullable=False),
    *(Column(name, Text) for name in TOTAL_NAMES[:-1]),
    Column("end_user", Text, key="user"),
    *(_counter(name) for name in TOTAL_SUMS if name != "saved"),
)

# Running sums of the ledger. They are kept for unlimited budgets too, which may get a cap later.
budgets = Table(
    "sluiceway_budgets",
    metadata,
    Column("period", Text, primary_key=True),
    Column("scope", Text, primary_key=True),
    Column("cap", BigInteger),  # As it stood at the latest hold.
    _counter("spent"),
    _counter("uncertain"),
    _counter("held"),
    _flag("warned"),
    _flag("exhausted"),
    _partial("spent_budgets", "period", where=FLAGGED),
    _partial("shared_budgets", "period", where=SHARED),
)

# What operators set while the system runs: budgets, and paused providers.
overrides = Table(
    "sluiceway_overrides",
    metadata,
    Column("subject", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

# Each provider's model and params, whenever a run was started or resumed with different ones.
run_providers = Table(
    "sluiceway_run_providers",
    metadata,
    Column("run", Text, primary_key=True),
    Column("since", Double, primary_key=True),
    Column("providers", Text, nullable=False),
)

# The input of each run of a file or a frame. queue/run_rows.py keeps these two tables.
runs = Table(
    "sluiceway_run_inputs",
    metadata,
    Column("name", Text, primary_key=True),
    _counter("total_rows"),  # With those that have yet to be submitted.
    Column("began_at", Double, nullable=False),  # Before its first job was submitted.
    Column("stored_at", Double, nullable=False),  # When rows were last stored.
    Column("completed_at", Double),  # When a runner last saw every row end.
    Column("description", Text),  # JSON: its columns and options. NULL once every row is erased.
)
run_rows = Table(
    "sluiceway_run_rows",
    metadata,
    Column("run", Text, primary_key=True),
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("position", BigInteger, nullable=False),
    Column("live_key", Text),  # The row's job is whichever holds this key, so a retry counts.
    Column("content", Text),  # JSON: its own key and its cells. NULL once erased.
    Column("state", Text),  # Set if no job can tell it: the row was erased, or has no job.
    _partial("rows_in_order", "run", "position", "id", where="content IS NOT NULL"),
    _partial("row_keys", "live_key", where="live_key IS NOT NULL"),
    _partial("row_states", "run", "state", where="state IS NOT NULL"),
)

# Celery's unfinished chords, from which their counts in Redis can be rebuilt.
chords = Table(
    "sluiceway_chords",
    metadata,
    Column("id", Text, primary_key=True),  # The id of the group of its parts.
    Column("header", Text, nullable=False),  # The parts' ids, as JSON in Celery's form.
    Column("created_at", Double, nullable=False),
)

# The keys of the HTTP API.
api_keys = Table(
    "sluiceway_api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False),  # The key's SHA-256.
    Column("account", Text, nullable=False),
    Column("name", Text),
    Column("routes", Text),  # A JSON list, or NULL for any.
    Column("max_priority", SmallInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("revoked_at", Double),
    _flag("admin"),  # Such a key is for the admin API only, and its account is empty.
    Index("sluiceway_api_key_digests", "digest", unique=True),
)

# The secrets that keys had before they were rotated. Each works until its grace ends.
old_secrets = Table(
    "sluiceway_old_secrets",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("key_id", Text, nullable=False),
    Column("ends_at", Double, nullable=False),
)

# Who changed a key, a budget, a limit or a pause. See queue/changes.py.
changes = Table(
    "sluiceway_changes",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("at", Double, nullable=False),
    Column("actor", Text, nullable=False),
    Column("via", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("details", Text, nullable=False),  # A JSON object.
)

# What the dashboard remembers between requests. See dashboard/store.py.
dashboard_entries = Table(
    "sluiceway_dashboard_entries",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Column("ends_at", Double, nullable=False),
)

# Provider batches. features/batches/rules.py explains the states, the endings and the withdrawals.
batches = Table(
    "sluiceway_batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("scope", Text, key="namespace", nullable=False),
    Column("provider", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("packed_with", Text, nullable=False),  # JSON: the provider's wire format and prices.
    Column("state", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("deadline_at", Double),  # The earliest of its jobs'.
    _counter("lines"),
    _counter("done"),  # As the provider last counted them.
    _counter("input_tokens"),  # Estimated.
    _counter("output_tokens"),  # The sum of the caps.
    _counter("enqueued_tokens"),  # Its input, with that of the others that ran when it was sent.
    Column("provider_id", Text),
    Column("sent_at", Double),
    Column("withdrawn_at", Double),
    Column("withdrawn_for", Text),
    Column("ending", Text),
    Column("error", Text),
    Column("error_kind", Text),
    Column("error_since", Double),
    Column("ended_at", Double),
    _partial("open_batches", "provider", where="ended_at IS NULL"),
    Index("sluiceway_newest_batches", "created_at"),
)

# The lines of batches, until each is settled.
batch_lines = Table(
    "sluiceway_batch_lines",
    metadata,
    Column("batch", Text, primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("job_id", Text, primary_key=True),
    Column("number", Integer),  # Of its attempt. NULL for a job that shares another's answer.
    _counter("size"),  # Of its request, in bytes.
)
