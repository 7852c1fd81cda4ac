"""Folders of documents, and columns of images and PDFs."""

import base64
import io
import json
import os
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from sluiceway import InvalidRequest
from tests.support.analyst import parsed, save, sluiceway

pytestmark = pytest.mark.in_process

PNG, JPEG, PDF = b"\x89PNG\r\n\x1a\n\0 red", b"\xff\xd8\xff\xe0\0 blue", b"%PDF-1.7\n a page"
GIF, WEBP = b"GIF89a\0 green", b"RIFF\n\0\0\0WEBPVP8 "


@pytest.fixture(scope="module")
def _started(shared_stack):
    sim, window = shared_stack.sim, {"input": 1, "output": 1, "context_window": 10_000}
    claude = {"kind": "anthropic", "base_url": sim.url.removesuffix("/v1"), "price": window}
    providers = {
        "main": shared_stack.provider(price=window),
        "claude": shared_stack.provider(**claude),
        "vectors": shared_stack.provider(api="embeddings"),
    }
    shared_stack.start(providers=providers, routes={"default": ["main"]}, cache={"enabled": False})


@pytest.fixture
def stack(shared_stack, _started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared_stack.sim.reset()
    return shared_stack


def write(**files):
    """Write each file. In its name, `__` stands for a slash and `_` for a dot."""
    for name, content in files.items():
        path = Path(name.replace("__", "/").replace("_", "."))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def url(kind, content):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def sent(stack):
    """Return each call's text and data URLs since this was last called, in sorted order."""

    def plain(part):
        return part.get("text") or part.get("image_url", {}).get("url") or part["file"]["file_data"]

    contents = [each.body["messages"][-1]["content"] for each in stack.sim.requests]
    stack.sim.reset()
    return sorted([each] if isinstance(each, str) else list(map(plain, each)) for each in contents)


def test_a_folder_has_a_row_for_each_file(stack):
    write(scans__b_png=PNG, scans__a_txt="Grüße\r\nAnn\r\n".encode("utf-16"), scans__old__c_pdf=PDF)
    for litter in (".DS_Store", "Thumbs.db", "~$a.docx", ".git/config"):
        Path("scans", litter).parent.mkdir(exist_ok=True)
        Path("scans", litter).write_bytes(b"\0")
    Path("scans/old/up").symlink_to("..")

    with pytest.warns(UserWarning, match="'text' is empty in 2 rows"):
        rows = stack.client.run("scans", prompt="{{ name }}: {{ text }}")

    assert [(row["path"], row["name"], row["text"], row["state"]) for row in rows] == [
        ("scans/a.txt", "a.txt", "Grüße\nAnn", "succeeded"),
        ("scans/b.png", "b.png", None, "succeeded"),
        ("scans/old/c.pdf", "c.pdf", None, "succeeded"),
    ]
    assert sent(stack) == [
        ["a.txt: Grüße\nAnn"],
        ["b.png: ", url("image/png", PNG)],
        ["c.pdf: ", url("application/pdf", PDF)],
    ]


@pytest.mark.slow
def test_a_files_kind_is_known_by_its_content(stack):
    write(a_png=JPEG, b=GIF, c_jpg=WEBP)
    rows = stack.client.run(Path(), prompt="Describe it.")
    assert "text" not in rows[0]  # So a schema's property may have that name.
    kinds = {"image/gif": GIF, "image/jpeg": JPEG, "image/webp": WEBP}
    assert sent(stack) == [["Describe it.", url(*each)] for each in kinds.items()]


def test_resuming_asks_only_for_edited_and_new_files(stack):
    write(in__a_png=PNG, in__b_jpg=JPEG, in__c_md=b"Old", in__d_md=b"Same")
    command = ["run", "in", "--prompt", "Read: {{ text }}", "--run", "edited", "-o", "in/out.json"]
    assert sluiceway(*command).exit_code == 0
    assert len(sent(stack)) == 4

    write(in__a_png=PNG + b"!", in__c_md=b"New", in__e_gif=GIF)
    Path("in/b.jpg").rename("in/renamed.jpg")
    assert sluiceway(*command).exit_code == 0

    assert sent(stack) == [
        ["Read: ", url("image/gif", GIF)],
        ["Read: ", url("image/png", PNG + b"!")],
        ["Read: New"],
    ]
    names = [row["name"] for row in parsed(Path("in/out.json").read_text())]
    assert names == ["a.png", "c.md", "d.md", "e.gif", "renamed.jpg"]


@pytest.mark.parametrize(
    ("place", "paths"),
    [
        ("in/*.png", ["in/a.png"]),
        ("in/**/*.png", ["in/a.png", "in/b [1]/c.png"]),
        ("in/**", ["in/a.png", "in/b [1]/c.png", "in/d.pdf"]),
        ("in/b [1]", ["in/b [1]/c.png"]),
        ("in/d.pdf", ["in/d.pdf"]),
    ],
)
@pytest.mark.slow
def test_a_glob_or_one_file_chooses_the_documents(stack, place, paths):
    write(in__a_png=PNG, in__d_pdf=PDF, **{"in__b [1]__c_png": PNG})
    rows = parsed(sluiceway("run", place, "--prompt", "Describe it.").stdout)
    assert [row["path"] for row in rows] == paths


def test_every_file_that_cannot_be_sent_is_named_before_any_call(stack):
    write(
        in__a_png=PNG,
        in__b_docx=b"PK\x03\x04\x14\0\xff\xfe",
        in__c_jpg=b"<html>Not found</html>",
        in__d_csv=b"text\nA row\n",
        in__e_pdf=PDF,
        in__f_txt=b"Nobody would read this.",
    )
    os.truncate("in/e.pdf", 14_000_001)
    os.mkfifo("in/g.txt")
    Path("in/h.png").symlink_to("gone.png")

    with pytest.raises(InvalidRequest) as raised:
        stack.client.run("in", prompt="Describe it.")

    expected = [
        *(
            "7 files are bad",
            "b.docx is not text",
            "c.jpg is not a PDF or a PNG",
            "d.csv is a table",
        ),
        *("e.pdf has 14,000,001 bytes", "f.txt is text, and the prompt has no {{ text }}"),
        *("g.txt is not a file", "cannot read 'in/h.png'"),
    ]
    for words, line in zip(expected, str(raised.value).splitlines(), strict=True):
        assert words in line
    assert sent(stack) == []


@pytest.mark.parametrize(
    ("place", "options", "words"),
    [
        ("in", {}, "documents need a prompt"),
        ("in/*.pdf", {"prompt": "Hi"}, r"no document was found at in/\*.pdf"),
        ("in", {"prompt": "Read {{ text }}"}, "'text', which the prompt uses, is empty or missing"),
        ("in", {"embed": "text"}, "a.png is not text"),
        ("rows.csv", {"prompt": "{{ text }}"}, "read it into a frame"),
    ],
)
def test_a_mistake_about_the_folder_is_explained(stack, place, options, words):
    write(in__a_png=PNG, rows_csv=b"text\nA row\n")
    with pytest.raises(InvalidRequest, match=words):
        stack.client.run(place, **options)


@pytest.mark.slow
def test_the_settings_and_the_template_in_the_folder_are_not_sent(stack):
    write(a_txt=b"A letter", ask_j2=b"Read: {{ text }}")
    Path("settings.json").write_text(Path(os.environ["SLUICEWAY_CONFIG"]).read_text())
    sluiceway("run", ".", "--template", "ask.j2", SLUICEWAY_CONFIG="settings.json")
    assert sent(stack) == [["Read: A letter"]]


@pytest.mark.slow
def test_a_folder_of_text_is_embedded_in_the_encoding_that_is_named(stack):
    write(in__a_txt="Привет".encode("cp1251"))
    [row] = stack.client.run("in", embed="text", encoding="cp1251", dimensions=4)
    assert (len(row["vector"]), stack.sim.requests[0].body["input"]) == (4, ["Привет"])


@pytest.mark.parametrize("kind", [list, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
@pytest.mark.slow
def test_columns_of_bytes_and_of_paths_are_attached_in_order(stack, kind):
    write(bill_pdf=PDF)
    rows = kind([{"id": 7, "Photo": PNG, "bill": "bill.pdf"}])
    stack.client.run(rows, prompt="Claim {{ id }}", attach=["photo", "bill"])
    assert sent(stack) == [["Claim 7", url("image/png", PNG), url("application/pdf", PDF)]]


@pytest.mark.slow
def test_a_cell_may_hold_a_file_in_any_usual_form(stack):
    write(a_png=PNG)
    forms = [Path("a.png"), url("image/jpg", PNG), {"bytes": PNG, "path": "gone.png"}]
    forms += [{"bytes": None, "path": "a.png"}, [bytearray(PNG), None]]
    rows = [{"photo": each} for each in [*forms, None]]
    with pytest.warns(UserWarning, match="'photo' is empty in 1 row"):
        stack.client.run(rows, prompt="Hi", attach="photo", cache=False)
    assert sent(stack) == [["Hi"], *[["Hi", url("image/png", PNG)]] * 5]


@pytest.mark.parametrize("format", ["JPEG", "BMP"])
@pytest.mark.slow
def test_a_pillow_image_is_sent_as_a_jpeg_if_it_was_one_and_else_as_a_png(stack, format):
    Image.new("RGB", (3, 2), "red").save("photo", format)
    with Image.open("photo") as image:
        stack.client.run([{"photo": image}], prompt="Hi", attach="photo")
    [[_, data_url]] = sent(stack)
    received = Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2])))
    assert (received.format, received.size) == ("JPEG" if format == "JPEG" else "PNG", (3, 2))


