"""After seeded, mixed traffic, each page agrees with the commands and each count with its list."""

import random
from collections import Counter, defaultdict
from decimal import Decimal
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

from sluiceway.formatting import counted, dollars
from sluiceway.tasks import generate
from sluiceway.testing.simulator import Answer, Usage
from tests.support.api import ServerThread, new_key, says
from tests.support.browser import serve_dashboard
from tests.support.operator import await_state, report
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.in_process]

ACCOUNTS = ("acme", "Zoë & co", "initech")
GROUPINGS = ("account", "api_key", "user", "run", "model", "day")
PRICED = {"price": {"input": 4, "cached_input": 1, "output": 10}, "max_output_tokens": 1000}
STEPS = {
    "plain": [Answer()],
    "cached": [Answer(usage=Usage(2000, 20, cached_tokens=1500))],
    "shaky": ["server", Answer()],
    "dropped": [Answer(damage="drop"), Answer()],
    "malformed": ["bad_request"],
}
SPEND_COLUMNS = {
    "Calls": "calls",
    "Tokens in": "input_tokens",
    "Tokens out": "output_tokens",
    "Cost": "cost_usd",
    "Uncertain": "uncertain_usd",
    "Held": "held_usd",
    "Saved": "saved_usd",
    "Saved by prompt caches": "prompt_cache_saved_usd",
}

# A page's tables, as lists of rows that map a heading to a cell's text, and its large figures.
READ_PAGE = """() => {
  const text = (node) => node.textContent.replace(/\\s+/g, " ").trim();
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const rows = (table) => all("tbody tr, tfoot tr", table).map((row) => Object.fromEntries(
    all("thead th", table).map((th, n) => [text(th).replace(" ↓", ""), text(row.cells[n])])
  ));
  return {
    tables: all("table").map(rows),
    figures: Object.fromEntries(all(".figures dt").map(
      (label) => [text(label), text(label.nextElementSibling.querySelector("b"))]
    )),
    counts: all("main a[href^='/jobs?']").map((link) => [link.getAttribute("href"), text(link)])
      .filter(([, label]) => /^[0-9,]+$/.test(label)),
  };
}"""


class Visitor:
    def __init__(self, page, site):
        self.page, self.site, self.counts = page, site, defaultdict(set)

    def read(self, path, **query):
        self.site.visit(self.page, f"{path}?{urlencode(query)}")
        shown = self.page.evaluate(READ_PAGE)
        self.counts[path] |= {(link, int(count)) for link, count in shown["counts"]}
        return shown["figures"], shown["tables"]

    def listed(self, link):
        """The rows of a list of jobs, from all of its pages."""
        query, rows = dict(parse_qsl(urlsplit(link).query)), []
        while link:
            for table in self.read("/jobs", **query)[1]:
                rows += table
            older = self.page.get_by_role("link", name="Older")
            link = older.count() and older.get_attribute("href")
            query = dict(parse_qsl(urlsplit(link or "").query))
        return rows


def money(shown):
    """Write a command's cost and uncertain spend as a page does."""
    cost, uncertain = (Decimal(shown[f"{name}_usd"]) for name in ("cost", "uncertain"))
    return dollars(cost) + (f" + {dollars(uncertain)} uncertain" if uncertain else "")


def is_rounded(text, exact):
    shown = Decimal(text.replace("$", "").replace(",", ""))
    return shown == Decimal(exact).quantize(shown) and bool(shown) == bool(Decimal(exact))


def make_traffic(stack, chance):
    """Leave jobs in every state, with retries, a resumed run and uncertain calls."""
    stack.configure(PRICED)
    stack.worker(concurrency=2)  # With more calls at once, the failures could open the breaker.
    client, server = stack.client, ServerThread(stack)

    def prompt(name):
        kind = chance.choice(list(STEPS))
        stack.sim.on(text := f"<{kind} {name}>", *STEPS[kind])
        return text

    def names():
        return {
            "account": chance.choice(ACCOUNTS),
            "user": chance.choice(("ann", "bob", None)),
            "run": chance.choice(("label", None)),
        }

    keys = [new_key(account, name="app") for account in ACCOUNTS]
    for number in range(8):
        body = says(prompt(f"call {number}"), user=chance.choice(("ann", "cy")))
        server.call("/v1/chat/completions", body, key=chance.choice(keys))
    jobs = [client.submit(prompt(number), **names()) for number in range(30)]
    jobs += [client.submit("The same", account="acme", cache=True) for _ in range(3)]
    client.set_budget(account="broke", daily_usd=0)
    jobs += [client.submit(f"Refused {n}", account="broke", run="label") for n in range(3)]
    for job in jobs:
        await_state(job, "succeeded", "failed")
    report("retry", "--account", "acme")

    rows = [{"text": prompt(f"row {number}")} for number in range(20)]
    client.run(rows, name="sheet", prompt="{{ text }}", progress=False)
    rows[:4] = [{"text": f"<edited {number}>"} for number in range(4)]
    stack.sim.on("<edited 0>", "bad_request")
    client.run(rows, name="sheet", prompt="{{ text }}", progress=False)
    wait_until(lambda: not client.jobs(state="unfinished"), 30)

    later = [generate.apply_async([f"Later {n}"], names(), countdown=3600) for n in range(9)]
    report("cancel", later[0].id)
    stack.sim.on("endless", Answer(damage="hang"))
    wait_until(client.submit("endless", account="acme", run="label").attempts, 30)


