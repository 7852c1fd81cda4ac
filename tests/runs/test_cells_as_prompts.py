"""A cell that is not text is sent as what it is, or refused before anything is paid for."""

import json

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from sluiceway import InvalidRequest, Settings
from sluiceway.runs.checking import Checker
from sluiceway.runs.frames import open_rows
from sluiceway.runs.options import RunOptions
from sluiceway.runs.reading import read_file

CHAT = [
    {"role": "system", "content": [{"type": "text", "text": "Be brief"}]},
    {"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": "zoe"},
]
JPEG, PDF = b"\xff\xd8\xff\xe0\x00\x10JFIF", b"%PDF-1.4\n1 0 obj\n"
IN_MEMORY = {
    "dicts": list,
    "pandas": pd.DataFrame,
    "pandas from arrow": lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    "polars": pl.DataFrame,
    "arrow": pa.Table.from_pylist,
}
WITH_BYTES = [*IN_MEMORY, "parquet"]
WITH_LISTS = [*WITH_BYTES, "jsonl", "json"]
ONLY_TEXT = ["csv", "xlsx"]


def save(path, rows):
    match path.suffix:
        case ".parquet":
            pl.DataFrame(rows).write_parquet(path)
        case ".jsonl" | ".json":
            pd.DataFrame(rows).to_json(path, orient="records", lines=path.suffix == ".jsonl")
        case ".csv":
            pd.DataFrame(rows).to_csv(path, index=False)
        case ".xlsx":
            book = openpyxl.Workbook()
            for cells in (rows[0], *(row.values() for row in rows)):
                book.active.append(list(map(str, cells)))
            book.save(path)
    return path


@pytest.fixture
def request_of(tmp_path):
    """Return the request that one row makes, when it comes in this form."""

    def request_of(form, row, template=None, **options):
        if template:
            options.setdefault("template", tmp_path / "ask.j2").write_text(template)
        settings, options = Settings(), RunOptions(run="r", **options)
        if form in IN_MEMORY:
            checker = Checker(settings, options)
            source = open_rows(IN_MEMORY[form]([row]), checker.wanted, settings, options)
            spool = checker.check(source)
        else:
            spool = read_file(save(tmp_path / f"in.{form}", [row]), settings, options)
        with spool:
            return next(iter(spool)).request

    return request_of


@pytest.mark.parametrize("column", ["prompt", "messages"])
@pytest.mark.parametrize("form", WITH_LISTS)
def test_a_list_of_messages_is_sent_as_a_conversation(request_of, form, column):
    chat = [{"name": "ops"} | message for message in CHAT]
    assert request_of(form, {column: chat}).messages == chat


@pytest.mark.parametrize("form", ["pandas from arrow", "parquet", *ONLY_TEXT])
def test_a_column_of_messages_may_hold_json(request_of, form):
    assert request_of(form, {"messages": json.dumps(CHAT)}).messages == CHAT
    with pytest.raises(InvalidRequest, match="messages: must be a list, or one in JSON"):
        request_of(form, {"messages": str(CHAT)})


@pytest.mark.parametrize("as_saved", [json.dumps, str])
@pytest.mark.parametrize("form", ONLY_TEXT)
def test_a_prompt_that_looks_like_saved_messages_is_not_guessed_at(request_of, form, as_saved):
    row = {"prompt": as_saved(CHAT)}
    with pytest.raises(InvalidRequest, match=r"column named `messages`.* use a template"):
        request_of(form, row)
    assert request_of(form, row, "{{ prompt }}").messages[0]["content"] == row["prompt"]
    question = f"{row['prompt']} Is that valid?"
    assert request_of(form, {"prompt": question}).messages[0]["content"] == question


@pytest.mark.parametrize("form", WITH_LISTS)
def test_a_template_may_loop_over_messages_but_not_print_them(request_of, form):
    row = {"chat": CHAT}
    for options in ({"template": "{{ chat }}"}, {"template": "{{ chat|trim }}"}, {"embed": "chat"}):
        with pytest.raises(InvalidRequest, match="'chat' is a list of chat messages"):
            request_of(form, row, **options)
    loop = "{% for turn in chat %}{{ turn.role }}: {{ turn.content[0].text }}. {% endfor %}"
    assert request_of(form, row, loop).messages[0]["content"] == "system: Be brief. user: Hello. "
    as_json = request_of(form, row, "{{ chat | tojson }}").messages[0]["content"]
    assert json.loads(as_json)[1] == CHAT[1]


@pytest.mark.parametrize("cell", [JPEG, PDF, {"bytes": JPEG, "path": "a.jpg"}, [JPEG]], ids=repr)
@pytest.mark.parametrize("form", WITH_BYTES)
def test_binary_data_is_refused(request_of, form, cell):
    for row in ({"prompt": cell}, {"prompt": "Look", "system": cell}):
        with pytest.raises(InvalidRequest, match=r"binary data|must be text"):
            request_of(form, row)
    for options in ({"template": "Describe {{ photo }}"}, {"embed": "photo"}):
        with pytest.raises(InvalidRequest, match="'photo' holds binary data"):
            request_of(form, {"photo": cell}, **options)


@pytest.mark.parametrize("form", WITH_BYTES)
def test_what_is_text_beside_binary_data_is_still_sent(request_of, form):
    row = {"note": "Café".encode(), "photo": {"bytes": JPEG, "path": "a.jpg"}, "unused": JPEG}
    sent = request_of(form, row, "{{ note }} {{ photo.path }}").messages
    assert sent[0]["content"] == "Café a.jpg"


def test_bytes_inside_messages_are_refused(request_of):
    part = {"type": "image_url", "image_url": {"url": JPEG}}
    with pytest.raises(InvalidRequest, match="bytes"):
        request_of("arrow", {"messages": [{"role": "user", "content": [part]}]})


def test_a_rows_own_template_cannot_print_bytes_either(request_of, tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICEWAY_TEMPLATES", str(tmp_path))
    (tmp_path / "own.j2").write_text("Describe {{ photo }}")
    with pytest.raises(InvalidRequest, match="'photo' holds binary data"):
        request_of("dicts", {"template": "own.j2", "variables": {"photo": JPEG}})


def test_an_image_object_is_refused_and_a_long_array_is_printed_whole(request_of):
    class Image:
        def tobytes(self):
            return JPEG

    with pytest.raises(InvalidRequest, match="binary data"):
        request_of("dicts", {"photo": Image()}, "{{ photo }}")
    sent = request_of("dicts", {"numbers": np.arange(2000)}, "{{ numbers }}").messages
    assert json.loads(sent[0]["content"]) == list(range(2000))
