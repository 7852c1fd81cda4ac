"""Two providers are also a fallback chain, so a run says which rows the second one answered."""

from decimal import Decimal

import pytest

from sluiceway.formatting import dollars
from tests.support.analyst import save, sluiceway

pytestmark = [pytest.mark.in_process, pytest.mark.slow]


def test_rows_that_another_model_answered_are_counted_and_can_be_asked_again(stack, tmp_path):
    second = stack.simulator()
    providers = {"main": stack.provider(), "spare": stack.provider(second, model="large")}
    client = stack.start(providers=providers)
    stack.sim.on("hard", "bad_request", "bad_request", "ok")
    rows = [{"prompt": text} for text in ("easy", "hard")]

    with pytest.warns(UserWarning, match="Another model .* answered 1 row") as warned:
        out = client.run(rows, name="mixed")
    summary = sluiceway("run", save(tmp_path / "in.jsonl", "hard too")).stderr

    detail = f"1 by large at spare, for {dollars(Decimal(out[1]['cost_usd']))}"
    assert detail in str(warned[0].message)
    assert any("Degraded" in line and detail in line for line in summary.splitlines())
    asked = len(stack.sim.requests)
    again = client.run(rows, name="mixed", redo=True)
    assert [row["model"] for row in again] == ["sim", "sim"]
    assert [each.prompt for each in stack.sim.requests[asked:]] == ["hard"]


def test_a_row_that_failed_after_a_billed_call_has_its_cost(stack):
    client = stack.start()
    stack.sim.on("hard", "refusal")

    out = client.run([{"prompt": text} for text in ("easy", "hard")], name="billed")

    assert [row["state"] for row in out] == ["succeeded", "failed"]
    for rows in (out, client.results("billed")):
        assert sum(row["cost_usd"] for row in rows) == client.usage(run="billed").cost_usd
