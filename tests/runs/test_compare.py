"""`client.compare` and `sluiceway compare`, on two simulated models with different prices."""

import asyncio
import json
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
from pydantic import BaseModel

from sluiceway import AsyncClient, Client, InvalidRequest, Settings
from sluiceway.testing.simulator import Answer
from tests.support.analyst import sluiceway
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.in_process, pytest.mark.filterwarnings("ignore::UserWarning:sluiceway")]

MODELS = {"small": {"route": "small"}, "large": {"route": "large"}}
SMALL_USD, LARGE_USD = 0.011, 0.11  # For 1,000 calls of 10 tokens in and 20 out.
RIGHT, WRONG = Answer(data={"team": "post"}), Answer(data={"team": "bank"})


class Label(BaseModel):
    team: str


@pytest.fixture(scope="module")
def _large(shared_stack):
    large = shared_stack.simulator()
    providers = {
        "small": shared_stack.provider(),
        "large": shared_stack.provider(large, model="big", price={"input": 1, "output": 5}),
    }
    shared_stack.start(providers=providers, routes={"default": ["small", "large"]})
    return large


@pytest.fixture
def small(shared_stack):
    return fresh(shared_stack.sim)


@pytest.fixture
def large(_large):
    return fresh(_large)


def fresh(sim):
    sim.reset()
    sim.configure(default=RIGHT, latency=0)
    return sim


