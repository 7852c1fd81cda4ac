"""Anthropic's Messages API as a way in, for a job that a provider of another dialect answers.

Its requests are translated into chat form, and our replies, events and errors into its forms.
"""
