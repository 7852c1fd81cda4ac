"""Per-minute limits, enforced per second as hosted providers do."""

import math
import time

from .options import Options
from .presets import resolve, throttled
from .steps import Answer, Raw


class Bucket:
    def __init__(self, per_minute: float, burst: float) -> None:
        self.per_minute = per_minute
        self.used = 0.0
        self._rate = per_minute / 60
        self._capacity = self._rate * burst
        self._refilled_at = time.monotonic()

    def refill(self) -> None:
        now = time.monotonic()
        self.used = max(0.0, self.used - (now - self._refilled_at) * self._rate)
        self._refilled_at = now

    def wait_for(self, amount: int) -> float:
        """An amount above the capacity waits for a full bucket, and then leaves a debt."""
        return (self.used + min(amount, self._capacity) - self._capacity) / self._rate

    def until_full(self) -> float:
        return self.used / self._rate


class Limits:
    def __init__(self, options: Options) -> None:
        limits = {"requests": options.rpm, "tokens": options.tpm}
        self._buckets = {
            name: Bucket(limit, options.burst) for name, limit in limits.items() if limit
        }

    def admit(self, tokens: int, *, retry_after: bool) -> tuple[str, Answer | Raw] | None:
        """Charge one request, or charge nothing and give the name and reply of its rejection."""
        amounts = {"requests": 1, "tokens": tokens}
        for bucket in self._buckets.values():
            bucket.refill()
        if "tokens" in self._buckets and tokens > self._buckets["tokens"].per_minute:
            return "request_too_large", resolve("request_too_large")
        waits = [(bucket.wait_for(amounts[name]), name) for name, bucket in self._buckets.items()]
        wait, binding = max(waits, default=(0.0, ""))
        if wait > 1e-9:
            headers = {"retry-after-ms": str(math.ceil(wait * 1000))} if retry_after else {}
            return "rate_limit", throttled(headers, binding)
        for name, bucket in self._buckets.items():
            bucket.used += amounts[name]
        return None

    def headers(self) -> dict[str, str]:
        """They speak of the whole minute, so `remaining` can be high while a 429 is sent."""
        headers = {}
        for name, bucket in self._buckets.items():
            remaining = max(0, int(bucket.per_minute - bucket.used))
            headers[f"x-ratelimit-limit-{name}"] = str(int(bucket.per_minute))
            headers[f"x-ratelimit-remaining-{name}"] = str(remaining)
            headers[f"x-ratelimit-reset-{name}"] = _duration(bucket.until_full())
        return headers


def _duration(seconds: float) -> str:
    milliseconds = math.ceil(seconds * 1000)
    if milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes}m{rest / 1000:g}s" if minutes else f"{rest / 1000:g}s"
