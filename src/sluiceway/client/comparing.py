"""`client.compare`: running variants over the same rows, each as an ordinary run."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

from sluiceway.client.running import Reserve, RowsRun
from sluiceway.errors import InvalidRequest
from sluiceway.runs import datasets
from sluiceway.runs.answers import Results
from sluiceway.runs.cells import normalized
from sluiceway.runs.comparing.comparison import compare
from sluiceway.runs.comparing.labels import Truth, check_properties, checked_truth, known_labels
from sluiceway.runs.comparing.variants import Costs, Outcome, Variant
from sluiceway.runs.options import new_name
from sluiceway.runs.runner import Workers
from sluiceway.schemas import Json
from sluiceway.sql.database import Database

FOR_ALL_VARIANTS = ("name", "limit", "truth", "dry_run")
NOT_COMPARED = {
    "samples": "a row's samples are not independent rows, and would make the interval too narrow",
    "embed": "vectors cannot agree with a label",
    "only_failed": "it would keep the answers of another prompt or model",
}


def compare_rows(
    backend: Workers,
    rows: Any,
    stop: threading.Event | None = None,
    reserve: Reserve = nullcontext,
    /,
    *,
    variants: Mapping[str, Mapping[str, Any]],
    truth: Mapping[str, str] | None = None,
    name: str | None = None,
    dry_run: bool = False,
    **shared: Any,
) -> Any:
    """Check every variant and the labels before anything is sent, and then run each in turn."""
    _check_variants(variants, shared)
    rows = list(rows) if isinstance(rows, Iterator) else rows
    name = new_name("compare") if name is None else name
    shared = {"redo": True} | shared  # Or a variant could be judged by its former model's answers.
    if isinstance(truth, Mapping) and any(map(_is_named_as_its_property, truth.items())):
        shared = {"prefix": "ai_"} | shared
    with ExitStack() as resources:
        runs: dict[str, RowsRun] = {}
        for variant, own in variants.items():
            try:
                run = RowsRun(backend, rows, name=f"{name}-{variant}", **_merged(shared, own))
            except InvalidRequest as error:
                raise InvalidRequest(f"The variant {variant!r}: {error}") from None
            run.comparison = name
            runs[variant] = resources.enter_context(closing(run))
        truth = checked_truth(truth or {}, run.layout.columns)
        for variant, each in runs.items():
            check_properties(truth, variant, each.spool.layout.data_fields)
        records = _records(rows, run, truth)
        known_labels(truth, records)  # Refuses a column that has no label in it.
        if dry_run:
            return {variant: each.estimate() for variant, each in runs.items()}
        compared = []
        for variant, each in runs.items():
            read = partial(_outcomes, backend.services.db, each.options.run)
            compared.append(Variant(variant, each.options.run, each.run(read, stop, reserve)))
    return compare(compared, records, truth)


def _check_variants(variants: Any, shared: Json) -> None:
    if not (
        isinstance(variants, Mapping)
        and len(variants) > 1
        and all(n and isinstance(n, str) and isinstance(v, Mapping) for n, v in variants.items())
    ):
        example = "{'small': {'route': 'small'}, 'large': {'route': 'large'}}"
        raise InvalidRequest(f"variants: give two or more names their options, as {example}")
    for own in variants.values():
        if option := min(own.keys() & FOR_ALL_VARIANTS, default=None):
            raise InvalidRequest(f"{option}: give it to `compare` itself, and not to one variant")
        for option, reason in NOT_COMPARED.items():
            if own.get(option) or shared.get(option):
                raise InvalidRequest(f"{option}: `compare` does not take it, since {reason}")


def _is_named_as_its_property(label: tuple[Any, Any]) -> bool:
    """Such a column would be in the way of the answers' column, unless that has a prefix."""
    return normalized(str(label[0])) == normalized(str(label[1]))


def _merged(shared: Json, own: Mapping[str, Any]) -> Json:
    """A variant's options replace the shared ones, but its `params` and `variables` add to them."""
    options = shared | dict(own)
    for one, other in (("prompt", "template"), ("system", "system_template")):
        if one in own or other in own:
            options |= {one: own.get(one), other: own.get(other)}
    for option in ("params", "variables"):
        if isinstance(shared.get(option), Mapping) and isinstance(own.get(option), Mapping):
            options[option] = {**shared[option], **own[option]}
    return options


def _records(rows: Any, run: RowsRun, truth: Truth) -> list[Json]:
    """Return the cells of the rows that are compared."""
    records = [run.layout.record(row) for row in run.spool]
    if datasets.is_dataset(rows):
        for column in set(truth.values()):
            datasets.name_classes(rows, column, records)
    return records


def _outcomes(db: Database, run: str, results: Results) -> list[Outcome]:
    costs = Costs(db, run)
    return [costs.outcome(result) for _, result in results]
