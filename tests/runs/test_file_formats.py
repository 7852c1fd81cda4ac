"""Each format that `run` reads or writes gives what a clean CSV file would."""

import csv
import gzip
import io
import json
import zipfile
from datetime import date, datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from sluiceway import InvalidRequest, JobFailed, Reply, Settings
from sluiceway.runs.options import RunOptions
from sluiceway.runs.reading import read_file
from sluiceway.runs.writing import Output
from tests.support.workbooks import as_workbook

COLUMNS = ["Order ID", "Placed", "Parcels", "Tracking", "Note"]
ORDERS = [
    ["007", date(2031, 3, 4), 2, 9_007_199_254_740_993, "+49 30 1234"],
    ["010", date(2031, 12, 1), None, 12, '=Zoë said "no",\ntwice'],
]
TEMPLATE = "{{ order_id }}|{{ placed }}|{{ parcels }}|{{ tracking }}|{{ note }}"
PROMPTS = [
    "007|2031-03-04|2|9007199254740993|+49 30 1234",
    '010|2031-12-01||12|=Zoë said "no",\ntwice',
]
OBJECTS = [dict(zip(COLUMNS, order, strict=True)) for order in ORDERS]


def as_csv(rows, **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode()


def as_json_lines(objects):
    return "".join(json.dumps(each, default=str) + "\n" for each in objects).encode()


def as_parquet(table):
    pq.write_table(table, file := io.BytesIO())
    return file.getvalue()


def as_people_keep_it(book):
    """Ids are numbers that are shown with zeros, and the long number was typed as text."""
    sheet = book["Orders"]
    sheet["A4"], sheet["A5"], sheet["D4"] = 7, 10, "9007199254740993"
    sheet["A4"].number_format = sheet["A5"].number_format = "000"
    sheet["H40"].number_format = "0.00"
    book["Lookups"].sheet_state = "hidden"


INPUTS = {
    "in.csv": as_csv([COLUMNS, *ORDERS]),
    "in.tsv.gz": gzip.compress(as_csv([COLUMNS, *ORDERS], delimiter="\t")),
    "in.jsonl": as_json_lines(OBJECTS),
    "in.jsonl.gz": gzip.compress(as_json_lines(OBJECTS)),
    "in.json": json.dumps(OBJECTS, default=str, indent=2).encode("utf-8-sig"),
    "one-line": json.dumps(OBJECTS, default=str).encode(),
    "in.parquet": as_parquet(pa.Table.from_pylist(OBJECTS)),
    # pandas makes floats of a column with gaps, and midnights of dates.
    "pandas.parquet": pd.DataFrame(OBJECTS).astype({"Placed": "datetime64[ns]"}).to_parquet(),
    "in.xlsx": as_workbook(
        as_people_keep_it,
        Orders=[["Orders of 2031"], [], COLUMNS, *ORDERS],
        Lookups=[["a"]],
        Sheet3=[],
    ),
}


@pytest.fixture
def read(tmp_path):
    spools = []

    def read(name, content, template=None, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        if template:
            (options.setdefault("template", tmp_path / "ask.j2")).write_text(template)
        spools.append(read_file(tmp_path / name, Settings(), RunOptions(run="r", **options)))
        return spools[-1]

    yield read
    for spool in spools:
        spool.close()


@pytest.fixture
def write(tmp_path):
    def write(name, spool, *outcomes):
        outcomes = outcomes or [reply()] * len(spool)
        write.warnings = Output(tmp_path / name).write(
            spool.layout, zip(spool, outcomes, strict=True)
        )
        return tmp_path / name

    return write


def reply(text="Fine", **fields):
    return Reply(job_id="j", text=text, source="provider", cost_usd="0.000011", **fields)


def prompts(spool):
    return [row.request.messages[-1]["content"] for row in spool]


def sheet_rows(path):
    header, *rows = openpyxl.load_workbook(path).active.iter_rows()
    return [dict(zip((cell.value for cell in header), row, strict=True)) for row in rows]


@pytest.mark.parametrize("name", INPUTS)
def test_every_format_gives_the_same_prompts_and_keys(read, write, name):
    spool = read(name, INPUTS[name], TEMPLATE, key_column="order id")
    assert prompts(spool) == PROMPTS
    assert [row.key for row in spool] == ["007", "010"]
    assert "'parcels' is empty in 1 row" in spool.warnings[-1]
    lines = map(json.loads, write("out.jsonl", spool).read_text().splitlines())
    assert [(line["Order ID"], line["Note"]) for line in lines] == [(o[0], o[4]) for o in ORDERS]


@pytest.mark.parametrize("name", [name for name in INPUTS if not name.endswith(("csv", "jsonl"))])
def test_a_file_that_is_cut_short_is_refused(read, name):
    with pytest.raises(InvalidRequest, match=name):
        read(name, INPUTS[name][:-12], TEMPLATE)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(codec="utf-8") | st.sampled_from('\r\n\ufeff\0 ",;\t'), max_size=30))
