"""OpenAI's Responses API as a way in."""
