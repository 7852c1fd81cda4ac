"""Accounts: their limits, pauses, budgets and API keys."""
