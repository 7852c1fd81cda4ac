"""What `run` and `results` leave on a real pseudo-terminal of 45 lines by 100 columns."""

import os
import pty
import shlex
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pyte
import pytest

from sluiceway.testing.simulator import Answer
from tests.support.analyst import TIMEOUT_S, Analyst, parsed, save, sluiceway

LINES, COLUMNS = 45, 100


@pytest.fixture
def analyst(tmp_path):
    with Analyst(tmp_path) as analyst:
        yield analyst


class Terminal:
    """Runs a command to its end. `lines` are all that it left, also those that scrolled off."""

    def __init__(self, command, stdout=None):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (LINES, COLUMNS))
        size = {"TERM": "xterm", "LINES": "", "COLUMNS": ""}
        words = [sys.executable, "-m", "sluiceway", *shlex.split(command)]
        streams = {"stdin": theirs, "stdout": stdout or theirs, "stderr": theirs}
        with subprocess.Popen(words, env=os.environ | size, **streams) as process:
            os.close(theirs)
            self.received = b""
            with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # noqa: PTH123
                while data := terminal.read(65_536):  # On Linux, the end is an error.
                    self.received += data
            self.exit_code = process.wait(TIMEOUT_S)
        screen = pyte.Screen(COLUMNS, 1000)
        pyte.ByteStream(screen).feed(self.received)
        self.lines = [line.rstrip() for line in screen.display[: screen.cursor.y]]

    def having(self, text):
        return [line for line in self.lines if text in line]


@pytest.mark.slow
def test_the_example_and_its_summary_fit_one_screen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    terminal = Terminal("run --example --simulate")

    assert terminal.exit_code == 0
    assert len(terminal.lines) + 2 <= LINES  # With the command above, and the next prompt below.
    top = terminal.lines.index(*terminal.having("Source"))
    rows, below = terminal.lines[top + 1 : top + 31], "\n".join(terminal.lines[top + 31 :])
    assert all(row.split()[-1] in ("provider", "shared", "cache") for row in rows)
    assert rows[0].startswith("How do I return shoes") and "Simulated answer to: How" in rows[0]
    assert rows[-1].startswith("I forgot my password")
    assert "Answered" in below and "Cost" in below
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_texts_stay_text_and_what_the_table_leaves_out_can_be_read(analyst):
    codes = "[red]x[/] \x1b]0;t\x07\x9b2J\u202e\nend"
    rows = [f'"{codes}"', "Refuse", "Ramble", "日本語" * 50, *(f"Row {n}" for n in range(36))]
    Path("in.csv").write_text("\n".join(["text", *rows]))
    analyst.sim.on("[red]", Answer(codes))
    analyst.sim.on("Refuse", "refusal")
    analyst.sim.on("Ramble", Answer("On and on", finish_reason="length"))

    terminal = Terminal("run in.csv --prompt 'Sort this: {{ text }}' --run 'my rows'")

    assert terminal.exit_code == 1
    assert terminal.having("[red]")[0].count(r"[red]x[/] \x1b]0;t\x07\x9b2J") == 2
    assert not any(code.encode() in terminal.received for code in ("\x1b]0", "\x9b", "\u202e"))
    assert terminal.having("Refuse")[0].endswith("failed")
    assert terminal.having("Ramble")[0].endswith("provider, cut off")
    assert terminal.having("日")[0].endswith("provider")
    assert terminal.having("Row 25") and not terminal.having("Row 26")
    assert terminal.having("and 10 more") and " 39 " in terminal.having("Answered")[0]

    (advice,) = terminal.having("sluiceway results")
    sluiceway(*shlex.split(advice.partition("sluiceway ")[2]))
    saved = parsed(Path("answers.jsonl").read_text())
    assert (len(saved), saved[0]["text"]) == (40, codes)
    assert Terminal("results 'my rows'").having("Row 25") == terminal.having("Row 25")
    with Path("piped").open("w") as pipe:
        Terminal("results 'my rows'", stdout=pipe)
    assert parsed(Path("piped").read_text()) == saved


@pytest.mark.slow
def test_a_format_is_escaped_for_a_terminal_and_exact_in_a_pipe(analyst):
    codes = "x\x1b]0;t\x07\x9b2J\u202e\x7f"
    Path("in.csv").write_text(f"prompt,Note {codes}\nHello,{codes}\n")
    analyst.sim.configure(default=Answer(codes))

    as_csv = Terminal("run in.csv --run codes --format csv").received.decode()
    as_json = Terminal("results codes --format jsonl").received.decode()

    assert not any(code in as_csv + as_json for code in ("\x1b]0", *"\x07\x9b\u202e\x7f"))
    assert as_csv.count(r"x\x1b]0;t\x07\x9b2J\u202e\x7f") == 3
    assert parsed(as_json.splitlines()[0])[0]["text"] == codes
    assert sluiceway("results", "codes", "--format", "csv").stdout.count(codes) == 3


@pytest.mark.slow
def test_a_few_answers_get_several_lines_each(analyst):
    analyst.sim.configure(default=Answer("word " * 100 + "last"))

    terminal = Terminal(f"run {save('in.jsonl', 'Hello')}")

    assert sum(line.count("word") for line in terminal.lines) == 100
    assert terminal.having("last")


@pytest.mark.slow
def test_answers_that_will_be_erased_are_printed_whole(analyst):
    analyst.configure(accounts={"legal": {"keep_texts": False}})
    save("in.jsonl", *(f"Row {number}" for number in range(31)))

    terminal = Terminal("run in.jsonl --account legal")

    assert b'"text": "Simulated answer to: Row 30"' in terminal.received
    assert not terminal.having("sluiceway results")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "either a FILE or --example"),
        (["in.jsonl", "--example"], "either a FILE or --example"),
        (["a.pdf", "b.pdf", "--prompt", "Read it"], "a glob in quotes"),
    ],
)
def test_a_run_takes_one_file_or_the_example(arguments, advice):
    result = sluiceway("run", "--simulate", *arguments)
    assert result.exit_code == 2
    assert advice in result.stderr


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [(["in.csv"], "give --prompt"), (["in.md", "--prompt", "{{ text }}"], "give its folder")],
)
def test_a_file_that_is_misread_gets_advice(tmp_path, monkeypatch, arguments, advice):
    monkeypatch.chdir(tmp_path)
    Path(arguments[0]).write_text("Dear all\nMy parcel is late\n")
    result = sluiceway("run", "--simulate", "--dry-run", *arguments)
    assert result.exit_code == 2
    assert advice in result.stderr
