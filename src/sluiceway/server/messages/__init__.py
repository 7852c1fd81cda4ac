"""Anthropic's Messages API as a way in."""
