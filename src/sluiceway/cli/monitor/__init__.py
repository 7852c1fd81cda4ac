"""Flower, fitted to jobs that live in SQL. Importing these modules needs the `flower` extra."""
