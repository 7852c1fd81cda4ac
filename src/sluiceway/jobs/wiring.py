"""Every gate. Where several hold a job back, the first of them explains its wait."""

from sluiceway.jobs.account_gate import AccountGate
from sluiceway.jobs.batch_gate import BatchGate
from sluiceway.jobs.budget_gate import BudgetGate
from sluiceway.jobs.gate import IsolationGate
from sluiceway.jobs.quota_gate import QuotaGate
from sluiceway.jobs.twin_gate import TwinGate

GATES = (BatchGate, AccountGate, BudgetGate, TwinGate, IsolationGate, QuotaGate)
