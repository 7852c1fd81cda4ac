"""A recorded run as JSON Lines. Every later release has to read what this one writes.

    {"sluiceway_recording": 1, "run": "village", "check": "..."}
    {"id": "...", "request": {...}, "reply": {...}, ..., "check": "..."}    one for each job
    {"input": {...}, "check": "..."}                                       since format 2
    {"row": {...}, "key": "...", ..., "check": "..."}                      one for each of its rows
    {"end": true, "check": "..."}

`check` is a running CRC-32 of this line's other members and of the lines before it, so it finds
a line that was changed, lost or moved. It covers the values and not the bytes, so another
encoding or other line ends do no harm.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

from pydantic import ValidationError
from pydantic_core import from_json

from sluiceway.config.problems import describe
from sluiceway.errors import InvalidRequest
from sluiceway.features.replay.recorded import Record, Recorded, RecordedInput, RecordedRow
from sluiceway.runs.text import LONGEST_LINE, UnreadableLine
from sluiceway.schemas import Json

FORMAT = 2
MARK = "sluiceway_recording"
END = {"end": True}


def write_recording(
    run: str, jobs: Iterable[Recorded], shared: Iterable[RecordedInput | RecordedRow] | None = None
) -> Iterator[bytes]:
    """Write the jobs, and then the run's input. With no input, earlier releases can read it too."""
    header = {MARK: 1 if shared is None else FORMAT, "run": run}
    members = (job.stored() for job in jobs)
    input_members = (each.model_dump(exclude_defaults=True) for each in shared or ())
    crc = 0
    for record in chain([header], members, input_members, [END]):
        crc = _running_crc(record, crc)
        yield _line(record | {"check": f"{crc:08x}"})


def read_recording(lines: Iterable[str]) -> tuple[str, Iterator[Record]]:
    """Return the run's name and its records. Only their end shows that the file is whole."""
    records = _checked_records(lines)
    _, header = next(records)
    return str(header.get("run", "")), (_model(number, record) for number, record in records)


def _line(record: Json) -> bytes:
    # ASCII survives any shell's redirection, but its escapes take up to six times the room.
    for as_ascii in (True, False):
        if len(line := json.dumps(record, ensure_ascii=as_ascii) + "\n") < LONGEST_LINE:
            return line.encode()
    raise InvalidRequest(
        f"Job {record['id']} is too large for a recording"
        if "id" in record
        else "The run's input is too large for a recording"
    )


def _checked_records(lines: Iterable[str]) -> Iterator[tuple[int, Json]]:
    """Check and yield each record before the end mark, with its line's number."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())
    crc, number = None, 0
    for number, line in filled:
        record = _parse(line)
        if crc is None:
            _check_format(number, record or {})
        if record is None:
            raise UnreadableLine(number, "it is damaged or cut short")
        check = record.pop("check", None)
        if check != f"{(crc := _running_crc(record, crc or 0)):08x}":
            raise UnreadableLine(number, "it was changed, or a line before it is missing")
        if record == END:
            break
        yield number, record
    else:
        raise UnreadableLine(number + 1, "it is missing: the recording is cut short")
    if extra := next(filled, None):
        raise UnreadableLine(extra[0], "it comes after the end of the recording")


def _check_format(number: int, header: Json) -> None:
    if not isinstance(version := header.get(MARK), int):
        raise UnreadableLine(number, "a recording from `sluiceway replay export` begins otherwise")
    if version > FORMAT:
        raise InvalidRequest(
            f"it is a recording of format {version}, and this release reads up to format "
            f"{FORMAT}: upgrade Sluiceway"
        )


def _parse(line: str) -> Json | None:
    try:
        record = from_json(line, allow_inf_nan=False)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _model(number: int, record: Json) -> Record:
    try:
        if "input" in record:
            return RecordedInput.model_validate(record)
        return (RecordedRow if "row" in record else Recorded).model_validate(record)
    except ValidationError as error:
        raise UnreadableLine(number, describe(error, (), "field")) from None


def _running_crc(record: Json, before: int) -> int:
    return zlib.crc32(json.dumps(record).encode(), before)
