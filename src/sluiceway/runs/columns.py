"""The names of the answer columns, and what happens to an input column that has one of them.

An answer never moves aside for an input column. If it did, someone who compares `team` with their
own labels would be comparing the labels with themselves.
"""

from sluiceway.errors import InvalidRequest
from sluiceway.runs.cells import normalized
from sluiceway.runs.rows import Layout

Place = tuple[str, str | int]  # A column's group (`request`, `input`, `data`, `reply`) and name.

REPLY_TYPES = {"source": str, "degraded": bool, "model": str, "finish_reason": str}
STATUS_TYPES = {"state": str, "error": str, **REPLY_TYPES, "cost_usd": float, "job_id": str}
OPTIONAL = ("reasoning", "logprobs", "annotations", "vectors")  # Only if some reply has them.
VECTOR_STATUS = ("state", "error", "model", "job_id")  # The rest are a whole job's, not a row's.


def answer_names(layout: Layout) -> dict[Place, str]:
    """Name every column that the answers may need, in order."""

    def reply(*names: str) -> dict[Place, str]:
        return {("reply", name): layout.prefix + name for name in names}

    if layout.embeds:
        return reply("vector", *VECTOR_STATUS)
    first = reply("sample", "answer") if layout.has_samples else reply("answer")
    status = reply(*STATUS_TYPES)
    optional = reply(*(name for name in OPTIONAL if name != "vectors" or layout.has_vectors))
    # A schema's property may well be named `reasoning`, so the optional columns give way to it.
    taken = {normalized(name) for name in (first | status).values()}
    data: dict[Place, str] = {
        ("data", name): unused_name(layout.prefix + name, "data", taken)
        for name in layout.data_fields
    }
    optional = {place: unused_name(name, "reply", taken) for place, name in optional.items()}
    return first | data | status | optional


def replaced_columns(layout: Layout) -> set[int]:
    """Return the positions of an earlier run's answer columns, which the new answers replace.

    Raises `InvalidRequest` if any other input column has the name of an answer column, unless the
    layout renames such columns.
    """
    needed = set(map(normalized, answer_names(layout).values()))
    clashing = {at for at, name in enumerate(layout.columns) if normalized(name) in needed}
    if layout.renames_input:
        return clashing & _earlier_answers(layout)
    if own := sorted(clashing - _earlier_answers(layout)):
        names = ", ".join(repr(layout.columns[at]) for at in own)
        prefix = f"new_{layout.prefix}" if layout.prefix else "ai_"
        raise InvalidRequest(
            f"Both the input and the answers have a column named {names}. Rename the input's, or "
            f"give the answer columns a prefix: --prefix {prefix}"
        )
    return clashing


def unused_name(name: str, prefix: str, taken: set[str]) -> str:
    """Prefix the name until it is free, and add it to the normalized names that are `taken`."""
    while normalized(name) in taken:
        name = f"{prefix}_{name}"
    taken.add(normalized(name))
    return name


def _earlier_answers(layout: Layout) -> set[int]:
    """Find the columns that an earlier run added. They are known by their names and their order."""
    positions = {name: at for at, name in enumerate(layout.columns)}
    if "reply_answer" in positions and not layout.prefix:
        return set()  # Earlier releases used this name where `answer` was the user's own column.
    found: set[int] = set()
    for names in (("answer", *STATUS_TYPES), ("vector", *VECTOR_STATUS)):
        places = [positions.get(layout.prefix + name, -1) for name in names]
        if min(places) >= 0 and places == sorted(places):
            properties = range(places[0], places[1]) if names[0] == "answer" else ()
            optional = (positions.get(layout.prefix + name, -1) for name in OPTIONAL)
            found |= {*places, *properties, *(at for at in optional if at > places[-1])}
    return found