@pytest.mark.slow
def test_the_command_attaches_to_rows_that_have_their_own_prompts(stack):
    write(a_png=PNG)
    turns = [{"role": "user", "content": "Look"}, {"role": "assistant", "content": "It is"}]
    pq.write_table(pa.table({"prompt": ["Bytes"], "photo": [JPEG]}), "in.parquet")
    save("in.jsonl", {"messages": turns, "photo": "a.png"})

    sluiceway("run", "in.parquet", "--attach", "photo")
    assert sent(stack) == [["Bytes", url("image/jpeg", JPEG)]]
    sluiceway("run", "in.jsonl", "--attach", "photo")
    asked, begun = stack.sim.requests[0].body["messages"]
    assert (asked["content"][1]["image_url"]["url"], begun) == (url("image/png", PNG), turns[1])


@pytest.mark.slow
def test_anthropic_gets_images_and_documents_in_its_own_form(stack):
    stack.client.run([{"files": [PNG, PDF]}], prompt="Compare.", attach="files", route="claude")
    _, image, document = stack.sim.requests[0].body["messages"][0]["content"]
    assert (image["type"], base64.b64decode(image["source"]["data"])) == ("image", PNG)
    assert (document["type"], base64.b64decode(document["source"]["data"])) == ("document", PDF)


