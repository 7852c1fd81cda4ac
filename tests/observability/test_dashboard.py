"""Chromium drives each of the dashboard's pages and actions, on a live system."""

import csv
import io
import re
from decimal import Decimal
from pathlib import Path

import pytest
from playwright.sync_api import expect

from sluiceway.testing.simulator import Answer, Raw
from tests.support.batches import QUICK
from tests.support.browser import done, follow, press
from tests.support.faults import stopped
from tests.support.operator import await_state, report, start_dashboard
from tests.support.stack import KEY, PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

MARKUP = "=<img src=x onerror=alert(1)>/../&a=\"'"
SECRET = "Rumpelstiltskin"
PAGES = ("Overview", "Jobs", "Accounts", "Providers", "Runs", "Spend")


@pytest.fixture(scope="module")
def system(shared_stack):
    stack = shared_stack
    providers = {"main": stack.provider(**PENNY, rpm=6000), "spare": stack.provider(**PENNY)}
    routes = {"default": ["main"], "both": ["main", "spare"]}
    stack.configure(providers=providers, routes=routes, batches=QUICK)
    stack.worker()
    stack.dashboard, stack.link = start_dashboard(stack)
    stack.url = stack.link.partition("/?")[0]
    return stack


def visit(page, system, path):
    page.goto(system.link.replace("/?", f"{path}?"))


def test_the_overview_is_live_and_keeps_the_keyboards_place(page, system):
    visit(page, system, "/")
    expect(page.locator("main .notice")).to_contain_text("All is well")
    page.get_by_role("link", name="All accounts").focus()

    system.client.submit("Hello", account="early bird").result(30)
    report("pause", "--account", "early bird")
    system.client.submit("Again", account="early bird")

    waiting, spending = (page.locator("section", has_text=f"Who is {w}") for w in ("wait", "spend"))
    expect(waiting).to_contain_text(re.compile("early bird.*1.*the account to be resumed", re.S))
    expect(spending).to_contain_text(re.compile(r"early bird.*\$0.0002", re.S))
    expect(
        page.get_by_role("img", name="Calls", exact=True).locator("rect.series0")
    ).to_be_visible()
    expect(page.get_by_role("link", name="All accounts")).to_be_focused()
    expect(page.get_by_role("heading", name="Activity")).to_contain_text("per 5 seconds")
    follow(page, "6 hours")
    expect(page.get_by_role("heading", name="Activity")).to_contain_text("per 6 minutes")
    report("cancel", "--account", "early bird")


def test_a_jobs_timeline_and_retrying_and_cancelling_it(page, system):
    system.sim.on("shaky", "server", "bad_request", Answer(damage="hang"))
    failed = system.client.submit("shaky", account="solo")
    await_state(failed, "failed")
    visit(page, system, "/jobs")
    page.get_by_label("Account").fill("solo")
    page.get_by_label("State").select_option("failed")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("state=failed.*account=solo"))
    follow(page, failed.id[-8:])

    steps = ["Waited", "Attempt 1 to main server", "Waited", "Attempt 2", "Failed: bad_request"]
    expect(page.locator(".timeline li")).to_contain_text(steps)
    follow(page, "Retry…")
    press(page, "Retry 1 job")
    done(page, "Retried 1 job")

    (again,) = (job for job in system.client.jobs(account="solo") if job.id != failed.id)
    page.goto(f"{system.url}/jobs/one?id={again.id}")
    expect(page.locator(".timeline")).to_contain_text("under way")
    press(page, "Cancel")
    done(page, "Cancelled 1 job")
    assert system.client.job(again.id).status() == "cancelled"


def test_a_bulk_action_says_what_it_takes_and_takes_only_that(page, system):
    client = system.client
    report("pause", "--account", "bulk")
    for number in range(60):
        client.submit(f"Row {number}", account="bulk", run="night" if number else "day")
    visit(page, system, "/runs")
    expect(page.get_by_role("row", name="night")).to_contain_text(re.compile("0%.*59", re.S))
    follow(page, "night")
    follow(page, "Older")
    expect(page.locator("tbody tr")).to_have_count(9)

    press(page, "Cancel matching…")
    expect(page.get_by_role("heading")).to_have_text("Cancel 59 jobs?")
    expect(page.locator("dl")).to_contain_text("up to $0.59")
    late = client.submit("After the count", account="bulk", run="night")
    press(page, "Cancel 59 jobs")
    done(page, "Cancelled 59 jobs")
    assert late.status() in ("queued", "waiting")

    page.goto(f"{system.url}/jobs?run=night&state=cancelled")
    press(page, "Retry matching…")
    expect(page.locator("dl")).to_contain_text("about 1 second")
    press(page, "Retry 59 jobs")
    done(page, "Retried 59 jobs")
    assert report("cancel", "--account", "bulk") == {"cancelled": 61}
    assert re.search(r"did /jobs/cancel .*Cancelled 59", system.dashboard.log)


def test_a_batch_shows_its_progress_and_its_saving(page, system):
    system.sim.configure(batch_latency=3600)
    job = system.client.submit("No hurry", account="patient", batch=True)
    wait_until(job.attempts, 30)
    visit(page, system, "/jobs")
    follow(page, job.id[-8:])
    expect(page.locator(".timeline li")).to_contain_text(["Waited", "in a batch"])
    follow(page, f"batch {job.attempts()[0].batch[-8:]}")

    batches = page.get_by_role("region", name="Provider batches")
    expect(
        batches.get_by_role("row", name=re.compile(r"running main .* 0% 1 \$0.005"))
    ).to_be_visible()
    system.sim.advance(3600)
    ended = re.compile(r"ended main .* 100% 1 \$0.00 \$0.0001 \$0.0001")
    expect(batches.get_by_role("row", name=ended)).to_be_visible()


