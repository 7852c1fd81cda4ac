"""The program that checks schemas, spoken to as its parent does."""

import json
import subprocess
import sys
from importlib.resources import files

STEPS = {"type": "array", "items": {"multipleOf": 0.1}}
EITHER = {"anyOf": [{"type": "string"}, {"properties": {"at": {"format": "date-time"}}}]}
QUESTIONS = [
    ("first_fit", STEPS, ["[0.25]", "[0.30000000000000004]"], "1"),
    ("explain", STEPS, ["[0.1, 0.25]"], "at $[1]: 0.25 is not a multiple of 0.1"),
    ("explain", EITHER, ['{"at": "2030-01-02T03:04"}'], "None"),
    ("explain", EITHER, ['{"at": "soon"}'], "at $.at:"),
    ("explain", {"$ref": "#"}, ["1"], "its own definition"),
    ("explain", {"$ref": "#/$defs/missing"}, ["1"], "points to nothing"),
    ("explain", {"type": 5}, ["1"], "not a JSON Schema"),
    ("first_fit", STEPS, ["[1]"], "0"),
]


def test_it_answers_every_line_whatever_came_before_and_ends_with_its_parent():
    lines = [json.dumps([name, json.dumps(s), texts, 10, 2**32]) for name, s, texts, _ in QUESTIONS]
    command = [sys.executable, str(files("sluiceway.validation") / "child.py")]
    done = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    )

    for line, (*_, expected) in zip(done.stdout.splitlines(), QUESTIONS, strict=True):
        (said,) = json.loads(line).values()
        assert expected in str(said)
