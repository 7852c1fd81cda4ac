"""A dry run says what the run would do, also where a model cannot take the request."""

import json
from decimal import Decimal

import pytest

from tests.support.analyst import Analyst, parsed, save, sluiceway

LOGPROBS = ("--param", "logprobs=true")


@pytest.fixture
def analyst(tmp_path):
    with Analyst(tmp_path) as analyst:
        basics = {"model": "sim", "api_key": "made-up", "max_output_tokens": 100}
        claude = {"kind": "anthropic", "base_url": analyst.sim.url.removesuffix("/v1")}
        gpt = {"kind": "openai", "base_url": analyst.sim.url}
        providers = {
            "claude": basics | claude | {"price": {"input": 0, "output": 10}},
            "gpt": basics | gpt | {"price": {"input": 3, "output": 20}},
        }
        analyst.configure(providers=providers)
        save("in.jsonl", "one", "two", {"prompt": "three", "route": "gpt"})
        yield analyst


def dry_run(*options, file="in.jsonl"):
    return json.loads(sluiceway("run", file, "--dry-run", "--json", *options).stdout)


def test_rows_that_no_model_can_take_are_said_to_fail(analyst):
    result = sluiceway("run", "in.jsonl", "--dry-run", "--route", "claude", *LOGPROBS)

    said = " ".join(result.stderr.split())
    assert result.exit_code == 1
    assert "Rows    3, of which 2 would fail" in result.stdout
    assert "for 1 call," in result.stdout
    assert "2 rows would fail, since claude" in said and "takes no `logprobs`" in said
    assert "The file is good" not in said


def test_rows_that_the_first_model_cannot_take_are_priced_on_the_next(analyst):
    passed_on, direct = dry_run(*LOGPROBS), dry_run("--route", "gpt", *LOGPROBS)

    [warning] = passed_on.pop("warnings")
    assert warning.startswith("2 rows would go to gpt, since claude")
    assert passed_on | {"warnings": []} == direct


def test_a_hint_that_would_be_left_out_is_named(analyst):
    found = dry_run("--param", "seed=7")
    assert found["warnings"] == ["2 rows would be sent without `seed`, which claude does not take."]
    assert (found["to_ask"], found["refused"]) == (3, 0)


def test_a_part_with_no_price_is_said_to_fail(analyst):
    found = dry_run("--route", "gpt", "--param", 'service_tier="gold"')
    assert (found["refused"], found["calls"]) == (3, 0)
    assert "`tiers.gold`" in found["warnings"][0]


@pytest.mark.slow
def test_the_run_then_does_what_the_dry_run_said(analyst):
    options = ("--route", "claude", *LOGPROBS)
    found, rows = dry_run(*options), parsed(sluiceway("run", "in.jsonl", *options).stdout)

    assert [row["state"] for row in rows] == ["failed", "failed", "succeeded"]
    assert (found["refused"], found["calls"]) == (2, analyst.sim.totals.calls)
    assert rows[0]["error"]["message"].removeprefix("claude: ") in found["warnings"][0]


def test_a_file_costs_the_sum_of_its_rows(analyst):
    """Rows that are alike are priced once, so these differ in each way that changes a price."""
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    rows = [
        *({"prompt": text} for text in ("abcdefgh", "ABCDEFGH", "äöüäöüäö", "abcdefgh" * 9)),
        {"prompt": "abcd", "system": "efgh"},
        {"prompt": "abcdefgh", "max_tokens": 7},
        {"prompt": "abcdefgh", "schema": {"type": "object"}},
        {"messages": [{"role": "user", "content": "abcdefgh", "name": "ann"}]},
        {"messages": [{"role": "user", "content": [image]}]},
        {"prompt": "abcdefgh", "route": "claude"},
    ]
    whole = dry_run("--route", "gpt", file=save("all.jsonl", *rows))
    each = [dry_run("--route", "gpt", file=save("one.jsonl", row)) for row in rows]
    for name in ("input_tokens", "most_output_tokens", "likely_usd", "most_with_retries_usd"):
        assert Decimal(whole[name]) == sum(Decimal(one[name]) for one in each)
