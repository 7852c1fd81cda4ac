"""Hugging Face data sets, which a run reads and writes as the Arrow tables that they hold."""

import secrets
import sys
from importlib import import_module
from typing import Any

from sluiceway.schemas import Json


def is_dataset(rows: Any) -> bool:
    datasets = sys.modules.get("datasets")  # Whoever has a data set has imported the library.
    return isinstance(rows, getattr(datasets, "Dataset", ()))


def arrow_table(dataset: Any) -> Any:
    """Return the rows in the data set's order, which after a shuffle is not its storage's."""
    return dataset.with_format("arrow")[:]


def name_classes(dataset: Any, column: str, records: list[Json]) -> None:
    """Replace the numbers of a `ClassLabel` column with their names. -1 stands for no label."""
    if names := getattr(dataset.features[column], "names", None):
        by_number = dict(enumerate(names))
        for record in records:
            record[column] = by_number.get(record[column])


def as_dataset(table: Any, like: Any = None, own_columns: tuple[str, ...] = ()) -> Any:
    """Wrap an Arrow table. Its `own_columns` keep the features that they have in `like`."""
    datasets, table = import_module("datasets"), table.replace_schema_metadata()
    fingerprint = secrets.token_hex(8)  # Without one, the library would hash every cell.
    if like is None:
        return datasets.Dataset(table, fingerprint=fingerprint)
    info = like.info.copy()
    info.features = datasets.Features.from_arrow_schema(table.schema)
    info.features.update({name: like.features[name] for name in own_columns})
    dataset = datasets.Dataset(table, info, like.split, fingerprint=fingerprint)
    if (format := like.format)["type"] != "custom":  # A transform knows nothing of the answers.
        dataset.set_format(format["type"], **format["format_kwargs"])
    return dataset
