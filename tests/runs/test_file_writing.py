import csv
import io
import json
import os
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion

from sluiceway.errors import InvalidRequest, JobFailed
from sluiceway.runs.rows import Layout, Row
from sluiceway.runs.writing import Output
from sluiceway.schemas import Reply, Request

REQUEST = Request(messages=[{"role": "user", "content": "Hello"}], key="made-up")
REFUSED = JobFailed("It said no", "refusal", "j2", "local")


def row(*cells, key=None):
    return Row(1, key, REQUEST, cells)


def reply(text="Hi", **fields):
    return Reply(job_id="j1", text=text, **{"source": "provider", "cost_usd": "0.000011"} | fields)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def table(path, layout, results, delimiter=","):
    Output(path).write(layout, results)
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    text = io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")
    return list(csv.DictReader(text, delimiter=delimiter))


def test_json_lines_on_standard_output(capsys):
    cancelled = JobFailed("Cancelled", "cancelled", "j3")
    results = [(row(key="a"), reply("=é\ud83d")), (row(), REFUSED), (row(), cancelled)]
    Output(None).write(Layout(), results)
    good, failed, stopped = json_lines(capsys.readouterr().out)
    fields = [name for name in Reply.model_fields if name not in ("embedding", "original")]
    assert list(good) == list(failed) == ["key", "state", *fields, "error"]
    assert (good["key"], good["text"], good["cost_usd"]) == ("a", "=é\ud83d", "0.000011")
    assert (failed["key"], failed["job_id"]) == (None, "j2")
    assert failed["error"] == {"kind": "refusal", "message": "It said no"}
    assert [each["state"] for each in (good, failed, stopped)] == [
        "succeeded",
        "failed",
        "cancelled",
    ]


def test_openai_form(capsys):
    stand_in = reply(source="fallback", degraded=True, input_tokens=1, output_tokens=2)
    Output(None, "openai").write(Layout(), [(row(key="a"), stand_in), (row(key="b"), REFUSED)])
    good, failed = json_lines(capsys.readouterr().out)
    completion = ChatCompletion.model_validate(good["response"]["body"])
    assert (completion.choices[0].message.content, completion.usage.total_tokens) == ("Hi", 3)
    assert (good["custom_id"], good["error"], good["sluiceway"]["degraded"]) == ("a", None, True)
    assert (failed["response"], failed["error"]["code"]) == (None, "refusal")


def test_answers_stand_beside_the_input_without_clashing(tmp_path):
    layout = Layout(["n", "Note", "Region"], data_fields=["id", "error", "tags", "score"])
    data = {"id": 1, "error": False, "tags": ["é"], "score": -0.5}
    results = [(row("007", "x", "TX"), reply("a\nb", data=data)), (row("8", "", ""), REFUSED)]
    good, failed = table(tmp_path / "out.csv", layout, results)
    assert list(good.items())[:9] == [
        ("n", "007"),
        ("Note", "x"),
        ("Region", "TX"),
        ("answer", "a\nb"),
        ("id", "1"),
        ("data_error", "false"),
        ("tags", '["é"]'),
        ("score", "-0.5"),
        ("state", "succeeded"),
    ]
    assert (failed["answer"], failed["error"]) == ("", "refusal: It said no")


@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1", "\n=1"])
def test_nothing_runs_as_a_formula(tmp_path, formula):
    layout = Layout([formula, "balance"], data_fields=["=field"])
    results = [(row(formula, "-5"), reply(formula, data={"=field": formula}))]
    [written] = table(tmp_path / "out.csv", layout, results)
    assert written[f"'{formula}"] == written["answer"] == written["'=field"] == f"'{formula}"
    assert written["balance"] == "-5"


def test_semicolons_are_kept_and_bring_decimal_commas(tmp_path):
    [written] = table(tmp_path / "out.csv", Layout(["prompt"], ";"), [(row("a"), reply())], ";")
    assert written["cost_usd"] == "0,000011"


def test_a_table_from_json_lines_shows_key_and_prompt(tmp_path):
    [written] = table(
        tmp_path / "out.tsv", Layout(shows_request=True), [(row(key="a"), reply())], "\t"
    )
    assert list(written.values())[:3] == ["a", "Hello", "Hi"]


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text("old")

    def results():
        yield from [(row(), reply())] * 1000
        assert list(tmp_path.iterdir()) == [path]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Output(path).write(Layout(), results())
    assert path.read_text() == "old"


def test_replacing_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    Output(link).write(Layout(), [(row(), reply())])
    assert link.is_symlink()
    assert (len(json_lines(real.read_text())), real.stat().st_mode & 0o777) == (1, 0o600)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        Output(path).write(Layout(), [(row(), reply())])
        assert len(json_lines(pipe.read())) == 1


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("in.csv", "is an input"),
        ("link.csv", "is an input"),
        (".", "folder"),
        ("missing/out.csv", "No such file"),
        ("out.xls", "one of the endings"),
    ],
)
def test_a_bad_target_is_refused_at_once(tmp_path, target, reason):
    source = tmp_path / "in.csv"
    source.touch()
    Path(tmp_path, "link.csv").symlink_to(source)
    with pytest.raises(InvalidRequest, match=reason):
        Output(tmp_path / target, inputs=[source, None])
