"""The connection to Redis, and the results, streams and cache in it. All of it may vanish."""
