"""From the items of a `map` to their requests."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel

from sluiceway.errors import InvalidRequest
from sluiceway.schemas import Request

Item = str | Mapping[str, Any]
Built = tuple[Request, type[BaseModel] | None]


def named(items: Any) -> Any:
    """Turn a series into a dict, by its index or else by position. Leave anything else as it is."""
    if isinstance(items, Mapping):
        return items
    import narwhals.stable.v2 as nw

    series = nw.from_native(items, allow_series=True, pass_through=True)
    if isinstance(series, nw.DataFrame | nw.LazyFrame):
        raise InvalidRequest("map takes a dict or one column. For a whole table, use `run`")
    if not isinstance(series, nw.Series):
        return items
    index = nw.maybe_get_index(series)
    names = range(len(series)) if index is None else index
    by_name = dict(zip(names, series.to_list(), strict=True))
    if len(by_name) < len(series):
        raise InvalidRequest("map names each answer by the index, and this one repeats a label")
    return by_name


def build_all(
    items: Mapping[Any, Item],
    shared: Mapping[str, Any],
    build: Callable[[Mapping[str, Any]], Built],
) -> list[Built]:
    """Check every item now, so that nothing is stored if one is bad."""
    if not isinstance(items, Mapping):
        raise InvalidRequest("map takes a dict from names to prompts or request fields")
    built = []
    for name, item in items.items():
        try:
            built.append(build(_fields(str(name), item, shared)))
        except InvalidRequest as error:
            raise InvalidRequest(f"item {name!r:.100}: {error}") from None
    return built


def _fields(entity: str, item: Item, shared: Mapping[str, Any]) -> Mapping[str, Any]:
    own: Any = {"prompt": item} if isinstance(item, str) else item
    if not isinstance(own, Mapping):
        raise InvalidRequest("must be a prompt, or a dict of request fields")
    fields: dict[str, Any] = {"entity": entity, **shared, **own}
    if isinstance(shared.get("variables"), Mapping) and isinstance(own.get("variables"), Mapping):
        fields["variables"] = {**shared["variables"], **own["variables"]}
    return fields
