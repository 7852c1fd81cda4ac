"""A data scientist's day in a real Jupyter kernel: the example notebook, and a restart."""

import json
import os
import shutil
import textwrap

import nbformat
import pytest
from nbclient import NotebookClient

from sluiceway.testing.simulator import Answer
from tests.support import ROOT
from tests.support.analyst import Analyst

pytestmark = pytest.mark.slow

ROWS = int(os.environ.get("NOTEBOOK_ROWS", 100))  # For each kind of table.
FAILING = ROWS // 100

OPEN = """
    import json
    import datasets, pandas as pd, polars as pl
    import sluiceway

    client = sluiceway.local()
    KINDS = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "datasets": datasets.Dataset.from_dict}
"""
LABEL_AND_REPAIR = """
    from pydantic import BaseModel

    class Label(BaseModel):
        team: str
        orders: list[int]

    for kind, make in KINDS.items():
        texts = [f"{kind} {n} {'fine' if n % 100 else 'garbled'}" for n in range(ROWS)]
        rows = make({"id": list(range(ROWS)), "text": texts})
        options = {"name": kind, "schema": Label}
        out = client.run(rows, prompt="Which team? {{ text }}", **options)
        failed, before = list(out["state"]).count("failed"), client.usage(run=kind).cost_usd
        out = client.run(rows, prompt="Do guess. {{ text }}", only_failed=True, **options)
        paid = client.usage(run=kind).cost_usd - before
        print(json.dumps([type(out) is type(rows), failed, str(paid)]))
"""
READ_BACK = """
    for kind, make in KINDS.items():
        out = client.results(kind, into=kind)
        columns = {name: list(out[name]) for name in ("id", "text", "team")}
        orders = {tuple(each) for each in out["orders"]}
        print(json.dumps([type(out) is type(make({})), columns, list(orders)], default=int))
"""


@pytest.fixture
def analyst(tmp_path):
    with Analyst(tmp_path) as analyst:
        yield analyst


def in_a_new_kernel(*sources):
    """Run these cells, and return the lines of JSON that the last one prints."""
    cells = [nbformat.v4.new_code_cell(textwrap.dedent(source)) for source in sources]
    NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=900).execute()
    printed = "".join(each.text for each in cells[-1].outputs if each.get("name") == "stdout")
    return list(map(json.loads, printed.splitlines()))


@pytest.mark.timeout(180 + ROWS // 4)
def test_label_repair_restart_and_read_back(analyst):
    analyst.sim.configure(default=Answer(data={"team": "first", "orders": [1, 2]}))
    analyst.sim.on("Do guess", Answer(data={"team": "repaired", "orders": [1, 2]}))
    analyst.sim.on("garbled", "refusal")

    repairs = in_a_new_kernel(OPEN, f"ROWS = {ROWS}", LABEL_AND_REPAIR)
    tables = in_a_new_kernel(OPEN, READ_BACK)

    assert [(*rest, float(usd)) for *rest, usd in repairs] == [
        (True, FAILING, pytest.approx(FAILING * 0.000011))
    ] * 3
    assert analyst.sim.totals.calls == 3 * (ROWS + FAILING)
    for kind, table in zip(("pandas", "polars", "datasets"), tables, strict=True):
        columns = {
            "id": list(range(ROWS)),
            "text": [f"{kind} {n} {'fine' if n % 100 else 'garbled'}" for n in range(ROWS)],
            "team": ["first" if n % 100 else "repaired" for n in range(ROWS)],
        }
        assert table == [True, columns, [[1, 2]]]


def test_the_example_shows_what_its_text_says(tmp_path):
    shutil.copy(ROOT / "examples" / "made_up.py", tmp_path)
    notebook = nbformat.read(ROOT / "examples" / "labelling.ipynb", as_version=4)

    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()

    _, compared, labelled, repaired, read, _ = (
        cell.outputs[-1] if cell.outputs else None
        for cell in notebook.cells
        if cell.cell_type == "code"
    )
    assert "'large' agrees more often than 'small'" in compared.data["text/plain"]
    assert "between 'large' and 'medium' is within the noise" in compared.data["text/plain"]
    assert compared.data["text/html"].count("<circle") == 3
    assert labelled.data["text/plain"].count("refusal") == 8
    assert repaired.text == "8 more calls, and 400 of 400 tickets have a team.\n"
    assert sum(int(line.split()[1]) for line in read.data["text/plain"].splitlines()[2:]) == 400