@pytest.mark.slow
def test_a_path_is_only_text_unless_its_column_is_named(stack):
    write(a_png=PNG)
    stack.client.run([{"photo": "a.png", "path": "a.png"}], prompt="See {{ photo }}")
    sluiceway("run", save("in.jsonl", {"prompt": "Own", "attach": "photo", "photo": "a.png"}))
    assert sent(stack) == [["Own"], ["See a.png"]]
    with pytest.raises(InvalidRequest, match="attach: unknown field"):
        stack.client.submit("Hi", attach="a.png")


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("notes.txt", "row 1: notes.txt is not a PDF"),
        ("gone.png", "row 1: cannot read 'gone.png'"),
        ("nul\0.png", "row 1: cannot read"),
        (".", r"row 1: \. is not a file"),
        ("ADDRESS", "row 1: its 'photo' is an address, which is not fetched"),
        ("data:image/png;base64,@", "row 1: its 'photo' is a data URL"),
        (b"BM a bitmap", "row 1: its 'photo' is not a PDF"),
        (7, "row 1: its 'photo' must be bytes or a path"),
        ("TWO LARGE", "row 1: messages: over the limit of 20 MB"),
    ],
)
def test_a_cell_that_cannot_be_attached_is_named_before_any_call(stack, cell, words):
    write(notes_txt=b"A secret")
    cell = {"ADDRESS": f"{stack.sim.url}/a.png", "TWO LARGE": [PNG + bytes(8_000_000)] * 2}.get(
        cell, cell
    )
    with pytest.raises(InvalidRequest, match=words):
        stack.client.run([{"photo": PNG}, {"photo": cell}], prompt="Hi", attach="photo")
    assert stack.sim.requests == []


def test_a_column_to_attach_must_exist(stack):
    for rows in ([{"photo": PNG}], pl.DataFrame({"photo": [PNG]})):
        with pytest.raises(InvalidRequest, match=r"'foto'.*'photo'"):
            stack.client.run(rows, prompt="Hi", attach="foto")


def test_a_dry_run_counts_an_image_as_an_image_and_not_by_its_bytes(stack):
    write(in__a_png=PNG + bytes(400_000))
    found = json.loads(sluiceway("run", "in", "--prompt", "Hi", "--dry-run", "--json").stdout)
    assert (found["rows"], found["input_tokens"]) == (1, 1001)


@pytest.mark.slow
def test_a_repair_asks_again_for_an_edited_file_and_the_run_reads_back(stack):
    write(in__a_png=PNG, in__b_jpg=JPEG, in__c_md=b"Old")
    with pytest.warns(UserWarning, match="'text' is empty"):
        stack.client.run("in", prompt="First: {{ text }}", name="repaired")
    write(in__a_png=GIF, in__c_md=b"New")
    stack.sim.reset()

    with pytest.warns(UserWarning, match="'text' is empty"):
        stack.client.run("in", prompt="Second: {{ text }}", name="repaired", only_failed=True)

    assert sent(stack) == [["Second: ", url("image/gif", GIF)], ["Second: New"]]
    rows = [(row["name"], row["text"], row["state"]) for row in stack.client.results("repaired")]
    assert rows == [
        ("a.png", None, "succeeded"),
        ("b.jpg", None, "succeeded"),
        ("c.md", "New", "succeeded"),
    ]
