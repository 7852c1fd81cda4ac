"""The typed door to the same jobs that `generate.delay()` makes."""

from sluiceway.client.asynchronous import AsyncClient, AsyncJob
from sluiceway.client.blocking import Client, Job

__all__ = ["AsyncClient", "AsyncJob", "Client", "Job"]
