"""Which jobs share a provider batch, how much a batch may hold, and when to withdraw it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple

from sluiceway.calls.recovery import RetryState
from sluiceway.config.sections import BatchSettings, ProviderSettings
from sluiceway.config.vendors import BATCH_WINDOW_S
from sluiceway.money.budgets import BudgetKey, BudgetState
from sluiceway.queue.backlog import Backlog
from sluiceway.schemas import Request

# A job loses at most this share of its time to wait, by sharing a batch with an earlier deadline.
SPREAD = 0.2
# By this age a batch must have ended or expired. Azure never lets one expire, so we withdraw it.
OVERDUE_S = BATCH_WINDOW_S + 3600
STANDARD_TIERS = (None, "auto", "default", "standard", "standard_only")

BatchState = Literal[
    "packing",  # Its lines are being held and uploaded. The provider has no batch yet.
    "sending",  # The provider has been asked to create it, and may have.
    "running",
    "closing",  # Its last lines are being settled, and its files deleted.
    "ended",
]
Ending = Literal[
    "read",  # The provider ended it, and its results were read.
    "unsent",
    "too_large",
    "refused",
    "lost",  # Nobody can tell what the provider did with it, or an operator has abandoned it.
]
Withdrawal = Literal["deadline", "outage", "erased", "cancelled", "paused", "late"]
SENDS_LIVE = ("deadline", "outage")  # After any other withdrawal, the jobs are packed again.
Fit = Literal["yes", "later", "never"]  # Whether a line fits the share of its budgets.


class Cohort(NamedTuple):
    """Jobs whose deadlines lie from `first` to `last`. Infinity stands for no deadline."""

    first: float
    last: float
    jobs: int
    input_tokens: int
    output_tokens: int  # The sum of their caps.


def batch_backlog(provider: str, *batch_id: str) -> Backlog:
    """Return the backlog of jobs that wait for a provider's next batch, or that are in this one."""
    return Backlog.of("batch", provider, *batch_id)


def may_batch(request: Request, state: RetryState, name: str, provider: ProviderSettings) -> bool:
    """Whether a job that asks for a batch may go into this provider's, if there is time.

    A job that is being done in parts may not, since each of its many steps could take a day.
    Nor may one that asks for a tier or a speed of its own, which a batch cannot give.
    """
    if not request.batch or state.parts or state.has_gone_live(name):
        return False
    params = provider.params | request.params
    asked = (params.get("service_tier"), params.get("speed"))
    return provider.has_batches and all(each in STANDARD_TIERS for each in asked)


def has_time(seconds_left: float | None, settings: BatchSettings) -> bool:
    """Whether a batch could be sent before a job with this long to its deadline must go live."""
    return seconds_left is None or seconds_left >= settings.margin + settings.linger


def merge_cohorts(groups: Iterable[Cohort], now: float, settings: BatchSettings) -> list[Cohort]:
    """Merge groups of like deadlines, earliest first. Each result may share a batch."""
    merged: list[Cohort] = []
    reach = -math.inf
    for group in sorted(groups):
        if group.first <= reach:
            sums = (ours + theirs for ours, theirs in zip(merged[-1][2:], group[2:], strict=True))
            merged[-1] = Cohort(merged[-1].first, max(merged[-1].last, group.last), *sums)
            continue
        merged.append(group)
        time_to_wait = group.first - settings.margin - now
        # A batch ends long before such a deadline, so these are as good as none.
        is_far = time_to_wait > 2 * BATCH_WINDOW_S
        reach = math.inf if is_far else group.first + max(time_to_wait, 0) * SPREAD
    return merged


def give_up_at(withdrawn_at: float, live_by: float) -> float:
    """When to stop waiting for a withdrawn batch, whose jobs must be going live by `live_by`.

    By default this leaves 10 minutes, which is the longest that OpenAI takes to cancel.
    """
    return withdrawn_at + max(live_by - withdrawn_at, 0) * 2 / 3


def token_limit(configured: int | None, refused: int | None, accepted_since: int) -> float:
    """How many prompt tokens may be enqueued, given the latest amount that was `refused`.

    The learned limit grows back, since another program may have been using the quota.
    """
    learned = math.inf if refused is None else refused / 2 * 1.25 ** min(accepted_since, 100)
    return min(configured or math.inf, learned)


class BudgetShare:
    """Keeps what batches hold within a share of what is left of each budget."""

    def __init__(self, held: Counter[BudgetKey], share: Decimal) -> None:
        self._held, self._share = held, share

    def take(self, budgets: Sequence[BudgetState], hold: int) -> Fit:
        """Count a hold against its budgets if it fits the share of each."""
        if not hold:
            return "yes"
        capped = [(each, each.cap) for each in budgets if each.cap is not None]
        if any(not each.could_fit(hold) or hold > self._share * cap for each, cap in capped):
            return "never"
        for each, cap in capped:
            held = self._held[BudgetKey(each.scope, each.period)]
            # One line at a time may use the last of a budget.
            if held and held + hold > self._share * (cap - each.used):
                return "later"
        self._held.update({BudgetKey(each.scope, each.period): hold for each in budgets})
        return "yes"
