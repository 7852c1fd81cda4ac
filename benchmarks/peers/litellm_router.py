"""The LiteLLM peer: Celery, with LiteLLM's Router for limits, cache, budget and retries."""

import asyncio
import os
import threading
from typing import Any

from celery import Task

from .celery_app import TASK, BudgetSpent, backoff, build_app
from .ledger import Ledger, Reply
from .settings import Settings

# Without these, LiteLLM downloads its prices and its table of Anthropic's headers.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"

import litellm  # type: ignore[import-not-found]

litellm.suppress_debug_info = True

settings = Settings.from_environment()
app = build_app(settings.redis_url, settings.visibility_timeout)
ledger = Ledger(settings.database_url)
is_openai = settings.vendor == "openai"


async def build_router() -> Any:
    """A coroutine, as the budget check starts its task on the running loop."""
    limits = {"rpm": settings.rpm, "tpm": settings.tpm}
    limits = {name: limit for name, limit in limits.items() if limit}
    deployment = {
        "model": f"{settings.vendor}/{settings.model}",
        "api_base": settings.base_url.removesuffix("" if is_openai else "/v1"),
        "input_cost_per_token": settings.price_input / 1e6,
        "output_cost_per_token": settings.price_output / 1e6,
        "max_budget": settings.budget_usd,
        "budget_duration": "1d",
        **limits,
    }
    checks = ["router_budget_limiting", *(["enforce_model_rate_limits"] if limits else [])]
    if settings.prompt_cache:
        checks.append("prompt_caching")
        deployment["cache_control_injection_points"] = [{"location": "message", "role": "system"}]
        if is_openai:  # Otherwise it would also pay to write the end of each prompt.
            deployment["prompt_cache_options"] = {"mode": "explicit"}
    members = [
        {
            "model_name": "peer",
            "litellm_params": deployment | {"api_key": f"{settings.api_key}-{number}"},
            "model_info": {"id": str(number)},  # Workers share their counters by this.
        }
        for number in range(settings.members)
    ]
    return litellm.Router(
        model_list=members,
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


def messages_of(prompt: str) -> list[dict[str, Any]]:
    """LiteLLM marks whole messages only, so what is shared goes in a message of its own.

    That is all before the last line. The Router chooses a deployment before it injects its marks,
    and so finds the one that has a prefix only if the caller has marked that prefix too.
    """
    shared, _, own = prompt.rpartition("\n")
    if not (settings.prompt_cache and shared and own):
        return [{"role": "user", "content": prompt}]
    system = {"role": "system", "content": shared, "cache_control": {"type": "ephemeral"}}
    return [system, {"role": "user", "content": own}]


@app.task(name=TASK, bind=True, max_retries=None)  # type: ignore[untyped-decorator]
def generate(
    task: Task, prompt: str, max_tokens: int = 256, account: str = "default", cache: bool = True
) -> Reply:
    call = router.acompletion(
        model="peer",
        messages=messages_of(prompt),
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
