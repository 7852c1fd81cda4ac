"""Credentials that expire: where their tokens come from, and when they are renewed."""
