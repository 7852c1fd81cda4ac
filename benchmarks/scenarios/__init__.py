"""A scenario takes a `Bench` and yields the rows of its table. Its docstring gives its method."""

from . import (
    apps,
    batches,
    blame,
    bounds,
    caller,
    caps,
    conversations,
    counting,
    dashboard,
    embeddings,
    faults,
    files,
    growth,
    history,
    holds,
    http_api,
    money,
    order,
    quota,
    refusals,
    repeats,
    scale,
    store,
    tenants,
    worker,
)

# These want the machine to themselves.
TIMED = (
    *(http_api.http, http_api.http_streams, http_api.http_burst, bounds.bounds),
    *(embeddings.embed_quota, embeddings.embed_speed),
    *(worker.cpu, worker.latency, caller.submit, caller.imports),
    *(quota.quota, quota.learning, quota.distance, counting.counting, caps.caps),
    *(order.order, order.depth),
    conversations.conversation_cpu,
    *(tenants.slots, tenants.shares, tenants.neighbours, tenants.large_jobs),
    *(blame.troublemakers, blame.flaky),
    *(growth.steady_size, growth.migration, history.upkeep),
    *(
        apps.apps,
        files.dry_run,
        files.local_start,
        history.history,
        scale.scale,
        scale.statements,
        store.store,
    ),
    *(dashboard.dashboard, refusals.refusals),
    *(batches.batch_price, batches.batch_deadline, batches.batch_budget),
)
UNTIMED = (
    money.budget,
    holds.tight_holds,
    faults.faults,
    faults.outage,
    repeats.killed_server,
    files.run_memory,
    files.parquet_memory,
    files.embed_memory,
    growth.job_size,
    conversations.conversation_size,
)

SCENARIOS = {scenario.__name__: scenario for scenario in (*TIMED, *UNTIMED)}