@pytest.fixture
def client(shared_stack, small, large, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return shared_stack.client


@pytest.fixture
def options(request):
    """The prompt has the test's name in it, so that no test finds another's answers cached."""
    prompt = f"{{{{ text }}}} #{abs(hash(request.node.name))}"
    return {"prompt": prompt, "schema": Label, "truth": {"team": "known"}, "progress": False}


def tickets(**counts):
    texts = [f"{kind} {n}" for kind, count in counts.items() for n in range(count)]
    return pd.DataFrame({"text": texts, "known": "Post"})


def figures(comparison, *names):
    return {each["variant"]: [each[name] for name in names] for each in comparison.variants}


@pytest.mark.slow
def test_the_figures_are_those_of_an_independent_calculation(client, small, large, options):
    from scipy.stats import binomtest

    frame = tickets(easy=31, hard=14, odd=3, neither=4, refused=2).sample(frac=1, random_state=1)
    frame.loc[[0, 1, 31], "known"] = None
    for kind, sims in {"hard": [small], "odd": [large], "neither": [small, large]}.items():
        for sim in sims:
            sim.on(kind, WRONG)
    small.on("refused", "refusal")

    comparison = client.compare(frame, MODELS, name="whole", **options)

    labelled, right = frame["known"].notna().to_numpy(), {}
    for each in comparison.variants:
        out = client.results(each["run"], into="pandas")
        right[each["variant"]] = is_right = (out["team"] == "post")[labelled]
        low, high = binomtest(is_right.sum(), len(is_right)).proportion_ci(method="wilson")
        assert each["answered"] == out["team"].notna().sum()
        assert [each[f"agreement{end}"] for end in ("", "_low", "_high")] == pytest.approx(
            [is_right.mean(), low, high]
        )
        spent = float(client.usage(run=each["run"]).cost_usd)
        assert each["usd_per_1000"] == pytest.approx(1000 * spent / each["answered"])
    wins, losses = (right["large"] > right["small"]).sum(), (right["large"] < right["small"]).sum()
    [pair] = comparison.pairs
    assert (pair["first"], pair["only_first"], pair["only_second"]) == ("large", wins, losses)
    assert pair["p_value"] == pytest.approx(binomtest(wins, wins + losses).pvalue)
    assert comparison.findings[0] == (
        "'large' agrees more often than 'small', beyond the noise: only 'large' was right on 15 "
        "rows, and only 'small' on 3 (paired test, p = 0.008). 'small' gave no answer to 2 of "
        "those 15."
    )
    differing = frame.iloc[[row["row"] for row in comparison.differences]]
    assert sorted(differing.index) == [*range(31, 48), 52, 53]

    command = sluiceway("compare", "whole-small", "whole-large", "--truth", "team=known", "--json")
    again = json.loads(command.stdout)["variants"]
    assert again == [each | {"variant": each["run"]} for each in comparison.variants]


def test_a_small_difference_is_called_noise_and_its_rows_are_shown(client, small, options):
    small.on("hard", WRONG)

    comparison = client.compare(pl.from_pandas(tickets(easy=4, hard=2)), MODELS, **options)

    assert figures(comparison, "agreed", "usd_per_1000") == {
        "small": [4, SMALL_USD],
        "large": [6, LARGE_USD],
    }
    assert comparison.differences == [
        {"row": 4 + n, "text": f"hard {n}", "known": "Post", "small": "bank", "large": "post"}
        for n in range(2)
    ]
    for shown in (str(comparison), comparison._repr_html_()):
        assert "is within the noise" in shown
        assert "more often" not in shown
        assert all(part in shown for part in ("66.7% of 6", "30.0% to 90.3%", "$0.11", "hard 1"))


@pytest.mark.slow
def test_a_lead_that_only_stands_out_among_many_pairs_is_called_noise(client, small, options):
    small.on("hard", WRONG)
    frame, third = tickets(hard=6), {"again": MODELS["large"]}

    [alone] = client.compare(frame, MODELS, **options).pairs
    among = client.compare(frame, MODELS | third, **options).pairs

    assert (alone["p_value"], alone["is_significant"]) == (pytest.approx(1 / 32), True)
    assert [pair["is_significant"] for pair in among] == [False] * 3


def test_failed_rows_count_as_wrong_and_make_nothing_cheaper_or_quicker(client, small, options):
    small.on("free", "bad_request")
    small.on("paid", "refusal")

    comparison = client.compare(tickets(easy=1, free=2, paid=1), MODELS, **options)

    found = figures(comparison, "answered", "agreement", "usd_per_1000", "latency_s")
    assert found["small"] == [1, 0.25, 2 * SMALL_USD, None]
    assert "Failed, and counted as wrong: 3 rows of 'small'." in str(comparison)


@pytest.mark.slow
def test_asking_again_keeps_the_cost_of_the_tries_that_failed(client, small, large, options):
    small.on("shaky", "refusal", RIGHT)
    for _ in range(2):
        comparison = client.compare(tickets(shaky=1), MODELS, name="twice", **options)

    assert figures(comparison, "answered", "usd_per_1000")["small"] == [1, 2 * SMALL_USD]
    assert "every try: 1 row of 'small'." in str(comparison)
    assert (small.totals.calls, large.totals.calls) == (2, 1)


@pytest.mark.slow
def test_a_variant_whose_model_has_changed_is_asked_again(client, small, large, options):
    options |= {"name": "upgrade", "cache": False}
    small.configure(default=WRONG)
    client.compare(tickets(easy=1), MODELS, **options)
    small.configure(default=RIGHT)
    providers = (settings := Settings()).providers
    newer = providers | {"small": providers["small"].model_copy(update={"model": "newer"})}

    with Client(settings.model_copy(update={"providers": newer})) as upgraded:
        comparison = upgraded.compare(tickets(easy=1), MODELS, **options)

    assert (comparison.variants[0]["agreed"], large.totals.calls) == (1, 1)


@pytest.mark.slow
def test_a_folder_is_compared_file_by_file(client, small, options):
    small.on("hard", WRONG)
    Path("notes").mkdir()
    for kind in ("easy", "hard"):
        Path(f"notes/{kind}.txt").write_text(kind)

    [row] = client.compare("notes", MODELS, **options | {"truth": None}).differences

    assert (row["name"], row["small"], row["large"]) == ("hard.txt", "bank", "post")


def test_cached_answers_count_at_the_cost_and_latency_of_their_calls(client, small, options):
    small.configure(latency=0.05)
    first, second = (client.compare(tickets(easy=3), MODELS, **options) for _ in range(2))

    assert small.totals.calls == 3
    assert figures(second, "reused", "usd_per_1000")["small"] == [3, SMALL_USD]
    assert figures(second, "latency_s") == figures(first, "latency_s")
    assert second.variants[0]["latency_s"] >= 0.05
    assert "the original call: 3 rows of 'small'" in str(second)


def test_another_models_answer_or_a_fallback_is_no_credit_to_a_variant(client, small, options):
    small.on("hard", "too_large")
    variants = {"chain": {}, "canned": {"route": "small", "fallback": {"team": "post"}}}

    comparison = client.compare(tickets(easy=2, hard=2), variants, **options)

    found = figures(comparison, "answered", "degraded", "agreement", "usd_per_1000")
    assert found == {name: [2, 2, 0.5, SMALL_USD] for name in variants}
    assert "a fallback, and counted as wrong: 2 rows of 'chain'" in str(comparison)


@pytest.mark.slow
def test_a_replay_has_no_cost_rather_than_a_cost_of_nothing(client, options):
    client.compare(tickets(easy=2), MODELS, name="taped", **options)
    variants = {"live": MODELS["small"], "taped": {"route": "large", "replay": "taped-large"}}

    comparison = client.compare(tickets(easy=2), variants, **options)

    assert figures(comparison, "agreed", "usd_per_1000")["taped"] == [2, None]


@pytest.mark.slow
def test_a_call_that_reported_no_usage_is_not_free(client, small, options):
    small.configure(default=Answer(data={"team": "post"}, report_usage=False))
    comparison = client.compare(tickets(easy=1), MODELS, name="unsure", **options)
    uncertain = client.usage(run="unsure-small").uncertain_usd
    assert comparison.variants[0]["usd_per_1000"] == float(1000 * uncertain) > SMALL_USD


def test_with_no_labels_and_no_schema_the_texts_are_compared(client, small, large):
    small.configure(default=Answer("Yes"))
    large.configure(default=Answer(" yes"))
    large.on("<b>", Answer("<script>\x1b[2J"))
    rows = iter([{"prompt": "Plain"}, {"prompt": "<b>Bold"}])
    variants = {"<i>": MODELS["small"], "prompt": MODELS["large"]}

    comparison = client.compare(rows, variants, progress=False)

    assert comparison.differences == [
        {"row": 1, "prompt": "<b>Bold", "<i>": "Yes", "variant_prompt": "<script>\x1b[2J"}
    ]
    assert (comparison.pairs, comparison.variants[0]["agreement"]) == ([], None)
    html = comparison._repr_html_()
    assert not any(raw in html for raw in ("<script>", "<b>", "<i>", "\x1b", "&amp;"))
    assert "\x1b" not in str(comparison)


def test_a_variant_adds_to_the_shared_params_and_replaces_the_prompt(client, small, options):
    Path("own.j2").write_text("Own {{ text }}")
    variants = {"seeded": {"params": {"seed": 7}}, "own": {"template": "own.j2"}}
    frame = tickets(easy=3).rename(columns={"known": "Team"})
    options |= {"truth": {"team": "team"}, "params": {"top_p": 0.5}, "limit": 1}

    estimates = client.compare(frame, variants, dry_run=True, **options)
    comparison = client.compare(frame, variants, **options)

    assert {name: each["to_ask"] for name, each in estimates.items()} == {"seeded": 1, "own": 1}
    sent = [(r.prompt[:4], r.body["top_p"], r.body.get("seed")) for r in small.requests]
    assert sent == [("easy", 0.5, 7), ("Own ", 0.5, None)]
    assert figures(comparison, "rows", "agreed") == {"seeded": [1, 1], "own": [1, 1]}


@pytest.mark.parametrize(
    ("second", "changes", "message"),
    [
        ({"route": "huge"}, {}, "variant 'second'.*huge"),
        ({"promt": "x"}, {}, "variant 'second'.*did you mean `prompt`"),
        ({"limit": 1}, {}, "limit: give it to `compare` itself"),
        ({"schema": None}, {}, "'second' have no property 'team'"),
        ("large", {}, "variants: give two or more"),
        ({}, {"samples": 3}, "not independent"),
        ({}, {"truth": {"team": "gold"}}, "no column 'gold'"),
        ({}, {"truth": {"team": "blank"}}, "empty in every row"),
        ({}, {"truth": "known"}, "give each property its column"),
    ],
)
def test_a_mistake_in_any_variant_sends_nothing(client, small, options, second, changes, message):
    frame = tickets(easy=2).assign(blank=None)
    with pytest.raises(InvalidRequest, match=message):
        client.compare(frame, {"first": {}, "second": second}, **options | changes)
    assert small.totals.calls == 0


@pytest.mark.slow
def test_the_class_labels_of_a_data_set_are_compared_by_name(client, options):
    import datasets

    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "known": [1, 0, -1]})
    rows = rows.cast_column("known", datasets.ClassLabel(names=["bank", "post"]))

    async def main():
        async with AsyncClient() as own:
            return await own.compare(rows, MODELS, **options)

    assert figures(asyncio.run(main()), "agreed", "labelled")["small"] == [1, 2]


