"""Reading rows that are objects: JSON Lines, a JSON array, or a list of dicts."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import lru_cache
from itertools import count
from typing import Any, TextIO

from sluiceway.config import Settings
from sluiceway.config.strict_json import parse_json, parse_json_at
from sluiceway.errors import InvalidRequest
from sluiceway.requests.build import ELSEWHERE, FIELDS
from sluiceway.runs.cells import as_text, is_empty, normalized
from sluiceway.runs.openai_batch import BatchLines, is_batch_line
from sluiceway.runs.prompts import guarded, is_conversation, messages_of, template_value
from sluiceway.runs.rows import BadLine, Entry, Layout, Wanted
from sluiceway.runs.text import BOM, LONGEST_LINE, UNDECODED, UnreadableLine, wrong_encoding
from sluiceway.schemas import Json

BLOCK = 1 << 16
MOST_COLUMNS = 2000
ONE_PER_LINE = "write each request as one JSON object on a line of its own, or all as one array"
PROMPT_FIELDS = ("prompt", "template", "messages")
# A data set may well have a `text`, `dimensions` or a `user` of its own.
ROW_FIELDS = FIELDS - {"texts", "dimensions", "user"}
NOT_SPACE = re.compile(r"[^\s\ufeff]")

# Carried along as data, these would look as if they had been sent.
MISPLACED = {
    "system_prompt": "did you mean `system`?",
    "temp": "did you mean `temperature`?",
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens"), "did you mean `max_tokens`?"),
    **dict.fromkeys(
        ("top_p", "stop", "seed", "tools", "tool_choice", "response_format", "reasoning_effort"),
        "put it in `params`",
    ),
}

Items = Iterable[tuple[int, Any]]  # Each object's number, and the object or why it is unreadable.


class Objects:
    """Each object is an OpenAI batch line, a template's variables, or request fields.

    Members that are not request fields are carried along, and become columns as they turn up.
    """

    def __init__(self, items: Items, unit: str, wanted: Wanted, settings: Settings) -> None:
        self.layout = Layout(unit=unit, shows_request=not wanted.is_data)
        self._items, self._wanted = items, wanted
        self._batch_lines = BatchLines(settings.providers)
        self._positions: dict[str, int] = {}

    def __iter__(self) -> Iterator[Entry | BadLine]:
        for number, item in self._items:
            try:
                yield item if isinstance(item, BadLine) else self._entry(number, item)
            except InvalidRequest as error:
                yield BadLine(number, str(error))

    def warnings(self) -> list[str]:
        return self._batch_lines.warnings()

    def _entry(self, number: int, item: Any) -> Entry:
        if not isinstance(item, Mapping):
            raise InvalidRequest(f"not a JSON object, but {as_text(item)[:40]!r}")
        members = {str(name): value for name, value in item.items()}
        attached = {name: _member(members, name) for name in self._wanted.attach}
        has_prompt = any(name in members for name in PROMPT_FIELDS)
        if self._wanted.is_data:
            variables = self._wanted.variables
            values = {name: template_value(name, _member(members, name)) for name in variables}
            fields: Json = {"variables": values}
            carried = members
        elif not has_prompt and is_batch_line(members):
            return Entry(number, self._batch_fields(members), attached=attached)
        else:
            fields, carried = _split(members)
            if not has_prompt:
                raise InvalidRequest("it has no `prompt`: add one, or give --prompt or --embed")
        if column := self._wanted.key_column:
            fields["key"] = as_text(_member(members, column)).strip()
            if not fields["key"]:
                raise InvalidRequest(f"its key, the member {column!r}, is missing or empty")
        return Entry(number, fields, self._cells(carried), attached)

    def _batch_fields(self, line: Json) -> Json:
        fields = self._batch_lines.fields(line)
        # OpenAI answers each line by itself, and samples unless the temperature is 0.
        return fields if fields.get("temperature") == 0 else fields | {"cache": False}

    def _cells(self, carried: Json) -> list[Any]:
        for name in carried:
            if name not in self._positions:
                if len(self._positions) == MOST_COLUMNS:
                    raise InvalidRequest(f"the rows have over {MOST_COLUMNS:,} different members")
                self._positions[name] = len(self._positions)
                self.layout.columns.append(name)
        return [carried.get(name) for name in self.layout.columns]


def _member(members: Json, wanted: str) -> Any:
    if wanted in members:
        return members[wanted]
    found = [name for name in members if normalized(name) == normalized(wanted)]
    if len(found) > 1:
        both = " and ".join(map(repr, found))
        raise InvalidRequest(f"the members {both} could both be {wanted!r}: rename one")
    return members[found[0]] if found else None


def _split(members: Json) -> tuple[Json, Json]:
    """Separate the request fields from the members that are only data."""
    fields, carried = {}, {}
    for name, value in members.items():
        if name == "model" and "job_id" in members:  # An earlier run's answer column.
            carried[name] = value
        elif name in ROW_FIELDS or name in ELSEWHERE:
            fields[name] = None if isinstance(value, float) and is_empty(value) else value
        elif advice := _mistake(name):
            raise InvalidRequest(f"{name}: unknown field, {advice}")
        else:
            carried[name] = value
    if is_conversation(fields.get("prompt")) and "messages" not in fields:
        fields["messages"] = messages_of(fields.pop("prompt"))
    if isinstance(variables := fields.get("variables"), Mapping):  # For the row's own template.
        fields["variables"] = {name: guarded(name, each) for name, each in variables.items()}
    return fields, carried


@lru_cache(maxsize=MOST_COLUMNS)
def _mistake(name: str) -> str | None:
    """Say what a member was meant to be, if its name is a slip or two away from a field's."""
    name = normalized(name)
    alike = [field for field in ROW_FIELDS if abs(len(field) - len(name)) <= 1]
    close = get_close_matches(name, alike, n=1, cutoff=0.8)
    if close and name != "reply":  # One letter from `replay`, and a common name for a label.
        return f"did you mean `{close[0]}`?"
    return MISPLACED.get(name)


