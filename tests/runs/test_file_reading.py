import gzip
import json
import tracemalloc

import pytest

from sluiceway.config import Settings
from sluiceway.config import file as settings_file
from sluiceway.errors import ConfigError, InvalidRequest
from sluiceway.runs.options import RunOptions
from sluiceway.runs.reading import read_file
from tests.support import ROOT

CLEAN = 'key,prompt\n007,"Où est le café, Zoë?"\nNA,"Two\nlines"\n'
SCHEMA = {"type": "object", "properties": {"mood": {"type": "string"}}}
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def settings():
    local = {"kind": "compatible", "model": "llama", "base_url": "http://127.0.0.1:1/v1"}
    return Settings(providers={"local": local, "spare": {"kind": "offline"}})


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(line) + "\n" for line in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def read(save, settings):
    batches = []

    def read(content, name=None, **options):
        path = save(name or ("in.jsonl" if isinstance(content, list) else "in.csv"), content)
        batches.append(read_file(path, settings, RunOptions(**{"run": "r"} | options)))
        return batches[-1]

    yield read
    for batch in batches:
        batch.close()


def prompts(batch):
    return [row.request.messages[-1]["content"] for row in batch]


def batch_line(custom_id="a", url="/v1/chat/completions", **body):
    body = {"messages": MESSAGES} | body
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace("\n", end).replace(f"Two{end}", "Two\n") for end in ("\r\n", "\r")),
        gzip.compress(CLEAN.encode("utf-16")),
        CLEAN.replace("key,prompt", " Key ,PROMPT,,"),
        "Tickets, March\n\n" + CLEAN + ",\n\n",
        'sep=;\nkey;prompt\n007;Où est le café, Zoë?\n;\nNA;"Two\nlines"',
        'key\tprompt\n007\tOù est le café, Zoë?\nNA\t"Two\nlines"\n',
        'key, prompt\n007, "Où est le café, Zoë?"\nNA, "Two\nlines"\n',
    ],
)
def test_a_table_as_people_save_it(read, content):
    batch = read(content)
    assert prompts(batch) == ["Où est le café, Zoë?", "Two\nlines"]
    assert [row.key for row in batch] == ["007", "NA"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_json_lines_as_people_save_them(read, encoding):
    content = '\r\n{"prompt": "Un café pour Zoë"}\r\n\r\n{"prompt": "Two"}'.encode(encoding)
    assert prompts(read(content, "in.txt")) == ["Un café pour Zoë", "Two"]


def test_a_prompt_that_names_an_encoding_does_not_choose_it(read):
    assert prompts(read("prompt\ncharset=windows-1252 café\n")) == ["charset=windows-1252 café"]


def test_another_encoding_must_be_named(read):
    content = "prompt\nПривет мир".encode("cp1251")
    with pytest.raises(InvalidRequest, match="--encoding"):
        read(content)
    assert prompts(read(content, encoding="cp1251")) == ["Привет мир"]


def test_a_late_windows_byte_is_read_or_refused(read):
    filler, late = (b"plain words " * 100 + b"\n") * 1000, "Un café\n".encode("cp1252")
    batch = read(b"prompt\n" + filler + late)
    assert prompts(batch)[-1] == "Un café"
    assert "Windows-1252" in batch.warnings[0]
    with pytest.raises(InvalidRequest, match=r"line 1003: .*--encoding"):
        read("prompt\nZoë\n".encode() + filler + late)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", ["", "a", "aa", "aaa"])
def test_a_large_cell_is_read_whole(read, encoding, shift):
    cell = shift + "привет😀 " * 40_000 + "end"
    assert prompts(read(f"prompt\n{cell}\n".encode(encoding))) == [cell]


def test_a_row_wins_over_the_options(read):
    content = 'prompt,priority,route,temperature\na,High,spare,"0,5"\nb,,,\n'
    own, default = (row.request for row in read(content, route="local", replay="old", run="new"))
    assert (own.priority, own.route, own.temperature) == ("high", "spare", 0.5)
    assert (default.priority, default.route) == ("low", "local")
    assert (default.replay, default.run) == ("old", "new")


@pytest.mark.parametrize("content", ["prompt,max_tokens\na,2000.0", [batch_line(max_tokens=2e3)]])
def test_a_whole_number_may_have_a_point(read, content):
    assert [row.request.max_tokens for row in read(content)] == [2000]


def test_a_template_over_the_columns(read, save):
    batch = read(
        "Ticket ID;Customer Name;priority\n007;{{ 7 * 7 }};1,5\n",
        template=save("t.j2", "{{ customer_name }} at {{ priority }}".encode("utf-16")),
        schema=save("s.json", json.dumps(SCHEMA).encode("utf-8-sig")),
        key_column="ticket id",
    )
    [row] = batch
    assert prompts(batch) == ["{{ 7 * 7 }} at 1,5"]
    assert (row.key, row.request.json_schema, row.request.priority) == ("007", SCHEMA, "low")
    assert row.cells == ["007", "{{ 7 * 7 }}", "1,5"]
    assert (batch.layout.delimiter, batch.layout.data_fields) == (";", ["mood"])


def test_a_short_row_must_reach_the_columns_of_the_template(read, save):
    template = save("t.j2", "{{ text }}")
    assert "Line 2" in read("id,text,note\n1,a\n", template=template).warnings[0]
    with pytest.raises(InvalidRequest, match="line 3: it ends before the column 'text'"):
        read("id,text\n1,a\nTotal\n", template=template)


def test_a_batch_body_becomes_our_fields(read):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    body = {"max_completion_tokens": 9, "temperature": 0, "seed": 1, "n": 1, "stop": None}
    [row] = read([batch_line(model="llama", response_format=response_format, **body)])
    assert row.request.stored() == {
        "key": "a",
        "run": "r",
        "messages": MESSAGES,
        "priority": "low",
        "route": "local",
        "max_tokens": 9,
        "temperature": 0,
        "schema": SCHEMA,
        "schema_options": {"name": "x"},
        "params": {"seed": 1},
    }


def test_unknown_models_leave_it_to_the_route_with_one_warning(read):
    batch = read([batch_line(model, model=model) for model in ("spare", "x", "y")])
    assert [row.request.route for row in batch] == ["spare", "default", "default"]
    assert batch.warnings == ["No provider has the name or model 'x', 'y', so the route decides."]


def test_keyless_rows_keep_their_job_keys_through_edits(read):
    before = [row.request.key for row in read("prompt\na\nb\na\n")]
    after = list(read("prompt\nnew\na\nedited\na\n"))
    assert len(set(before)) == 3
    assert [row.request.key in before for row in after] == [False, True, False, True]
    assert {row.key for row in after} == {None}


def test_job_ids_can_be_noted_while_going_through(read):
    batch = read([{"prompt": str(number)} for number in range(5)])
    for chunk in batch.chunks(2):
        batch.set_job_ids((row, f"job-{row.line}") for row in chunk)
    assert [row.job_id for row in batch] == [f"job-{line}" for line in range(1, 6)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([batch_line("a"), batch_line("b"), batch_line("a")], "line 3: .*'a'.* line 1"),
        ([batch_line(url="/v1/moderations")], "line 1: .*only /v1/chat/completions"),
        ([batch_line(n=2)], "body.n"),
        ([batch_line(None)], "custom_id"),
        ([{"promt": "a"}], "did you mean `prompt`"),
        ([{"prompt": "a", "route": "locl"}], "did you mean `local`"),
        ([{"prompt": "a", "run": "mine"}], "--run"),
        ([["a"]], "not a JSON object"),
        ([], "empty"),
        ("", "empty"),
        ("prompt\n", "no rows"),
        ("text,id\na,1\n", "no column 'prompt'.*'text', 'id'"),
        ("prompt,Prompt\na,b\n", "two columns are named 'prompt'"),
        ('prompt,id\n"a\nb",1\nc,2,3\n', "line 4: it has 3 cells"),
        ('prompt\na\n"never closed\nb\n', "line 3: a quote"),
        ("prompt,id\n,1\n", "line 2: its prompt is empty"),
        ("prompt\na\nprompt\n", "line 3: it repeats the header"),
        ('prompt,max_tokens\na,"1,000"\n', "max_tokens"),
        ("prompt\na\n".encode("utf-16-le"), "--encoding"),
    ],
)
def test_the_message_names_the_cause(read, content, message):
    with pytest.raises(InvalidRequest, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a", "prompt": "b"}', "given twice"),
        ('{"prompt": "a",}', "line 1: not JSON at column"),
        ('{\n  "prompt": "a"\n}', "several lines"),
        pytest.param("[" * 100_000, "too deeply", id="deep"),
    ],
)
def test_broken_json(read, content, message):
    with pytest.raises(InvalidRequest, match=message):
        read(content, "in.jsonl")


