"""The LiteLLM peer: Celery, with LiteLLM's Router for limits, cache, budget and retries."""

import asyncio
import os
import threading
from typing import Any

from celery import Task

from .celery_app import TASK, BudgetSpent, backoff, build_app
from .ledger import Ledger, Reply
from .settings import Settings

# Without this, LiteLLM downloads its prices when it is imported.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

import litellm  # type: ignore[import-not-found]

litellm.suppress_debug_info = True

settings = Settings.from_environment()
app = build_app(settings.redis_url, settings.visibility_timeout)
ledger = Ledger(settings.database_url)


async def build_router() -> Any:
    """A coroutine, as the budget check starts its task on the running loop."""
    limits = {"rpm": settings.rpm, "tpm": settings.tpm}
    limits = {name: limit for name, limit in limits.items() if limit}
    deployment = {
        "model": f"openai/{settings.model}",
        "api_base": settings.base_url,
        "api_key": settings.api_key,
        "input_cost_per_token": settings.price_input / 1e6,
        "output_cost_per_token": settings.price_output / 1e6,
        "max_budget": settings.budget_usd,
        "budget_duration": "1d",
        **limits,
    }
    checks = ["router_budget_limiting", *(["enforce_model_rate_limits"] if limits else [])]
    return litellm.Router(
        # Workers share their counters by the deployment's id.
        model_list=[
            {"model_name": "peer", "litellm_params": deployment, "model_info": {"id": "1"}}
        ],
        redis_url=settings.redis_url,
        cache_responses=True,
        optional_pre_call_checks=checks,
        num_retries=settings.max_attempts - 1,
        timeout=settings.timeout,
        # With one deployment, a cooldown would only turn every job away.
        disable_cooldowns=True,
    )


loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, name="litellm", daemon=True).start()
router = asyncio.run_coroutine_threadsafe(build_router(), loop).result()


@app.task(name=TASK, bind=True, max_retries=None)  # type: ignore[untyped-decorator]
def generate(
    task: Task, prompt: str, max_tokens: int = 256, account: str = "default", cache: bool = True
) -> Reply:
    call = router.acompletion(
        model="peer",
        messages=[{"role": "user", "content": prompt}],
        max_completion_tokens=max_tokens,
        cache={
            "namespace": account,
            "ttl": settings.cache_ttl,
            "no-cache": not cache,
            "no-store": not cache,
        },
    )
    try:
        completion = asyncio.run_coroutine_threadsafe(call, loop).result()
    except litellm.RateLimitError as error:
        raise task.retry(countdown=1 + backoff(task.request.retries)) from error
    except ValueError as error:
        # The Router has no class for a spent budget.
        if "budget" in str(error):
            raise BudgetSpent from error
        raise
    cached = completion._hidden_params.get("cache_hit")
    usage = completion.usage
    tokens_in, tokens_out = (0, 0) if cached else (usage.prompt_tokens, usage.completion_tokens)
    reply = Reply(
        text=completion.choices[0].message.content or "",
        source="cache" if cached else "provider",
        input_tokens=tokens_in,
        output_tokens=tokens_out,
        cost_usd=settings.cost_usd(tokens_in, tokens_out),
    )
    ledger.record(task.request.id, account, prompt, reply)
    return reply
