"""The plain peer: Celery, the openai SDK, a Lua bucket, a Redis cache and a commit per job."""

import hashlib
import json
import time
from datetime import UTC, datetime
from pathlib import Path

import openai
import redis
from celery import Task

from .celery_app import TASK, BudgetSpent, backoff, build_app
from .ledger import Ledger, Reply
from .settings import Settings

settings = Settings.from_environment()
app = build_app(settings.redis_url, settings.visibility_timeout)
ledger = Ledger(settings.database_url)
store = redis.Redis(connection_pool=redis.BlockingConnectionPool.from_url(settings.redis_url))
bucket = store.register_script(Path(__file__).with_name("bucket.lua").read_text())
provider = openai.OpenAI(
    base_url=settings.base_url, api_key=settings.api_key, timeout=settings.timeout, max_retries=0
)


@app.task(name=TASK, bind=True, max_retries=None)  # type: ignore[untyped-decorator]
def generate(
    task: Task,
    prompt: str,
    max_tokens: int = 256,
    account: str = "default",
    cache: bool = True,
    failures: int = 0,
) -> Reply:
    request = json.dumps([settings.model, account, prompt, max_tokens])
    cache_key = f"peer:cache:{hashlib.sha256(request.encode()).hexdigest()}"
    spend_key = f"peer:spend:{datetime.now(UTC).date()}"
    cached, spent = store.mget(cache_key, spend_key)

    if cache and isinstance(cached, bytes):
        text = cached.decode()
        reply = Reply(text=text, source="cache", input_tokens=0, output_tokens=0, cost_usd=0)
    else:
        check_budget(spent)
        if wait := take_quota(len(prompt.encode()) // 4 + 1 + max_tokens):
            if settings.quota_mode == "retry":
                raise task.retry(countdown=wait + backoff(task.request.retries))
            time.sleep(wait)
            check_budget(store.get(spend_key))
        reply = call_or_retry(task, prompt, max_tokens, failures)
        with store.pipeline(transaction=False) as pipeline:
            pipeline.incrbyfloat(spend_key, reply["cost_usd"])
            if cache:
                pipeline.set(cache_key, reply["text"], ex=settings.cache_ttl)
            pipeline.execute()

    ledger.record(task.request.id, account, prompt, reply)
    return reply


def check_budget(spent: bytes | str | None) -> None:
    if float(spent or 0) >= settings.budget_usd:
        raise BudgetSpent


def take_quota(tokens: int) -> float:
    """Seconds to wait. A sleeper has its quota reserved; a task that retries must ask again."""
    limits = {"peer:requests": (1, settings.rpm), "peer:tokens": (tokens, settings.tpm)}
    wanted = {key: 60 * amount / limit for key, (amount, limit) in limits.items() if limit}
    if not wanted:
        return 0
    reserve = int(settings.quota_mode == "sleep")
    return float(bucket(keys=list(wanted), args=[reserve, settings.burst, *wanted.values()]))


def call_or_retry(task: Task, prompt: str, max_tokens: int, failures: int) -> Reply:
    try:
        completion = provider.chat.completions.create(
            model=settings.model,
            messages=[{"role": "user", "content": prompt}],
            max_completion_tokens=max_tokens,
        )
    except openai.RateLimitError as error:
        stated = float(error.response.headers.get("retry-after-ms", 0)) / 1000
        raise task.retry(countdown=stated + backoff(task.request.retries)) from error
    except (openai.APIConnectionError, openai.InternalServerError) as error:
        if failures + 1 >= settings.max_attempts:
            raise
        kwargs = {**task.request.kwargs, "failures": failures + 1}
        raise task.retry(kwargs=kwargs, countdown=1 + backoff(failures)) from error
    usage = completion.usage
    tokens_in, tokens_out = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
    return Reply(
        text=completion.choices[0].message.content or "",
        source="provider",
        input_tokens=tokens_in,
        output_tokens=tokens_out,
        cost_usd=settings.cost_usd(tokens_in, tokens_out),
    )