def test_steering_an_account(page, system):
    system.client.submit("Hello", account=MARKUP, cache=False).result(30)
    visit(page, system, "/accounts")
    page.get_by_role("searchbox").fill("<IMG")
    press(page, "Search")
    follow(page, MARKUP)
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)

    page.get_by_label("Dollars a day").fill("$2.50")
    page.get_by_label("Weight").fill("3")
    page.get_by_label("Calls at once").fill("7")
    press(page, "Save")
    press(page, "Pause")
    done(page, "Its jobs wait")
    shown = report("account", MARKUP)
    assert (shown["daily_usd"], shown["weight"], shown["max_concurrency"]) == ("2.5", 3, 7)
    assert shown["paused"]

    press(page, "Resume")
    press(page, "Reset to the settings file")
    done(page, "apply again")
    shown = report("account", MARKUP)
    assert (shown["daily_usd"], shown["weight"], shown["paused"]) == (None, 1, False)


def test_pausing_a_provider(page, system):
    visit(page, system, "/providers")
    main = page.get_by_role("region", name="main")
    expect(main).to_contain_text("6,000 rpm")

    main.get_by_role("button", name="Pause", exact=True).click()
    done(page, "Paused main")
    job = system.client.submit("While it is paused", route="both")
    expect(main).to_contain_text("1 job")
    press(page, "Resume")
    assert job.result(30).provider == "main"

    main.get_by_role("button", name="Pause and fail over").click()
    done(page, "Paused main")
    assert system.client.submit("Elsewhere", route="both").result(30).provider == "spare"
    press(page, "Resume")
    done(page, "Resumed main")


def test_spend_by_two_groupings_as_a_page_and_as_csv(page, system):
    system.client.submit("Hello", account="=Zoë", run="sheet", cache=False).result(30)
    visit(page, system, "/spend")
    page.get_by_label("Then by").select_option("model")
    page.get_by_label("Run").fill("sheet")
    press(page, "Show")
    expect(page.get_by_role("row", name="=Zoë sim 1 10 20 $0.00020")).to_be_visible()

    with page.expect_download() as download:
        follow(page, "Download CSV")
    text = Path(download.value.path()).read_text("utf-8-sig")
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["account"], row["model"], row["cost_usd"]) == ("'=Zoë", "sim", "0.0002")

    page.get_by_label("Dollars a month").fill("123")
    press(page, "Save")
    expect(page.locator(".budget").last).to_contain_text("of $123.00")
    assert Decimal(123) in [budget.limit_usd for budget in system.client.budgets()]


def test_users_text_stays_text_and_prompts_need_the_flag(page, system):
    body = f'{{"error": {{"message": "{SECRET} <b>is</b> wrong for {KEY}"}}}}'
    system.sim.on(SECRET, Raw(400, body=body))
    fields = dict.fromkeys(("account", "run", "entity", "key"), MARKUP)
    job = system.client.submit(SECRET, metadata={MARKUP: "</pre>\u202e"}, **fields)
    await_state(job, "failed")
    page.set_viewport_size({"width": 360, "height": 700})

    page.goto(system.link)
    for path in ("/", *(f"/{name.lower()}" for name in PAGES[1:]), f"/jobs/one?id={job.id}"):
        page.goto(system.url + path)
        assert page.locator("main img, main script").count() == 0
        assert SECRET not in page.content() and KEY not in page.content()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    expect(page.locator("pre")).to_contain_text(r"</pre>\u202e")

    _, link = start_dashboard(system, "--texts", "--read-only")
    page.goto(link.replace("/?", f"/jobs/one?id={job.id}&"))
    expect(page.locator(".timeline")).to_contain_text(f"{SECRET} <b>is</b> wrong")
    expect(page.locator("pre").last).to_contain_text(SECRET)
    expect(page.get_by_role("button")).to_have_text(["Sign out"])
    assert KEY not in page.content()


def test_empty_pages_help_and_a_server_that_is_away_is_named(page, stack, postgres_server):
    password = "correct horse battery"
    dashboard, link = start_dashboard(stack, SLUICEWAY_DASHBOARD_PASSWORD=password)
    page.goto(f"{link}runs")
    page.keyboard.type("a guess\n")
    expect(page.locator("main [role=alert]")).to_have_text("That is not the password.")
    page.keyboard.type(f"{password}\n")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Runs")

    hints = ("No worker is running", "generate.delay", 'account="acme"', "main", "run=", "No calls")
    for name, hint in zip(PAGES, hints, strict=True):
        follow(page, name)
        expect(page.locator("main")).to_contain_text(hint)

    follow(page, "Overview")
    with stopped(postgres_server):
        expect(page.locator("main .notice").first).to_contain_text("The database is unavailable")
        follow(page, "Jobs")
        expect(page.get_by_role("heading")).to_have_text("A server is unavailable")
    expect(page.locator("main")).to_contain_text("No job has been submitted")

    press(page, "Sign out")
    expect(page.get_by_label("Password")).to_be_focused()
    page.keyboard.type(f"{password}\n")
    expect(page).to_have_title("Overview · Sluiceway")
    assert dashboard.stop() == 0
    expect(page.locator("#offline")).to_be_visible()
    assert "Traceback" not in dashboard.log and password not in dashboard.log
