"""Recorded runs: replaying them, moving them between databases, and comparing two."""