def test_bad_options_are_not_blamed_on_lines(read, save, tmp_path):
    for options, message in [
        ({"route": "nowhere"}, "^route"),
        ({"encoding": "klingon"}, "--encoding klingon"),
        ({"schema": tmp_path / "missing"}, "Cannot read the schema"),
        ({"schema": save("bad.json", '{"type": "thing"}')}, "^schema"),
        ({"template": save("fixed.j2", "Hello {name}")}, "uses no column"),
        ({"key_column": "id"}, "no column 'id'"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            read(CLEAN, **options)


def test_twenty_bad_lines_are_reported_at_once(read):
    with pytest.raises(InvalidRequest, match="more than 20") as raised:
        read([{"prompt": "good"}, {"prompt": ""}] * 30)
    numbered = [line.split(":")[0].strip() for line in str(raised.value).splitlines()[1:]]
    assert numbered == [f"line {number}" for number in range(2, 41, 2)]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(save, settings):
    def peak(rows):
        path = save("in.csv", "prompt\n" + "".join(f"{n} {'word ' * 100}\n" for n in range(rows)))
        tracemalloc.start()
        with read_file(path, settings, RunOptions(run="r")) as batch:
            assert sum(1 for _ in batch) == len(batch) == rows
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(1_100) * 1.3 > peak(3_300)


def test_the_example_file(settings):
    with read_file(ROOT / "examples/requests.jsonl", settings, RunOptions(run="r")) as batch:
        assert {row.request.priority for row in batch} == {"high", "medium", "low"}


def test_a_settings_file_as_people_save_it(save, monkeypatch):
    content = 'model = "café"\r\n'.encode("utf-16")
    monkeypatch.setenv("SLUICEWAY_CONFIG", str(save("settings.toml", content)))
    assert settings_file.read_file() == {"model": "café"}
    monkeypatch.setenv("SLUICEWAY_CONFIG", str(save("settings.json", '{"a": 1, "a": 2}')))
    with pytest.raises(ConfigError, match="given twice"):
        settings_file.read_file()