def test_every_total_is_the_commands_and_every_count_is_its_list(page, stack):
    make_traffic(stack, random.Random(1))
    visitor = Visitor(page, serve_dashboard(stack))
    status, jobs = report("status"), report("jobs", "--limit", 1000)
    whole = report("usage")
    assert all(Decimal(whole[field]) for field in SPEND_COLUMNS.values())

    check_overview(visitor, status, jobs, whole)
    check_accounts(visitor)
    check_keys(visitor)
    check_providers(visitor)
    check_runs(visitor)
    check_spend(visitor, whole)
    shown = {row["Job"]: row["Cost"] or "$0.00" for row in visitor.listed("/jobs")}
    assert shown == {job["id"][-8:]: money(job) for job in jobs}
    assert sum(Decimal(job["uncertain_usd"]) for job in jobs) == Decimal(whole["uncertain_usd"])

    assert all(visitor.counts[path] for path in ("/", "/accounts", "/accounts/one", "/runs"))
    for link, count in set().union(*visitor.counts.values()):
        assert len(visitor.listed(link)) == count, link


def check_overview(visitor, status, jobs, whole):
    figures, (waiting, spending, *_) = visitor.read("/")
    queues = status["queues"].values()
    assert int(figures["Waiting"]) == sum(queue["depth"] for queue in queues) > 0
    assert int(figures["Running"]) == sum(queue["running"] for queue in queues) > 0
    assert status["failed_jobs"] == Counter(j["error"] for j in jobs if j["state"] == "failed")
    assert int(figures["Failed jobs, 10 minutes"]) == sum(status["failed_jobs"].values())
    assert figures["Spent today"] == money(whole)
    assert [(row["Account"], int(row["Jobs"])) for row in waiting] == [
        (each["account"], each["waiting"]) for each in status["accounts"]
    ]
    assert {row["Account"]: row["Today"] for row in spending} == {
        each["account"]: money(each) for each in report("usage", "--by", "account")
    }


def check_accounts(visitor):
    _, (table,) = visitor.read("/accounts")
    accounts = {each["account"]: each for each in report("account")}
    assert {row["Account"] for row in table} >= {*ACCOUNTS, *accounts}
    for row in (row for row in table if row["Account"] in accounts):
        name, spent = row["Account"], money(report("usage", "--account", row["Account"]))
        counts = (str(accounts[name][field]) for field in ("waiting", "running"))
        expected = dict(zip(("Waiting", "Running"), counts, strict=True))
        expected |= {"Today": spent, "This month": spent}
        assert expected.items() <= row.items()
        assert expected.items() <= visitor.read("/accounts/one", name=name)[0].items()


def check_keys(visitor):
    _, (table,) = visitor.read("/keys")
    assert {row["Key"] for row in table} == {key["id"] for key in report("keys", "list")}
    for row in table:
        assert row["Today"] == row["This month"] == money(report("usage", "--api-key", row["Key"]))
    assert any(row["Today"] != "$0.00" for row in table)


def check_providers(visitor):
    """The last minute moves on, so the page and the command are read until they see the same."""

    def agree():
        provider = report("status")["providers"]["main"]
        calls, failures = (provider["last_minute"][name] for name in ("calls", "failures"))
        visitor.read("/providers")
        shown = visitor.page.get_by_role("region", name="main").inner_text()
        waiting = counted(provider["waiting"], "job")
        return f"{counted(calls, 'call')}, {failures} failed" in shown and f"\n{waiting}" in shown

    wait_until(agree)


def check_runs(visitor):
    _, (table,) = visitor.read("/runs")
    assert {row["Run"] for row in table} == {"label", "sheet"}
    for row in table:
        jobs = report("jobs", "--run", row["Run"], "--current")
        states = Counter(job["state"] if job["finished_at"] else "open" for job in jobs)
        shown = [int(row[heading]) for heading in ("Rows", "To do", "Failed", "Cancelled")]
        assert shown == [len(jobs), states["open"], states["failed"], states["cancelled"]]
        assert row["Spent"] == money(report("usage", "--run", row["Run"]))


def check_spend(visitor, whole):
    for by in GROUPINGS:
        figures, (table,) = visitor.read("/spend", by=by)
        groups = report("usage", "--by", by)
        for row, group in zip(table, [*groups, whole | {by: "Total"}], strict=True):
            assert next(iter(row.values())).removesuffix(" app") == (group[by] or "(none)")
            for heading, field in SPEND_COLUMNS.items():
                assert is_rounded(row[heading], group[field]), (by, row, group)
        for label, text in figures.items():
            assert text == dollars(Decimal(whole[SPEND_COLUMNS[label]]))
