"""Jobs for a terminal: a list of them, or one with its attempts."""

import json
from collections.abc import Sequence

from sluiceway.cli.reports.terminal import print_rows, say
from sluiceway.formatting import counted, dollars, duration, local_time
from sluiceway.schemas import Attempt, JobInfo, Waiting


def print_jobs(jobs: Sequence[JobInfo], timezone: str) -> None:
    print_rows(
        ("Job", "Submitted", "State", "Priority", "Account", "Run", "Cost", "Uncertain"),
        (
            (
                job.id,
                local_time(job.created_at, timezone),
                _state(job),
                job.priority,
                job.account,
                job.run,
                dollars(job.cost_usd),
                dollars(job.uncertain_usd) if job.uncertain_usd else None,
            )
            for job in jobs
        ),
    )


def print_job(job: JobInfo, attempts: Sequence[Attempt], timezone: str) -> None:
    facts = {
        "Job": job.id,
        "State": _state(job),
        "Why": _why(job.waiting) if job.waiting else job.error_message,
        "Priority": job.priority,
        "Account": job.account,
        "API key": job.api_key,
        "User": job.user,
        "Run": job.run,
        "Key": job.key,
        "Entity": job.entity,
        "Route": job.route,
        "Provider": job.provider,
        "Batch": ", ".join(each.batch for each in attempts if each.batch),
        "Retry of": job.retry_of,
        "Retried as": job.retried_as,
        "Submitted": f"{local_time(job.created_at, timezone)} {timezone}",
        "Ended": job.finished_at and f"{local_time(job.finished_at, timezone)} {timezone}",
        "Cost": dollars(job.cost_usd),
        "Uncertain": job.uncertain_usd and f"up to {dollars(job.uncertain_usd)} more",
        "Metadata": job.metadata and json.dumps(job.metadata, ensure_ascii=False),
    }
    print_rows(("", ""), (fact for fact in facts.items() if fact[1]))
    if attempts:
        say()
        print_rows(
            ("#", "Started", "Provider", "Model", "Took", "Tokens", "Cost", "Result"),
            (_attempt(each, timezone) for each in attempts),
        )


def _state(job: JobInfo) -> str:
    if job.state == "failed":
        return f"failed ({job.error})"
    if job.degraded:
        return f"degraded ({job.provider if job.source == 'provider' else job.source})"
    return job.state if job.source in (None, "provider") else f"{job.state} ({job.source})"


def _why(waiting: Waiting) -> str:
    ahead = f" It is behind {counted(waiting.ahead, 'job')}." if waiting.ahead else ""
    left = f" About {duration(waiting.seconds)} to go." if waiting.seconds else ""
    return waiting.message + ahead + left


def _attempt(attempt: Attempt, timezone: str) -> Sequence[object]:
    failure = ": ".join(filter(None, (attempt.error, attempt.error_message)))
    uncertain = attempt.uncertain_usd and f"up to {dollars(attempt.uncertain_usd)}"
    took = None if attempt.latency_ms is None else f"{attempt.latency_ms:,} ms"
    return (
        attempt.number,
        local_time(attempt.started_at, timezone),
        attempt.provider,
        attempt.model,
        "batched" if attempt.batch else took,
        f"{attempt.input_tokens:,} in, {attempt.output_tokens:,} out",
        uncertain or dollars(attempt.cost_usd),
        failure or ("under way" if attempt.billing == "held" else "answered"),
    )
