"""A peer's settings. Each field is read from `PEER_` and its name in capitals."""

import os
from typing import Literal, Self

from pydantic import BaseModel


class Settings(BaseModel):
    redis_url: str
    database_url: str
    base_url: str
    api_key: str = "sk-simulated"
    model: str = "simulated"
    rpm: int | None = None
    tpm: int | None = None
    budget_usd: float = 1_000_000  # Always checked, so that its cost is always measured.
    price_input: float = 0.10  # USD a million tokens.
    price_output: float = 0.50
    cache_ttl: int = 300
    timeout: float = 600
    max_attempts: int = 3
    visibility_timeout: int = 3600  # Celery's default; turn it down to measure crash recovery.

    # The LiteLLM peer only.
    vendor: Literal["openai", "anthropic"] = "openai"
    members: int = 1  # Deployments of the model, each with a key of its own.
    prompt_cache: bool = False

    # The plain peer only.
    quota_mode: Literal["sleep", "retry"] = "sleep"
    burst: float = 0.5  # Half of the provider's bucket, which leaves room for jitter on the way.

    @classmethod
    def from_environment(cls) -> Self:
        given = {name: os.environ.get(f"PEER_{name.upper()}") for name in cls.model_fields}
        return cls.model_validate({name: value for name, value in given.items() if value})

    def cost_usd(self, input_tokens: int, output_tokens: int) -> float:
        return (input_tokens * self.price_input + output_tokens * self.price_output) / 1e6
