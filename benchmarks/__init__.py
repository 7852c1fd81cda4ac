"""Measurements of the whole system, on real servers and real workers."""