@example("a\r\nb\rc\n\ufeffd \x85\u2028")
@example("öބ⯅")
def test_any_text_in_a_quoted_cell_is_read_byte_for_byte(read, text):
    content = as_csv([["id", "text"], ["1", "first"], ["2", text]], quoting=csv.QUOTE_ALL)
    assert prompts(read("in.csv", content, "<{{ text }}>"))[1] == f"<{text}>"


def test_a_row_of_totals_is_named_and_an_empty_column_refused(read):
    content = "id,text,note\n1,Late,\n2,Lost,\nTotal,,\n"
    assert read("in.csv", content, "Classify {{ text }}").warnings == [
        "'text' is empty in 1 row, sent all the same: line 4."
    ]
    with pytest.raises(InvalidRequest, match=r"'note'.* in every row"):
        read("in.csv", content, "Classify {{ note }}")
    with pytest.raises(InvalidRequest, match=r"'txet'.* in every row.*'text'"):
        read("in.jsonl", '{"text": "Late"}', "Classify {{ txet }}")
    assert len(read("in.csv", content, "Classify {{ note }}", limit=2)) == 2


def test_a_template_gets_lists_and_objects_as_they_are(read):
    line = '{"body": "Pick", "choices": {"text": ["a", "b"]}, "priority": 1}'
    [row] = read("in.jsonl", line, "{{ body }} {{ choices.text | join('/') }}")
    assert (row.request.messages[0]["content"], row.request.priority) == ("Pick a/b", "low")


def test_members_beside_a_prompt_are_carried_along(read, write):
    objects = [
        {"prompt": "a", "label": 1, "text": "x"},
        {"prompt": "b", "prompt_id": "p", "body": []},
    ]
    spool = read("in.jsonl", as_json_lines(objects))
    first, second = map(json.loads, write("out.jsonl", spool).read_text().splitlines())
    assert list(first) == list(second)
    assert (first["label"], first["input_text"], first["text"]) == (1, "x", "Fine")
    assert (second["label"], second["prompt_id"], second["body"]) == (None, "p", [])
    header = write("out.csv", spool).read_text("utf-8-sig").splitlines()[0]
    assert header.startswith("key,prompt,label,text,prompt_id,body,answer,")


@pytest.mark.parametrize(
    ("member", "advice"),
    [
        ("temprature", "`temperature`"),
        ("maxTokens", "`max_tokens`"),
        ("System", "`system`"),
        ("system_prompt", "`system`"),
        ("top_p", "`params`"),
        ("model", "`route`"),
    ],
)
def test_a_near_miss_of_a_field_is_refused(read, member, advice):
    with pytest.raises(InvalidRequest, match=f"line 1: {member}: .*{advice}"):
        read("in.jsonl", json.dumps({"prompt": "a", member: 1}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "it is empty"),
        ('[{"prompt": "a"}, "b"]', "item 2: not a JSON object"),
        ('[{"prompt": "a"} {"prompt": "b"}]', "item 2: a comma"),
        ('[{"prompt": "a"},]', "item 2: not JSON"),
        ('[{"prompt": "a"}]\n[{"prompt": "b"}]', "after the end"),
        ('[{"prompt": "a", "prompt": "b"}]', "given twice"),
        ('[{"text": "a"}]', "item 1: .*--prompt"),
    ],
)
def test_a_bad_array(read, content, message):
    with pytest.raises(InvalidRequest, match=message):
        read("in.json", content)


def test_an_array_larger_than_is_read_at_once(read):
    texts = [f"{number} " + "é]," * size for number, size in enumerate([9, 90_000, *range(400)])]
    assert prompts(read("in.json", json.dumps([{"prompt": text} for text in texts]))) == texts


def test_a_workbook_with_several_sheets_needs_one_named(read):
    content = as_workbook(March=[["prompt"], ["a"]], April=[["prompt"], ["b"]])
    for options in ({}, {"sheet": "May"}):
        with pytest.raises(InvalidRequest, match="--sheet one of: 'March', 'April'"):
            read("in.xlsx", content, **options)
    assert prompts(read("in.xlsx", content, sheet="april")) == ["b"]
    with pytest.raises(InvalidRequest, match="--sheet is for a workbook"):
        read("in.csv", "prompt\na", sheet="April")