def json_lines(lines: Iterable[str]) -> Items:
    for number, line in enumerate(lines, 1):
        if not (text := line.removeprefix(BOM).strip()):  # Joined files have a mark each.
            continue
        if text == "{":
            raise UnreadableLine(number, f"this JSON runs over several lines: {ONE_PER_LINE}")
        try:
            yield number, parse_json(text)
        except json.JSONDecodeError as error:
            problem = f"not JSON at column {error.colno} ({error.msg}): {ONE_PER_LINE}"
            yield number, BadLine(number, problem)
        except ValueError as error:
            yield number, BadLine(number, str(error))


class JsonArray:
    """The items of an array of any size, parsed one at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        for number in count(1):
            try:
                mark = self._next_character()
                self._at += 1
                if mark not in ("[" if number == 1 else ",]") or not mark:
                    raise ValueError("a comma or the closing ] should come before it")
                if mark == "[" and self._next_character() == "]":
                    return
                if mark == "]":
                    if self._next_character():
                        raise ValueError(f"it comes after the end of the array: {ONE_PER_LINE}")
                    return
                item = self._item()
            except UnicodeError:
                raise UnreadableLine(number, wrong_encoding(self._file)) from None
            except ValueError as error:
                raise UnreadableLine(number, str(error)) from None
            yield number, item

    def _next_character(self) -> str:
        """Skip white space, and return what follows it: "" at the end of the file."""
        while not (found := NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _item(self) -> Any:
        self._next_character()
        while True:
            try:
                item, end = parse_json_at(self._text, self._at)
            except json.JSONDecodeError as error:  # It may only be incomplete.
                if len(self._text) - self._at > LONGEST_LINE or not self._read_more():
                    raise ValueError(f"not JSON ({error.msg})") from None
            else:
                if UNDECODED.search(self._text, self._at, end):
                    raise UnicodeError
                self._at = end
                return item

    def _read_more(self) -> bool:
        """Double the text that is held, so that a large item is parsed only a few times."""
        rest = self._text[self._at :]
        more = self._file.read(max(BLOCK, len(rest)))
        self._text, self._at = rest + more, 0
        return bool(more)
