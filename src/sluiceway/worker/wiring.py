"""Every feature of a worker, in the order in which they look at a job."""

from sluiceway.worker.account_limits import AccountLimits
from sluiceway.worker.batches.manager import Batches
from sluiceway.worker.replaying import Replay
from sluiceway.worker.reuse import AnswerCache

FEATURES = (AccountLimits, Replay, AnswerCache, Batches)
