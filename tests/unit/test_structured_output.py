"""Schemas, and the data in a model's text."""

import copy
import datetime
import enum
import json
import time
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from sluiceway.requests.strict import strict_form
from sluiceway.requests.structured import check_data, read_data, wrapped
from sluiceway.testing.simulator import Simulator
from sluiceway.validation import check_schema

DRAFT_4 = "http://json-schema.org/draft-04/schema#"

KM = {"type": "object", "properties": {"km": {"type": "integer"}}, "required": ["km"]}
seeded = settings(derandomize=True, database=None, deadline=None)


class Mood(enum.Enum):
    CALM = "calm"
    ANGRY = "angry"


class Place(BaseModel):
    name: str
    inside: "Place | None" = None


class Visit(BaseModel):
    place: Place
    day: datetime.date
    mood: Mood = Mood.CALM
    nights: int = 1
    note: str | None = None


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    "text",
    [
        '{"km": 1006}',
        '<think>Maybe {"km": 1}</think>\n```json\n{"km": 1006}\n```',
        '<THINKING>```json\n{"km": 1}\n```</THINKING>{"km": 1006}',
        'The template opened this thought: ```{"km": 1}```</think>{"km": 1006}',
        'Sure! It\'s {"km": 1006}, says [1]. Anything {else}?',
        'Not {"km": 1} but {"km": 1006}',
        'In [0, 2000) lies\n```\n{"km": 1006}\n```\nas in {"km": 1}',
        '```json\n{"km": 1006}',
        '\ufeff{"km": 1006}',
    ],
)
def test_the_answer_is_found(text):
    assert read_data(text, KM) == {"km": 1006}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('<think>Maybe {"km": 1}', "no JSON"),
        ('<think>Maybe {"km": 1}</think>I do not know.', "no JSON"),
        ("", "no JSON"),
        ('{"legs": [{"km": 1}, ', "not valid JSON"),
        ('{"a": oops, "b": {"km": 1}}', "not valid JSON"),
        ('{answer: {"km": 1}}', "not valid JSON"),
        ('{"trip": {"km": 1}}', '"km" is a required property'),
        ('Like {"km": 1}:\n```json\n{"km": "far"}\n```', r'at \$.km: "far" is not of type'),
        ('{"km": 1, "x": NaN}', "NaN"),
        ('{"km": 1e999}', "NaN"),
        ('{"km": 1, "\\ud800": 1}', "surrogate"),
        pytest.param('{"km": ' + "9" * 5000 + "}", "not valid JSON", id="long number"),
        pytest.param("[" * 65 + "]" * 65, "64 levels", id="deep"),
        pytest.param("[" * 10**5 + "]" * 10**5, "64 levels", id="very deep"),
    ],
)
def test_what_is_no_answer(text, problem):
    with pytest.raises(ValueError, match=problem):
        read_data(text, KM)


@pytest.mark.parametrize("form", ["{}", "<think>1</think> {}", "So:\n```json\n{}\n```", "```{}```"])
@pytest.mark.parametrize("value", ["<think> ```", 7, True, None, ["a"], {"a": "</think>```}"}])
def test_any_json_value_can_be_the_answer(form, value):
    assert read_data(form.format(json.dumps(value)), {}) == value


@pytest.mark.parametrize(
    "piece", ["{", "[", '{"', '["\\', "[]", "<think>", "</think>", "`", "``` ", '```"', "{ ", "{a"]
)
def test_reading_takes_linear_time(piece):
    def seconds(pieces):
        started = time.thread_time()
        with pytest.raises(ValueError, match=r"JSON|levels|not of type"):
            read_data(piece * pieces, KM)
        return time.thread_time() - started

    # Ten times the text would take a hundred times as long, if each piece were read for each other.
    assert seconds(50_000) < 40 * seconds(5_000) + 0.05


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@seeded
@given(values, st.booleans())
def test_data_comes_back_unchanged(value, escaped):
    text = json.dumps({"value": value}, ensure_ascii=escaped)
    assert read_data(f"<think>[1]</think>Here:\n```json\n{text}\n```", {}) == {"value": value}


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"type": "text"}, "not a JSON Schema"),
        ({"properties": {"a": {"pattern": "("}}}, r"at \$.properties.a.pattern"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "too old"),
        ({"$schema": DRAFT_4, "patternProperties": {"(": {}}}, 'not a "regex"'),
        ({"$schema": 7}, "not a JSON Schema"),
        ({"const": {1, 2}}, "not a JSON Schema"),
        ([], "not a JSON Schema"),
        (holding(a={"$ref": "other.json"}), "not local"),
        (holding(a={"$ref": "#/$defs/missing"}), "points to nothing"),
        (holding(a={"$ref": "#/required/x"}), "points to nothing"),
        (holding(a={"$ref": "#/required"}), "not a JSON Schema"),
        (holding(a={"$ref": "#/parts/b"}) | {"parts": {"b": {"$ref": "b.json"}}}, "not local"),
        ({"$ref": "#"}, "its own definition"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}}, "its own definition"),
    ],
)
def test_a_bad_schema_is_refused(schema, problem):
    with pytest.raises(ValueError, match=problem):
        check_schema(schema)


def test_a_schema_fetches_nothing():
    with Simulator() as server:
        with pytest.raises(ValueError, match="not local"):
            check_data({}, {"$ref": f"{server.url}/schema.json"})
        check_data({}, {"$schema": f"{server.url}/draft", "$id": f"{server.url}/own"})
        assert server.requests == []


def test_a_ref_is_only_a_ref_where_a_schema_stands():
    check_schema(holding(**{"$ref": {"const": {"$ref": "anything"}}}))


