"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import shlex
from collections import Counter
from pathlib import Path

import click
import pytest

from sluiceway import Settings
from sluiceway.cli import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- file: (\S+) -->\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    found = BLOCK.findall(page.read_text())
    return [text for file, kind, text in found if kind == language and not file]


def pages_with(language):
    chosen = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pages_with("python")
@pytest.mark.slow
def test_python_examples_run(page, stack, monkeypatch):
    monkeypatch.chdir(stack.folder)
    monkeypatch.setenv("REDIS_URL", stack.redis_url)
    for name, _, text in BLOCK.findall(page.read_text()):
        if name:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
    providers = {"main": stack.provider(), "vectors": stack.provider(api="embeddings")}
    stack.start(providers=providers, templates=["prompts/override", "prompts"])

    namespace = {"__name__": "example"}
    for number, code in enumerate(blocks(page, "python"), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)
    for name, test in namespace.items():
        if name.startswith("test_"):
            test()
    assert "Traceback" not in stack.logs


@pages_with("toml")
def test_settings_examples_load(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nothing_set = Settings()
    for text in blocks(page, "toml"):
        Path("sluiceway.toml").write_text(text)
        assert Settings().model_fields_set > nothing_set.model_fields_set


@pages_with("sh")
def test_commands_and_their_options_exist(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"^(?:\w+=\S+ )*(?:\S*/)?sluiceway ([^|>&\n]*)", lines, re.MULTILINE):
        command, words = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
            assert command, line
        command.make_parser(click.Context(command)).parse_args(words)


def anchors(page):
    """The anchors that GitHub gives a page's headings. A repeated heading is numbered."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text()), re.MULTILINE):
        words = re.sub(r"\]\([^)]*\)", "", heading.strip().lower())  # A link counts as its text.
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text()))
    assert list(filter(is_broken, links)) == []


def test_the_readme_lists_every_page_of_the_manual():
    readme, *manual = PAGES
    table = readme.read_text().partition("## Manual")[2]
    assert [page.name for page in manual if f"(docs/{page.name})" not in table] == []
