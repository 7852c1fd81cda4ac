"""Workbooks as people lay them out: with merged cells, and with notes on another sheet."""

import pytest

from sluiceway import InvalidRequest, Settings
from sluiceway.runs.options import RunOptions
from sluiceway.runs.reading import read_file
from tests.support.workbooks import as_workbook

REVIEWS = [["Product", "Review"], ["Kettle", "Loud"]]


@pytest.fixture
def read(tmp_path):
    """Return the prompts and warnings of a workbook whose first sheet has these merged cells."""

    def read(*merged, template="{{ product }}: {{ review }}", **sheets):
        def merge(book):
            for cells in merged:
                book.worksheets[0].merge_cells(cells)

        (tmp_path / "in.xlsx").write_bytes(as_workbook(merge, **sheets))
        (tmp_path / "ask.j2").write_text(template)
        options = RunOptions(run="r", template=tmp_path / "ask.j2")
        with read_file(tmp_path / "in.xlsx", Settings(), options) as spool:
            return [row.request.messages[-1]["content"] for row in spool], spool.warnings

    return read


def test_a_cell_that_is_merged_down_is_in_each_of_its_rows_and_in_no_other(read):
    rows = [
        *REVIEWS,
        [None, "Quick"],
        [None, "Leaks"],
        [None, "Late"],
        ["Lamp", "Dim"],
        ["", "Hot"],
    ]
    prompts, [warning] = read("A6:A7", "A2:A4", Reviews=rows)
    assert prompts == [
        *("Kettle: Loud", "Kettle: Quick", "Kettle: Leaks"),
        *(": Late", "Lamp: Dim", "Lamp: Hot"),
    ]
    assert "'product' is empty in 1 row" in warning


def test_a_merged_cell_in_the_last_column_reaches_rows_that_end_before_it(read):
    prompts, _ = read("B2:B3", Reviews=[*REVIEWS, ["Lamp"]])
    assert prompts == ["Kettle: Loud", "Lamp: Loud"]


def test_a_row_that_is_merged_whole_is_asked_once(read):
    prompts, _ = read("A2:A3", "B2:B3", Reviews=[*REVIEWS, [], ["Lamp", "Dim"]])
    assert prompts == ["Kettle: Loud", "Lamp: Dim"]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [("{{ product }}", "Kettle"), ("{{ product }} {{ net }}", "Kettle 20"), ("{{ price }}", "20")],
)
def test_the_second_row_of_a_header_is_not_taken_for_data(read, template, prompt):
    rows = [["Price", None, "Product"], ["Net", "Gross"], [20, 24, "Kettle"]]
    assert read("A1:B1", "C1:C2", template=template, Prices=rows)[0] == [prompt]


@pytest.mark.parametrize("has_tall_header", [False, True])
def test_a_box_of_notes_beside_the_table_hides_no_row(read, has_tall_header):
    header = [["Product", "Review", None, "Fill in one row a product"], *[[]] * has_tall_header]
    merged = ["D1:F4", *["A1:A2", "B1:B2"] * has_tall_header]
    rows = [*header, ["Kettle", "Loud"], ["Lamp", "Dim"], ["Fan", "Slow"], ["Iron", "Hot"]]
    prompts, _ = read(*merged, Reviews=rows)
    assert prompts == ["Kettle: Loud", "Lamp: Dim", "Fan: Slow", "Iron: Hot"]


def test_the_one_sheet_with_the_templates_columns_is_read(read):
    prompts, [warning] = read(Notes=[["Product", "What was bought"]], Reviews=REVIEWS)
    assert prompts == ["Kettle: Loud"]
    assert "Only 'Reviews' has the columns" in warning


def test_a_sheet_must_be_named_if_several_or_none_have_the_columns(read):
    with pytest.raises(InvalidRequest, match=r"one of: 'May', 'June'$"):
        read(Notes=[["Sent by Ann"]], May=REVIEWS, June=REVIEWS)
    with pytest.raises(InvalidRequest, match=r"all lack the columns.*one of: 'Notes', 'May'$"):
        read(Notes=[["Sent by Ann"]], May=[["Product"], ["Kettle"]])