def test_a_workbook_that_understates_its_size_is_read_whole(read):
    original = zipfile.ZipFile(io.BytesIO(as_workbook(Sheet=[["prompt"], ["a"], [0.1 + 0.7]])))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as edited:
        for name in original.namelist():
            edited.writestr(name, original.read(name).replace(b'"A1:A3"', b'"A1"'))
    assert prompts(read("in.xlsx", file.getvalue())) == ["a", "0.8"]


def test_a_column_of_messages(read):
    messages = [{"role": "user", "content": "a", "name": "zoe"}, {"role": "user", "content": "b"}]
    [row] = read("in.parquet", as_parquet(pa.table({"messages": [messages], "key": [7]})))
    assert (row.request.messages, row.key) == (messages, "7")


def test_parquet_output_keeps_the_inputs_types_and_types_the_answers(read, write):
    frame = pd.DataFrame(OBJECTS, index=pd.Index([5, 9], name="n")).astype({"Parcels": "Int8"})
    schema = {"properties": {"score": {}, "tags": {}, "mixed": {}}}
    spool = read("in.parquet", frame.to_parquet(), TEMPLATE, schema=schema)
    data = {"score": 1, "tags": ["é"], "mixed": {"a": 1}}
    path = write("out.parquet", spool, reply("\ud83d", data=data), JobFailed("No", "refusal", "k"))

    pd.testing.assert_frame_equal(pd.read_parquet(path)[COLUMNS], frame)
    good, failed = pq.read_table(path).to_pylist()
    assert (good["score"], good["tags"], good["mixed"]) == (1, ["é"], '{"a": 1}')
    assert (good["answer"], good["cost_usd"]) == ("\\ud83d", 0.000011)
    assert (failed["answer"], failed["error"], failed["score"]) == (None, "refusal: No", None)


def test_text_that_could_be_a_formula_is_marked_only_in_csv(read, write):
    spool = read("in.csv", INPUTS["in.csv"], TEMPLATE)
    notes = [order[4] for order in ORDERS]
    with write("out.csv", spool).open(encoding="utf-8-sig", newline="") as file:
        assert [row["Note"] for row in csv.DictReader(file)] == [f"'{note}" for note in notes]
    assert pq.read_table(write("out.parquet", spool))["Note"].to_pylist() == notes
    cells = [row["Note"] for row in sheet_rows(write("out.xlsx", spool))]
    assert [(cell.value, cell.data_type) for cell in cells] == [(note, "s") for note in notes]


def test_workbook_output_keeps_what_excel_would_change(read, write):
    spool = read("in.parquet", INPUTS["in.parquet"], TEMPLATE)
    awkward = " a\r\n\x1b_x000D_#N/A "
    path = write("out.xlsx", spool, reply(awkward), reply("x" * 40_000))
    first, _ = sheet_rows(path)
    expected = ["007", datetime(2031, 3, 4), 2, "9007199254740993"]
    assert [first[name].value for name in COLUMNS[:4]] == expected
    assert "1 cell had to be cut" in write.warnings[0]
    assert prompts(read("again.xlsx", path.read_bytes(), "{{ answer }}"))[0] == awkward


def test_a_date_before_excels_calendar_is_written_as_text(read, write):
    born = [date(1899, 12, 30), datetime(1815, 12, 10, 6), date(1900, 3, 1)]
    for value, expected in zip(born, [*map(str, born[:2]), datetime(1900, 3, 1)], strict=True):
        spool = read("in.parquet", as_parquet(pa.table({"prompt": ["Who?"], "born": [value]})))
        [row] = sheet_rows(write("out.xlsx", spool))
        assert row["born"].value == expected


@pytest.mark.parametrize(
    ("path", "format", "message"),
    [
        ("out.feather", None, "one of the endings"),
        ("out.csv.gz", None, "one of the endings"),
        ("out.parquet", "csv", "its ending says otherwise"),
        (None, "xlsx", "-o"),
    ],
)
def test_a_name_never_lies_about_the_format(tmp_path, path, format, message):
    with pytest.raises(InvalidRequest, match=message):
        Output(path and tmp_path / path, format)


def test_options_fill_in_only_what_a_row_leaves_unset(read):
    own = [{"role": "developer", "content": "Mine"}, {"role": "user", "content": "b"}]
    objects = [
        {"prompt": "a"},
        {"messages": own, "max_tokens": 5, "params": {"temperature": 0}},
        {"promt": "past the limit"},
    ]
    options = {"system": "Ours", "max_tokens": 9, "temperature": 0.5, "limit": 2}
    bare, full = (row.request for row in read("in.jsonl", as_json_lines(objects), **options))
    assert (bare.messages[0]["content"], bare.max_tokens, bare.temperature) == ("Ours", 9, 0.5)
    assert (full.messages, full.max_tokens, full.temperature) == (own, 5, None)
