"""The one list of gates, and of a worker's features. A new reason to wait is added here."""

from typing import TYPE_CHECKING

from sluiceway.features.accounts.gate import AccountGate
from sluiceway.features.batches.gate import BatchGate
from sluiceway.features.cache.gate import TwinGate
from sluiceway.features.prompt_cache.gate import PrefixGate
from sluiceway.limits.gate import QuotaGate
from sluiceway.money.gate import BudgetGate
from sluiceway.queue.gate import IsolationGate

if TYPE_CHECKING:
    from sluiceway.worker.feature import Feature

# Where several gates hold a job back, the first of them explains its wait.
GATES = (BatchGate, AccountGate, BudgetGate, TwinGate, PrefixGate, IsolationGate, QuotaGate)


def features() -> list[type["Feature"]]:
    """Return the features in the order in which they look at a job. Only workers import them."""
    from sluiceway.features.accounts.check import AccountLimits
    from sluiceway.features.batches.manager import Batches
    from sluiceway.features.cache.check import AnswerCache
    from sluiceway.features.callers.check import Callers
    from sluiceway.features.concurrency import LearnedConcurrency
    from sluiceway.features.prompt_cache.check import PromptCache
    from sluiceway.features.replay.check import Replay
    from sluiceway.features.retention.check import TransientTexts
    from sluiceway.features.summaries.check import LedgerSummaries

    chores = [TransientTexts, LedgerSummaries, LearnedConcurrency]
    return [AccountLimits, Replay, Callers, AnswerCache, Batches, PromptCache, *chores]
