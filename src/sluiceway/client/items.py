"""From the items of a `map` to their requests."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from sluiceway.errors import InvalidRequest
from sluiceway.schemas import MAX_NAME, Request

Item = str | Mapping[str, Any]
Built = tuple[Request, type[BaseModel] | None]


def build_all(
    items: Mapping[Any, Item],
    shared: Mapping[str, Any],
    build: Callable[[Mapping[str, Any]], Built],
) -> Iterator[Built]:
    """Check every item now, so that nothing is stored if one is bad.

    Most are a bare prompt. If a larger one has passed, its request is copied when it is needed,
    and the shared fields, schema and all, are not checked once more.
    """
    if not isinstance(items, Mapping):
        raise InvalidRequest("map takes a dict from names to prompts or request fields")
    entities = [shared.get("entity", str(name)) for name in items]
    is_rendered = "system_template" in shared  # Then each may come out differently.
    prompts = ["" if is_rendered else _bare_prompt(item) for item in items.values()]
    built: dict[int, Built] = {}
    pattern, largest = 0, 0
    for place, (name, item) in enumerate(items.items()):
        size = _size_if_sound(prompts[place], entities[place])
        if not size or size > largest:
            try:
                built[place] = build(_fields(entities[place], item, shared))
            except InvalidRequest as error:
                raise InvalidRequest(f"item {name!r:.100}: {error}") from None
        if size > largest:
            pattern, largest = place, size
    return (
        built.get(place) or _copy(built[pattern], prompt, entity)
        for place, (prompt, entity) in enumerate(zip(prompts, entities, strict=True))
    )


def _fields(entity: str, item: Item, shared: Mapping[str, Any]) -> Mapping[str, Any]:
    own: Any = {"prompt": item} if isinstance(item, str) else item
    if not isinstance(own, Mapping):
        raise InvalidRequest("must be a prompt, or a dict of request fields")
    fields: dict[str, Any] = {"entity": entity, **shared, **own}
    if isinstance(shared.get("variables"), Mapping) and isinstance(own.get("variables"), Mapping):
        fields["variables"] = {**shared["variables"], **own["variables"]}
    return fields


def _bare_prompt(item: Item) -> str:
    prompt = item.get("prompt") if isinstance(item, dict) and len(item) == 1 else item
    return prompt if type(prompt) is str else ""


def _size_if_sound(prompt: str, entity: Any) -> int:
    """In bytes, or 0 if anything but their size might be wrong with them."""
    is_name = type(entity) is str and 0 < len(entity) <= MAX_NAME and entity.isprintable()
    if not prompt or prompt.isspace() or not (is_name or entity is None):
        return 0
    try:
        return len(prompt.encode()) + len((entity or "").encode())
    except UnicodeEncodeError:
        return 0


def _copy(pattern: Built, prompt: str, entity: str | None) -> Built:
    request, model = pattern
    messages = [*request.messages[:-1], {"role": "user", "content": prompt}]
    return request.model_copy(update={"messages": messages, "entity": entity}), model