@pytest.mark.slow
def test_a_repaired_run_still_has_the_cost_of_its_failures(client, small):
    small.on("First hard", "refusal")
    frame, options = tickets(easy=1, hard=1), {"route": "small", "cache": False}
    client.run(frame, name="mended", prompt="First {{ text }}", **options)
    client.run(frame, name="mended", prompt="Second {{ text }}", only_failed=True, **options)
    client.run(frame, name="sound", prompt="Second {{ text }}", **options)

    found = json.loads(sluiceway("compare", "mended", "sound", "--json").stdout)

    assert [each["usd_per_1000"] for each in found["variants"]] == [1.5 * SMALL_USD, SMALL_USD]
    assert "includes 1 failed job" in found["findings"][-1]


def run_file(name, frame, *flags):
    frame.to_csv(f"{name}.csv", index=False)
    sluiceway("run", f"{name}.csv", "--run", name, "--prompt", f"{name} {{{{ text }}}}", *flags)


@pytest.mark.slow
def test_the_command_pairs_rows_by_their_cells_and_not_their_order(client, small, large):
    for sim in (small, large):
        sim.configure(default=Answer("post"))
        sim.on("hard", Answer("bank"))
    large.on("odd", Answer("shop"))
    frame = tickets(easy=2, hard=2, odd=1, extra=1)
    run_file("one", frame, "--route", "small", "--samples", 2)
    run_file("two", frame[:-1][::-1], "--route", "large")
    run_file("other", tickets(unlike=1))

    shown = sluiceway("compare", "one", "two", "--truth", "answer=Known").stdout

    lines = [line.split() for line in shown.splitlines()]
    assert lines[1][:7] == ["one", "5", "of", "5", "60.0%", "of", "5"]
    assert lines[-1] == ["4", "odd", "0", "Post", "post", "shop"]
    assert "Left out: 1 row of 'one'" in shown
    assert "They differ on 1 of 5 rows" in shown
    for arguments, message in {
        ("one",): "two or more",
        ("one", "nothing"): "No run named 'nothing'",
        ("one", "other"): "no row in common",
        ("one", "two", "--truth", "known"): "such as team=known_team",
        ("one", "two", "--truth", "team=known"): "no property 'team'",
    }.items():
        refused = sluiceway("compare", *arguments)
        assert (refused.exit_code, message in refused.stderr) == (2, True), refused.stderr


@pytest.mark.slow
def test_the_command_pairs_jobs_by_key_and_refuses_a_run_under_way(client, small):
    small.on("Same", Answer("Same"))
    small.on("Never", "timeout")
    for run, keys in {"left": "ab", "right": "ba"}.items():
        for key in keys:
            client.submit(f"Same {run}" if key == "a" else "Other", run=run, key=key).result(60)
    assert "They differ on 0 of 2 rows." in sluiceway("compare", "left", "right").stdout

    job = client.submit("Never", run="right", key="c")
    wait_until(lambda: job.info().state == "running")
    assert "1 row yet to end" in sluiceway("compare", "left", "right").stderr
    job.cancel()
