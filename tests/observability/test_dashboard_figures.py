"""What the dashboard says of a system in trouble, in Chromium on a desktop and on a phone."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from sluiceway import AsyncClient
from sluiceway.tasks import generate
from sluiceway.testing.simulator import Answer, Usage
from tests.support.browser import assert_fits, each_width, follow, press, serve_dashboard
from tests.support.faults import stopped
from tests.support.operator import await_state, free_port, report, sluiceway
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.in_process]


def figure(page, label):
    return page.locator(".figures > div", has=page.locator("dt", has_text=label))


def banner(page):
    return page.locator(".notices")


def assert_lists(page, link, jobs):
    """Check that this link shows the number of these jobs, and leads to just them."""
    expect(link).to_have_text(str(len(jobs)))
    link.click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Jobs")
    assert sorted(page.locator("tbody th").all_inner_texts()) == sorted(j.id[-8:] for j in jobs)
    page.go_back()


def failed(client, prompt, **fields):
    await_state(job := client.submit(prompt, cache=False, **fields), "failed")
    return job


def test_a_waiting_figure_links_to_queued_jobs_too(page, stack):
    names = {"account": "acme", "run": "night"}
    jobs = [stack.client.submit(f"Row {n}", **names) for n in range(3)]
    jobs += [
        stack.client.job(generate.apply_async([text], names, countdown=600).id) for text in "ab"
    ]
    assert {job.status() for job in jobs} == {"queued", "waiting"}
    site = serve_dashboard(stack)

    for _ in each_width(page):
        site.visit(page)
        assert_lists(page, figure(page, "Waiting").get_by_role("link"), jobs)
        assert_lists(page, page.locator(".legend", has_text="Waiting").get_by_role("link"), jobs)
        for path, name in (("/", "acme"), ("/accounts", "acme"), ("/runs", "night")):
            site.visit(page, path)
            row = page.get_by_role("row", name=name)
            assert_lists(page, row.locator("a[href*='state=un']"), jobs)
        site.visit(page, "/accounts/one?name=acme")
        assert_lists(page, figure(page, "Waiting").get_by_role("link"), jobs)
    assert report("cancel", "--state", "unstarted")["cancelled"] == 5


def test_a_budget_that_refuses_jobs_is_named_until_it_is_raised(page, stack):
    client = stack.start(PENNY)
    client.submit("Hello", account="thrifty").result(30)
    client.set_budget(account="thrifty", daily_usd="0.0101")  # 2% is used, and a call holds $0.01.
    refused = [failed(client, f"Row {n}", account="thrifty") for n in range(3)]
    stack.advance(1)
    site = serve_dashboard(stack)

    for _ in each_width(page):
        site.visit(page)
        expect(banner(page)).to_contain_text(re.compile("account:thrifty.*is refusing jobs"))
        expect(page.get_by_role("row", name="thrifty")).to_contain_text("refusing jobs")
        expect(figure(page, "Failed jobs")).to_contain_text("3 budget")
        for link in figure(page, "Failed jobs").get_by_role("link").all():
            assert_lists(page, link, refused)
    assert report("status")["failed_jobs"] == {"budget": 3}

    client.set_budget(account="thrifty", daily_usd=1000)
    expect(page.get_by_role("row", name="thrifty")).to_contain_text("will last")
    expect(banner(page)).not_to_contain_text("refusing")
    expect(banner(page)).to_contain_text("3 jobs failed in the last 10 minutes")
    stack.advance(601)
    site.visit(page, "/?range=1h")
    expect(banner(page)).to_contain_text("All is well")
    assert_lists(page, page.locator("p", has_text="in this period:").get_by_role("link"), refused)


def test_an_outage_shows_on_the_overview_and_on_its_jobs(page, stack):
    nowhere = {"base_url": f"http://127.0.0.1:{free_port()}/v1", "max_attempts": 1}
    client = stack.start(PENNY | nowhere)
    jobs = [failed(client, "The first")]
    site = serve_dashboard(stack)
    site.visit(page)
    expect(banner(page)).to_contain_text("main failed 1 of 1 call in the last minute")
    while jobs[-1].attempts():  # Until the breaker opens.
        jobs.append(failed(client, f"Row {len(jobs)}"))

    for _ in each_width(page):
        site.visit(page)
        expect(figure(page, "Failed jobs")).to_contain_text(f"{len(jobs)} network")
        expect(figure(page, "Calls")).not_to_contain_text(re.compile(r"\b0 failed"))
        expect(page.get_by_role("img", name="Failed calls")).to_be_visible()
        expect(banner(page)).not_to_contain_text("All is well")
        for job, words in ((jobs[0], "main: ClientConnectorError"), (jobs[-1], "main: not called")):
            site.visit(page, f"/jobs/one?id={job.id}")
            expect(page.locator(".timeline li").last).to_contain_text("Failed: network, at main")
            expect(page.locator(".timeline li").last).to_contain_text(words)

    again = report("retry", jobs[0].id)["jobs"][jobs[0].id]
    assert report("show", jobs[0].id)["retried_as"] == again
    for _ in each_width(page):
        site.visit(page, f"/jobs/one?id={jobs[0].id}")
        expect(page.get_by_role("link", name="Retry…")).to_have_count(0)
        follow(page, again[-8:])
        follow(page, jobs[0].id)
        expect(page.get_by_role("heading", level=1)).to_contain_text(jobs[0].id)


def test_the_banner_is_green_only_with_a_worker_few_failures_and_no_pause(page, stack):
    site = serve_dashboard(stack)
    site.visit(page)
    expect(banner(page)).to_contain_text("No worker is running")

    stack.worker()
    for job in [stack.client.submit(f"Row {n}") for n in range(20)]:
        job.result(30)
    stack.sim.on("malformed", "bad_request")
    failed(stack.client, "malformed")
    expect(figure(page, "Failed jobs")).to_contain_text("1 bad_request")
    expect(banner(page)).to_contain_text("All is well")

    stack.client.submit("malformed too", fallback="Sorry").result(30)
    expect(banner(page)).to_contain_text("1 job got a fallback")

    report("pause", "--account", "acme")
    stack.client.submit("Hello", account="acme")
    expect(banner(page)).to_contain_text("Jobs wait in 1 paused account ('acme')")


def test_cost_and_uncertain_spend_are_apart_and_a_phone_reaches_every_column(page, stack):
    client = stack.start(PENNY)
    stack.sim.on("dropped", Answer(damage="drop"), Answer(usage=Usage(10, 20)))
    job = client.submit("dropped", account="acme", run="night")
    job.result(30)
    site, both = serve_dashboard(stack), re.compile(r"\$0\.0002\s*\+ \$0\.01 uncertain")

    paths = ("/", "/jobs", f"/jobs/one?id={job.id}", "/accounts", "/accounts/one?name=acme")
    for _ in each_width(page):
        for path in (*paths, "/runs", "/spend"):
            site.visit(page, path)
            assert_fits(page)
            expect(page.locator("main")).to_contain_text(both)
            expect(page.locator("main")).not_to_contain_text("$0.0102")
            assert page.evaluate(UNREACHABLE_CELLS) == []
    assert both.search(sluiceway("account").stdout)
    shown = report("show", job.id)
    assert (shown["cost_usd"], shown["uncertain_usd"]) == ("0.0002", "0.01")
    assert re.search(
        r"Cost +\$0.0002 *\n *Uncertain +up to \$0.01", sluiceway("show", job.id).stdout
    )


# The cells that are hidden, or whose end is off the screen even after scrolling to them.
UNREACHABLE_CELLS = """() => [...document.querySelectorAll("td, th")].filter((cell) => {
  cell.scrollIntoView({ inline: "end" });
  return !cell.checkVisibility() || cell.getBoundingClientRect().right > innerWidth;
}).map((cell) => cell.textContent)"""


def test_a_run_shows_its_rows_when_it_is_resumed_or_stopped(page, stack):
    client, rows = stack.start(PENNY), [{"text": f"<{n}>"} for n in range(40)]
    options = {"prompt": "{{ text }}", "progress": False}
    for number in range(25):
        stack.sim.on(f"<{number}>", "bad_request", *[Answer()][: number > 1])
    for _ in range(2):
        client.run(rows, name="resumed", **options)
    still_failing = client.jobs(run="resumed", state="failed", limit=2)
    assert len(client.jobs(run="resumed")) == 65

    async def stop_early():
        async with AsyncClient() as other:
            long = [{"text": "endless" if n >= 16 else f"Row {n}"} for n in range(300)]
            run = asyncio.create_task(other.run(long, name="stopped", account="slow", **options))
            await asyncio.to_thread(wait_until, has_stalled, 60)
            run.cancel()
            await asyncio.wait([run])

    def has_stalled():
        return len(client.jobs(run="stopped", state="succeeded")) == 16

    stack.sim.on("endless", Answer(damage="hang"))
    client.set_limits("slow", max_depth=20, max_concurrency=2)
    with ThreadPoolExecutor(1) as thread:  # The browser's event loop has this one.
        thread.submit(asyncio.run, stop_early()).result()
    site = serve_dashboard(stack)

    for _ in each_width(page):
        site.visit(page, "/runs")
        resumed, stopped_run = (page.get_by_role("row", name=n) for n in ("resumed", "stopped"))
        expect(resumed.get_by_role("cell")).to_contain_text(["100%", "40", "0", "2", "0"])
        expect(stopped_run.get_by_role("cell")).to_contain_text(["5%", "300", "not submitted"])
        assert_lists(page, resumed.locator("a[href*='state=failed']"), still_failing)


def test_each_kind_of_pause_says_what_its_jobs_do(page, stack, postgres_server):
    providers = {"main": stack.provider(), "spare": stack.provider()}
    pool = {"east": stack.provider(), "west": stack.provider()}
    routes = {"default": ["main", "spare"], "pooled": [list(pool)]}
    stack.start(providers=providers | pool, routes=routes)
    site = serve_dashboard(stack)
    main, spare = (page.get_by_role("region", name=name) for name in providers)

    for _ in each_width(page):
        site.visit(page, "/providers")
        expect(spare.get_by_role("button")).to_have_text(["Pause"])
        main.get_by_role("button", name="Pause", exact=True).click()
        expect(main).to_contain_text("Its jobs wait.")
        press(page, "Resume")
        press(page, "Pause and fail over")
        expect(main).to_contain_text(re.compile("with failover.*Its jobs go on to spare", re.S))
        press(page, "Resume")

    report("pause", "spare", "--failover")
    report("pause", "east")
    for _ in each_width(page):
        site.visit(page)
        expect(banner(page)).to_contain_text("no route has a model to fail over to")
        expect(banner(page)).to_contain_text("east is paused. Its jobs go to west")
    with stopped(postgres_server):
        for _ in each_width(page):
            site.visit(page, "/providers")
            expect(spare.locator(".badge")).to_have_text("unknown")
