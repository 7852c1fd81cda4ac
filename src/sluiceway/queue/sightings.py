"""What Redis remembers of recent prompts' prefixes. Losing it costs only some cache misses.

It is two hashes. When the newer is full it replaces the older, so memory has a bound however many
jobs wait, and what is still in use is carried over as it is written again. Processes do not lock
each other out: of two that note one prefix at the same moment, only one is counted.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

from pydantic_core import from_json, to_json

from sluiceway.redis.client import Command, Script
from sluiceway.requests.outline import Outline
from sluiceway.requests.sharing import Habits, Seen, Sighting, name_of_habits

MAX_ENTRIES = 50_000  # In each hash, at about 130 bytes.
_HASHES = ("sluiceway:prefixes:newer", "sluiceway:prefixes:older")
_TURN_OVER = Script(__package__, "turn_over")


class SeenQuery:
    """The commands that read what is known of some prompts, and write it back once changed."""

    def __init__(self, prompts: Iterable[Outline]) -> None:
        prompts = list(prompts)
        self._habits = {name_of_habits(prompt) for prompt in prompts}
        self._names = [*self._habits, *{cut.name for each in prompts for cut in each.cuts}]
        self.reads: list[Command] = [("HMGET", key, *self._names) for key in _HASHES]

    def seen(self, replies: Sequence[Sequence[bytes | None]]) -> Seen:
        seen = Seen()
        for name, newer, older in zip(self._names, *replies, strict=True):
            if (stored := newer or older) and name in self._habits:
                seen.habits[name] = Habits(*from_json(stored))
            elif stored:
                seen.sightings[name] = Sighting(*from_json(stored))
        return seen

    def writes(self, seen: Seen) -> list[Command]:
        entries = (seen.sightings | seen.habits).items()
        fields = ((name, to_json([*vars(each).values()])) for name, each in entries)
        return [("HSET", _HASHES[0], *chain(*fields)), _TURN_OVER(_HASHES, MAX_ENTRIES)]
