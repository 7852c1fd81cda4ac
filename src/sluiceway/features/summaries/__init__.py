"""Keeping the summaries of the ledger's past days up to date."""
