"""Everything in SQL: jobs, the waiting line, the ledger and budgets."""
