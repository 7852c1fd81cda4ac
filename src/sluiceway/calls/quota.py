"""How much a call takes from each of a provider's rate-limit buckets."""

from dataclasses import dataclass

from sluiceway.calls.call import BucketName, Tokens
from sluiceway.config.sections import ProviderSettings

Amounts = dict[BucketName, int]


@dataclass(frozen=True, slots=True)
class Bucket:
    """A token bucket, counted in requests or tokens. A large call leaves `level` below zero."""

    rate: float  # Refill a second.
    level: float
    capacity: float
    floor: float  # No call goes below this level, however small it is.

    def needed(self, amount: float) -> float:
        """The level at which a call that takes `amount` is admitted."""
        return min(max(amount, self.floor), self.capacity)


def amounts(
    provider: ProviderSettings,
    input_tokens: int,
    max_tokens: int | None,
    typical_output: float | None = None,
    chosen_cap: int | None = None,
) -> Amounts:
    """What a call takes when it is admitted, from whichever of these buckets the provider has.

    Where output counts as it is produced, the call takes `typical_output`, the limiter's average
    of recent answers, or its cap until that is known. `amounts_used` settles the difference.
    """
    cap = provider.cap_for(max_tokens, chosen_cap)
    output = (
        cap
        if typical_output is None
        else min(cap + provider.reasoning_allowance, round(typical_output))
    )
    return amounts_used(provider, Tokens(input_tokens, output), cap)


def amounts_used(provider: ProviderSettings, tokens: Tokens, cap: int) -> Amounts:
    """What the provider counted for a call that used these tokens."""
    counted = {
        "sum": tokens.input + cap,
        "larger": max(tokens.input, cap),
        "used": tokens.input + tokens.output,
        "input": tokens.input,
    }
    return {
        "rpm": 1,
        "tpm": counted[provider.tpm_counts],
        "input_tpm": tokens.input - tokens.cached,
        "output_tpm": tokens.output,
    }
