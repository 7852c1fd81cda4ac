"""Prices, budgets and the ledger. A call's money is held before it is sent, and settled after."""
