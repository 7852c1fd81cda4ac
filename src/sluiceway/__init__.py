"""A worker pool for LLM calls."""
