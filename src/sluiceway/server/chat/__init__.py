"""OpenAI's Chat Completions as a way in."""
