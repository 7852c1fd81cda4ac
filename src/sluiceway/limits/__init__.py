"""Providers' quotas, concurrency and breakers, which all workers share through Redis."""
