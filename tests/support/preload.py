"""Does once, in the fork server, the loading that each new worker would otherwise repeat."""

import gc
import pkgutil
from importlib import import_module

from pydantic import BaseModel

PACKAGES = ("sluiceway.features", "sluiceway.providers", "sluiceway.worker")
MODULES = (
    "sluiceway.cli.commands.processes",
    "sluiceway.cli.commands.serve",
    "sluiceway.server.process",
    "sluiceway.tasks.worker",
    "sluiceway.tasks._compat.backend",
    "sluiceway.tasks._compat.request",
    "sluiceway.tasks._compat.transport",
    "sluiceway.money.catalogue",
    "tests.support.stack",
    # What libraries import only when they are first used.
    "billiard.pool",
    "celery.app.events",
    "celery.app.log",
    "celery.concurrency.thread",
    "celery.events.dispatcher",
    "celery.worker.autoscale",
    "celery.worker.components",
    "celery.worker.consumer",
    "celery.worker.strategy",
    "charset_normalizer",
    "encodings.idna",
    "httpcore2",
    "psycopg",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
)


def build_validators(model):
    for subclass in model.__subclasses__():
        if subclass.__module__.startswith("sluiceway"):
            subclass.model_rebuild()
        build_validators(subclass)


for package in PACKAGES:
    for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        import_module(module.name)
for name in MODULES:
    import_module(name)
build_validators(BaseModel)
gc.freeze()  # Or each child's first collection would copy every page.
