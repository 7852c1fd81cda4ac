"""Sharing answers between identical requests, from the cache or from a call in flight."""