def test_an_older_draft_is_read_as_such():
    pair = {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "string"}]}
    with pytest.raises(ValueError, match=r"at \$\[0\]"):
        check_data([1], pair)
    closed = {"additionalProperties": False, "dependencies": {"a": {}, "b": ["a"]}}
    check_schema({"$schema": "http://json-schema.org/draft-04/schema#", **closed})


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2024-02-29T10:00:00Z", "2024-02-29"),
        ("time", "10:00:00", "25:00:00"),
        ("uuid", "12345678-1234-1234-1234-123456789abc", "1234"),
    ],
)
def test_formats_are_checked(name, good, bad):
    check_data(good, {"format": name})
    with pytest.raises(ValueError, match=name):
        check_data(bad, {"format": name})


def test_a_problem_is_told_briefly():
    with pytest.raises(ValueError, match=r'^at \$.km: .{,90} is not of type "integer"$'):
        check_data({"km": "far" * 10_000}, KM)


def test_a_model_has_a_strict_form_whose_answers_fit_it():
    schema = Visit.model_json_schema()
    untouched = copy.deepcopy(schema)
    strict = strict_form(schema)
    assert schema == untouched
    for node in (strict, strict["$defs"]["Place"]):
        assert node["required"] == list(node["properties"])
        assert node["additionalProperties"] is False
    assert strict["properties"]["nights"]["description"] == "(default: 1)"
    assert '"default"' not in json.dumps(strict)

    place = {"name": "Київ", "inside": {"name": "", "inside": None}}
    answer = {"place": place, "day": "2024-02-29", "mood": "calm", "nights": 1, "note": None}
    check_data(answer, strict)
    assert Visit(**read_data(json.dumps(answer), schema)).place.name == "Київ"


def test_a_recursive_model_gets_an_object_at_its_root():
    assert strict_form(Place.model_json_schema())["type"] == "object"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"type": "string"}},
        {"type": "object"},
        KM | {"required": []},
        KM | {"required": ["km", "unlisted"]},
        KM | {"additionalProperties": {"type": "string"}},
        holding(a={}),
        holding(a=True),
        holding(a={"type": "array"}),
        holding(a={"type": "array", "items": {"type": "string"}, "uniqueItems": True}),
        holding(a={"oneOf": [{"type": "string"}, {"type": "null"}]}),
        holding(a={"type": "string", "format": "uri"}),
        holding(a={"type": "string", "pattern": "^(?!x)"}),
        holding(a={"type": "integer", "enum": list(range(1001))}),
        holding(a={"type": "string"}, b={"$ref": "#/properties/a"}),
    ],
)
def test_what_has_no_strict_form(schema):
    check_schema(schema)
    assert strict_form(schema) is None


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^(\w+\s?)*$", "Revenue grew", "Revenue grew" * 20 + "!"),  # `re` would never end.
        (r"\d", "a1b", "ab"),
        (r"^(?!no)", "yes", "no"),
    ],
)
def test_a_pattern_is_searched_for(pattern, good, bad):
    schema = {"$schema": DRAFT_4, "pattern": pattern, "items": {"$ref": "#"}}
    check_data([good, 7], schema)
    with pytest.raises(ValueError, match="does not match"):
        check_data([bad], schema)


def test_a_problem_inside_an_optional_model_is_named():
    with pytest.raises(ValueError, match=r'^at \$.inside.inside: "name" is a required property'):
        check_data({"name": "a", "inside": {"name": "b", "inside": {}}}, Place.model_json_schema())


def test_unique_items_are_compared_as_json_and_not_each_with_each():
    unique = {"uniqueItems": True}
    check_data([1, True, [1], [True], "1", *({"n": n} for n in range(20_000))], unique)
    with pytest.raises(ValueError, match="non-unique"):
        check_data([{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}], unique)


def test_an_enum_with_no_type_is_strict():
    schema = {"type": "object", "properties": {"a": {"enum": ["x", None]}, "b": {"const": 1}}}
    properties = strict_form(schema | {"required": ["a", "b"]})["properties"]
    assert [each["type"] for each in properties.values()] == [["null", "string"], "integer"]


def test_unicode_classes_are_checked_here_and_described_to_the_model():
    word = {"type": "string", "pattern": r"^\p{L}+$"}
    names = {"patternProperties": {r"^\p{Lu}": word}, "additionalProperties": False}
    check_data({"Éa": "żółć"}, names)
    for wrong, problem in (({"Éa": "r2"}, "does not match"), ({"éa": "a"}, "not allowed")):
        with pytest.raises(ValueError, match=problem):
            check_data(wrong, names)

    strict = strict_form({"type": "object", "properties": {"a": word}, "required": ["a"]})
    assert strict["properties"]["a"].keys() == {"type", "description"}


@pytest.mark.parametrize(
    ("number", "step", "fits"),
    [(19.99, 0.01, True), (0.1 + 0.2, 0.1, True), (19.995, 0.01, False), (10**30 + 1, 2, False)],
)
def test_a_multiple_is_not_judged_by_float_division(number, step, fits):
    with nullcontext() if fits else pytest.raises(ValueError, match="not a multiple"):
        check_data(number, {"multipleOf": step})


def test_a_wrapped_schema_still_refers_to_itself_and_its_definitions():
    items = {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/leaf"}]}
    schema = wrapped({"type": "array", "items": items, "$defs": {"leaf": {"type": "integer"}}})
    check_data({"value": [1, [2, []]]}, schema)
    with pytest.raises(ValueError, match="value"):
        check_data({"value": [{"value": []}]}, schema)
