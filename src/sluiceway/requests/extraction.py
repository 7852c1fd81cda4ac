"""Finding the JSON among a model's thoughts, code fences and prose, in one pass."""

import re
from collections import deque

MAX_CANDIDATES = 16

_TAG = r"<(?P<closing>/?)(?P<tag>think|thinking|thought|reasoning)>"
_FENCE = r"(?P<fence>```+(?:[\w+-]*+(?=\s)|json)?)"
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
# A bracket in prose opens nothing: what follows it has to look like data.
_OBJECT = r"""\{(?=\s*+(?:["'}]|\w++\s*+:))"""
_ARRAY = r'\[(?=\s*+(?:[-\d"{\[\]]|true|false|null))'

LANDMARK = re.compile(f"{_TAG}|{_FENCE}|{_OBJECT}|{_ARRAY}", re.IGNORECASE)
INSIDE_VALUE = re.compile(rf"{_STRING}|[{{}}\[\]]|{_TAG}|{_FENCE}", re.IGNORECASE)
SCALAR = re.compile(rf"\s*+({_STRING}|-?\d[\d.eE+-]*+|true|false|null)\s*+")


def candidates(text: str) -> list[str]:
    """The pieces that may be the answer, in order. Those in fences come alone, if there are any.

    A thought is never a candidate, nor is a value inside another one, however broken that is.
    """
    bare: deque[str] = deque(maxlen=MAX_CANDIDATES)
    fenced: deque[str] = deque(maxlen=MAX_CANDIDATES)
    position, in_fence = 0, False
    # A bare string or number counts only when it is all that follows a thought or fills a fence.
    if scalar := SCALAR.fullmatch(text):
        return [scalar[1]]
    while mark := LANDMARK.search(text, position):
        position = mark.end()
        if mark["fence"]:
            in_fence = not in_fence
            scalar = SCALAR.match(text, position)
            if in_fence and scalar and text.startswith("```", scalar.end()):
                fenced.append(scalar[1])
                position = scalar.end()
        elif mark["tag"]:
            if mark["closing"]:  # The server's template opened it, so all before was thought.
                bare.clear()
                fenced.clear()
                in_fence = False
            elif end := re.compile(f"</{mark['tag']}>", re.IGNORECASE).search(text, position):
                position = end.end()
            else:
                break
            if scalar := SCALAR.fullmatch(text, position):
                return [scalar[1]]
        else:
            position = _end_of_value(text, mark.start())
            (fenced if in_fence else bare).append(text[mark.start() : position])
    return list(fenced or bare)


def _end_of_value(text: str, start: int) -> int:
    depth = 0
    for mark in INSIDE_VALUE.finditer(text, start):
        if mark["tag"] or mark["fence"]:
            return mark.start()
        depth += (mark[0] in "{[") - (mark[0] in "}]")
        if depth == 0:
            return mark.end()
    return len(text)
