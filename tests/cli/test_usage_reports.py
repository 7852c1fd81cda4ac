import csv
import io
import json
import shutil
from decimal import Decimal

import pytest
from rich.console import Console

from sluiceway.cli.commands.usage import usage_table
from sluiceway.money.budgets import BudgetState
from sluiceway.monitoring.charts import budget_bar, daily_chart
from sluiceway.monitoring.usage import usage_csv, usage_json, usage_page
from sluiceway.schemas import Usage
from sluiceway.units import NANO

MARKUP = "<script>document.title='x'</script>"


def spent(cost, uncertain=0):
    return Usage(calls=2, input_tokens=1500, cost_usd=cost, uncertain_usd=uncertain)


def on_terminal(table):
    console = Console(file=io.StringIO(), width=120)
    console.print(table)
    return console.file.getvalue()


def test_json_without_grouping_is_one_object_with_exact_money():
    assert json.loads(usage_json(spent(Decimal("1E-9")))) == {
        "calls": 2,
        "input_tokens": 1500,
        "cached_tokens": 0,
        "reasoning_tokens": 0,
        "output_tokens": 0,
        "cost_usd": "0.000000001",
        "uncertain_usd": "0",
        "held_usd": "0",
        "saved_usd": "0",
        "batched_calls": 0,
        "batch_saved_usd": "0",
        "cache_write_tokens": 0,
        "prompt_cache_saved_usd": "0",
    }


def test_groups_come_dearest_first_and_days_in_order():
    accounts = json.loads(usage_json({"=a": spent(1), None: spent(2)}, "account"))
    assert [each["account"] for each in accounts] == [None, "=a"]
    days = json.loads(usage_json({"2030-01-02": spent(2), "2030-01-01": spent(1)}, "day"))
    assert [each["day"] for each in days] == ["2030-01-01", "2030-01-02"]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1"])
def test_a_name_is_text_in_a_spreadsheet(name):
    [row] = csv.DictReader(io.StringIO(usage_csv({name: spent("0.000011")}, "account")))
    assert (row["account"], row["cost_usd"]) == (f"'{name}", "0.000011")


def test_csv_without_grouping_has_one_row():
    assert usage_csv(spent(1)).splitlines()[1:] == ["2,1500,0,1,0,0,0,0,0,0,0,0,0"]


def test_a_name_is_text_on_a_terminal():
    shown = on_terminal(usage_table({"[/red]:smile:\x1b[2J\n": spent(1), None: spent(2)}, "run"))
    assert r"[/red]:smile:\x1b[2J\n" in shown
    assert "(none)" in shown
    assert shown.splitlines()[-1].split()[:5] == ["Total", "4", "3,000", "0", "$3.00"]


def test_a_small_cost_is_not_shown_as_nothing():
    assert "$0.000011" in on_terminal(usage_table(spent("0.000011")))


def test_nothing_to_report():
    assert "Total" in on_terminal(usage_table({}, "day"))
    assert "No calls" in usage_page(Usage(), days={})


def test_the_chart_keeps_quiet_days_and_one_scale():
    chart = daily_chart({"2030-01-31": spent(5), "2030-02-02": spent(8, 2)}, Decimal(10))
    first, quiet, last = (column.bars for column in chart.columns)
    assert quiet == {}
    assert first["cost"][1] * 2 == pytest.approx(100 - chart.limit, abs=0.01)
    assert last["uncertain"][0] == pytest.approx(chart.limit, abs=0.01)
    assert chart.limit > 0


def test_a_distant_budget_does_not_flatten_the_chart():
    days = {"2030-01-01": spent("0.0003")}
    assert daily_chart(days, Decimal(10)).columns[0].bars["cost"][1] > 50
    assert "far above" in usage_page(spent("0.0003"), days=days, daily_budget=Decimal(10))


@pytest.mark.parametrize("cap", [0, 1, 100])
def test_a_budget_bar_never_overflows(cap):
    bar = budget_bar(BudgetState("overall", "2030-01", cap, spent=30, uncertain=10, held=10))
    assert sum(width for _, width in bar.segments.values()) == (50 if cap == 100 else 100)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
@pytest.mark.slow
def test_the_page_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    file = tmp_path / "usage.html"
    file.write_text(
        usage_page(
            {MARKUP: spent(10), "Zoë": spent(5)},
            "account",
            days={"2030-01-01": spent(10), "2030-01-02": spent(5)},
            daily_budget=Decimal(10),
            budgets=[
                BudgetState(f"account:{MARKUP}", "2030-01-02", 4 * NANO, spent=NANO),
                BudgetState("run:nightly", "total", None, spent=NANO),
            ],
            caption=MARKUP,
        )
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(file.as_uri())

        assert fetched == [file.as_uri()]
        assert page.locator("script").count() == 0
        assert page.locator("tbody th").all_inner_texts() == [MARKUP, "Zoë"]
        assert page.locator("dd b").first.inner_text() == "$15.00"
        full, half = (bar.bounding_box() for bar in page.locator(".chart rect.cost").all())
        assert full["height"] == pytest.approx(2 * half["height"], abs=1)
        assert full["y"] == pytest.approx(page.locator("line.limit").bounding_box()["y"], abs=4)
        used = page.locator(".budget rect.cost").bounding_box()["width"]
        assert 4 * used == pytest.approx(page.locator(".budget svg").bounding_box()["width"], abs=1)
