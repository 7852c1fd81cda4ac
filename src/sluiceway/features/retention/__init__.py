"""Erasing jobs' texts, and deleting old jobs."""
