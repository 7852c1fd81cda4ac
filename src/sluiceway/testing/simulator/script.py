"""Chooses the step for a request: the script, then the rules, then the mix of faults."""

import random
from collections import deque
from collections.abc import Sequence

from .options import Options
from .presets import resolve
from .steps import Step


class Script:
    def __init__(self) -> None:
        self._queue: deque[Step] = deque()
        self._rules: dict[str, deque[Step]] = {}

    def extend(self, steps: Sequence[Step]) -> None:
        self._queue.extend(_checked(steps))

    def add_rule(self, piece: str, steps: Sequence[Step]) -> None:
        if not steps:
            raise ValueError("A rule needs at least one step.")
        # A new dict, as the server's thread may be reading the old one.
        self._rules = {**self._rules, piece: _checked(steps)}

    def next_step(self, texts: Sequence[str], options: Options, dice: random.Random) -> Step:
        if self._queue:
            return self._queue.popleft()
        # Newest message first, so that a conversation's history does not shadow its question.
        for text in reversed(texts):
            for piece, steps in self._rules.items():
                if piece in text:
                    return steps.popleft() if len(steps) > 1 else steps[0]
        roll = dice.random()
        for name, share in options.faults.items():
            roll -= share
            if roll < 0:
                return name
        return options.default


def _checked(steps: Sequence[Step]) -> deque[Step]:
    for step in steps:
        resolve(step)
    return deque(steps)
