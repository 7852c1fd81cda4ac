"""What a schema, a check of an answer and a request's shape may cost, through any way in."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sluiceway import InvalidRequest
from sluiceway.requests.build import build_request
from sluiceway.requests.structured import check_data, read_data
from sluiceway.requests.templates import Templates
from sluiceway.validation import CannotCheck, check_schema

MB = 1_000_000
INTEGER = {"type": "integer"}
# From each place in the text it reads to the end, in one call that nothing can interrupt.
QUADRATIC = {"pattern": "(?=.*z)a"}


def accepted(**fields):
    return build_request({"prompt": "Hello"} | fields, Templates([]))


def with_patterns(letters, first=100):
    patterns = [rf"^[{letters} .-]{{1,{first + n}}}!?$" for n in range(50)]
    return {"properties": {f"p{n}": {"pattern": each} for n, each in enumerate(patterns)}}


def doubling(keyword, leaf):
    steps = {str(n): {keyword: [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    return {"$ref": "#/$defs/0", "$defs": steps | {"40": leaf}}


def checkers():
    children = [each for each in psutil.Process().children() if each.status() != "zombie"]
    return [each for each in children if "child.py" in " ".join(each.cmdline())]


def memory():
    return sum(each.memory_info().rss for each in (psutil.Process(), *checkers()))


def test_fifty_patterns_take_a_few_megabytes():
    accepted(schema={"pattern": r"^\w+ \w+$"})
    before = memory()
    for first in range(100, 350, 50):
        schema = accepted(schema=with_patterns(r"\w", first)).json_schema
        check_data(dict.fromkeys(schema["properties"], "Plain words."), schema)
    assert memory() - before < 5 * 10 * MB


@pytest.mark.parametrize(("pattern", "good", "bad"), [(r"^\w+$", "a_1", "é"), (r"^\d$", "3", "٣")])
def test_word_characters_and_digits_are_ascii(pattern, good, bad):
    check_data(good, {"pattern": pattern})
    with pytest.raises(ValueError, match="does not match"):
        check_data(bad, {"pattern": pattern})


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits a process's memory")
def test_a_schema_that_compiles_to_too_many_bytes_is_refused():
    few = dict(list(with_patterns(r"\p{L}")["properties"].items())[:12])  # Within the time limit.
    with pytest.raises(InvalidRequest, match=r"^schema: .* too much memory"):
        accepted(schema={"properties": few})
    accepted(schema={"properties": {"p0": few["p0"]}})


def test_a_check_that_takes_too_long_is_stopped_and_holds_up_no_other():
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(read_data, json.dumps("a" * 60_000), QUADRATIC)
        answered = 0
        while not slow.done():
            answered += read_data("1", INTEGER)
    with pytest.raises(CannotCheck, match="too long"):
        slow.result()
    assert answered > 20


def test_references_that_double_at_each_step_are_checked():
    assert read_data("7", accepted(schema=doubling("allOf", INTEGER)).json_schema) == 7
    with pytest.raises(ValueError, match="does not fit") as caught:  # It fails in 2**40 ways.
        read_data('"seven"', doubling("anyOf", INTEGER))
    assert not isinstance(caught.value, CannotCheck)


def test_a_look_around_and_unevaluated_properties_are_checked():
    schema = {"properties": {"a": {"pattern": r"^(?!\.)[\d.]+$"}}, "unevaluatedProperties": False}
    accepted(schema=schema, fallback={"a": "1.5"})
    for wrong in ({"a": ".5"}, {"b": 1}):
        with pytest.raises(InvalidRequest, match="fallback: does not fit"):
            accepted(schema=schema, fallback=wrong)


def test_a_reference_to_a_file_is_not_followed(tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    for schema in ({"$ref": path.as_uri()}, {"$id": f"{tmp_path.as_uri()}/", "$ref": path.name}):
        with pytest.raises(ValueError, match="not local"):
            check_schema(schema)


def test_a_checker_that_was_killed_is_replaced():
    assert read_data("1", INTEGER) == 1
    for each in (killed := checkers()):
        each.kill()
    assert killed
    assert read_data("2", INTEGER) == 2


def test_many_threads_share_a_few_checkers_and_each_gets_its_own_verdict():
    with ThreadPoolExecutor(20) as threads:
        numbers = threads.map(lambda n: read_data(f"[{n}] [-1]", {"const": [n]}), range(100))
    assert list(numbers) == [[n] for n in range(100)]
    assert len(checkers()) <= 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_starts_a_checker_of_its_own():
    read_data("1", INTEGER)
    if (pid := os.fork()) == 0:
        try:
            os._exit(read_data("10", INTEGER) + len(checkers()))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 11


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        (lambda: {"schema": {"enum": ["x" * 256_000]}}, "^schema: .* 256 KB"),
        (lambda: {"params": {"stop": [0] * 1_000_001}}, "1,000,000 values"),
        (
            lambda: {"prompt": None, "messages": [{"role": "user", "content": ""}] * 300_000},
            "lists",
        ),
    ],
)
def test_a_request_of_too_many_parts_is_refused(fields, limit):
    with pytest.raises(InvalidRequest, match=limit):
        accepted(**fields())


def test_the_largest_schema_is_accepted():
    text = {"type": "string", "maxLength": 20}
    schema = {"type": "object", "properties": {f"field_{n}": text for n in range(5_000)}}
    accepted(schema=schema, fallback={"field_1": "Fits"})
