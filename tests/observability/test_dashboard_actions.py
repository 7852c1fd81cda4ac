"""Cancel and Retry do what was shown: those jobs and no others, within that cost, and once."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx2
import pytest
from playwright.sync_api import expect

from sluiceway.testing.simulator import Answer
from tests.support.browser import assert_fits, done, each_width, follow, press, serve_dashboard
from tests.support.operator import await_state, report, sluiceway
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.in_process]

CALLS = "SELECT 1 FROM sluiceway_attempts WHERE account = :account"


def configure(stack):
    """The route `counted` bills by a prompt's real size, and makes one attempt.

    The route `uncapped` makes one too, with a cap that the worker chooses.
    """
    counted = stack.provider(stack.counting, price={"input": 10, "output": 10}, max_attempts=1)
    providers = {"main": stack.provider(), "counted": counted | {"max_output_tokens": 600}}
    providers["uncapped"] = stack.provider(max_attempts=1) | {"max_output_tokens": None}
    routes = {"default": ["main"], "both": ["counted", "uncapped"]}
    stack.configure(providers=providers, routes=routes)


@pytest.fixture(scope="module")
def system(shared_stack):
    stack = shared_stack
    stack.counting = stack.simulator(usage=None)
    configure(stack)
    stack.worker(concurrency=20)
    stack.site = serve_dashboard(stack)
    return stack


def failures(system, count, **fields):
    """Make jobs that fail, and that succeed when they are retried."""
    sim = system.counting if fields.get("route") == "counted" else system.sim
    sim.configure(default="bad_request")
    jobs = [system.client.submit(f"Job {n}", cache=False, **fields) for n in range(count)]
    for job in jobs:
        await_state(job, "failed")
    sim.configure(default="ok")
    return jobs


def waiting(system, count, account):
    report("pause", "--account", account)
    return [system.client.submit(f"Job {n} of {account}", account=account) for n in range(count)]


def retried(account):
    return {job["retry_of"] for job in report("jobs", "--account", account)} - {None}


def ceiling_on(page):
    return Decimal(re.search(r"at most \$([\d.]*\d)", page.locator("dl").inner_text())[1])


def test_retry_takes_the_jobs_that_it_counted_while_more_are_failing(page, system):
    for account in each_width(page):
        shown = failures(system, 5, account=account)
        later = waiting(system, 3, account)  # They exist at the count, and fail after it.
        system.site.visit(page, f"/jobs?account={account}")
        press(page, "Retry matching…")
        expect(page.get_by_role("heading")).to_have_text("Retry 5 jobs?")
        assert_fits(page)
        system.sim.configure(default="bad_request")
        report("resume", "--account", account)
        for job in later:
            await_state(job, "failed")

        press(page, "Retry 5 jobs")

        done(page, "Retried 5 jobs.")
        assert retried(account) == {job.id for job in shown}
        wait_until(system.is_idle)


def test_the_quote_is_a_ceiling_for_conversations_with_history(page, system):
    client, long_answer = system.client, Answer("word " * 400)
    for width in each_width(page):
        account = f"talker-{width}"
        talk = {"account": account, "entity": "ann", "history": 4, "route": "counted"}
        shown = failures(system, 3, **talk)
        system.site.visit(page, f"/jobs/retry?account={account}")
        first = ceiling_on(page)
        system.counting.configure(default=long_answer)
        for number in range(4):
            client.submit(f"{number}: " + "long " * 4000, **talk).result(30)

        press(page, "Retry 3 jobs")
        expect(page.locator("main")).to_contain_text("could now cost more")
        assert not retried(account)
        follow(page, "Back")
        press(page, "Retry matching…")
        ceiling = ceiling_on(page)
        press(page, "Retry 3 jobs")
        done(page, "Retried 3 jobs.")

        again = [client.job(job.info().retried_as) for job in shown]
        assert first < sum(job.result(30).cost_usd for job in again) <= ceiling


def test_the_quote_counts_the_answers_that_the_retries_add_to_each_others_history(page, system):
    talk = {"account": "chain", "entity": "bob", "history": 8, "route": "counted"}
    failures(system, 8, **talk)
    report("account", "chain", "--max-concurrency", 1)  # Each then has the answers before it.
    system.counting.configure(default=Answer("word " * 400))
    system.site.visit(page, "/jobs/retry?account=chain")
    ceiling = ceiling_on(page)

    press(page, "Retry 8 jobs")

    done(page, "Retried 8 jobs.")
    wait_until(lambda: not report("jobs", "--account", "chain", "--state", "unfinished"))
    cost = system.client.usage(account="chain").cost_usd
    assert 8 * Decimal("0.006") * Decimal("1.5") < cost <= ceiling  # Far more than with no history.


def test_the_quote_has_room_for_a_long_thinking_budget(page, system):
    params = {"reasoning": {"max_tokens": 200_000}}
    (job,) = failures(system, 1, account="thinker", route="uncapped", params=params)

    system.site.visit(page, "/jobs/retry?account=thinker")

    assert ceiling_on(page) >= job.attempts()[0].hold_usd


def test_the_quote_counts_a_cut_off_call_to_any_model_of_the_route(page, system):
    system.counting.configure(default="bad_request")
    ceilings = {}
    for route in ("uncapped", "both"):
        failures(system, 1, account=f"cut-{route}", route=route)
        system.site.visit(page, f"/jobs/retry?account=cut-{route}")
        ceilings[route] = ceiling_on(page)

    assert ceilings["both"] >= ceilings["uncapped"]


def test_a_route_that_the_dashboard_does_not_know_is_not_quoted_as_free(page, system):
    failures(system, 1, account="elsewhere", route="counted")
    system.configure()  # The worker keeps the settings that it has.
    site = serve_dashboard(system)
    configure(system)

    site.visit(page, "/jobs/retry?account=elsewhere")

    expect(page.locator("dl")).to_contain_text("unknown: the dashboard has no prices")


def test_cancel_takes_all_that_were_waiting_and_says_why_any_were_left(page, system):
    for width in each_width(page):
        jobs = waiting(system, 200, account := f"flood-{width}")
        system.site.visit(page, "/")
        row = page.get_by_role("row", name=account).filter(has_text="resumed")
        row.get_by_role("link", name="200", exact=True).click()
        press(page, "Cancel matching…")
        expect(page.get_by_role("heading")).to_have_text("Cancel 200 jobs?")
        # Meanwhile one is cancelled, two are answered, three start, and a new one comes.
        jobs[-1].cancel()
        system.sim.on(f"of {account}", "ok", "ok", Answer(damage="hang"))
        report("account", account, "--max-concurrency", 3)
        report("resume", "--account", account)
        wait_until(lambda: len(system.sql(CALLS, account=account)) == 5)
        late = system.client.submit("Late", account=account)

        press(page, "Cancel 200 jobs")

        done(page, "Cancelled 197 jobs. 3 had started")
        done(page, "Left 2 jobs: already answered. Left 1 job: already cancelled.")
        assert [job["id"] for job in report("jobs", "--state", "unfinished")] == [late.id]
        late.cancel()
        assert_fits(page)


def test_a_double_click_acts_once_and_gives_the_true_count(page, system):
    for width in each_width(page):
        waiting(system, 13, account := f"hasty-{width}")
        system.site.visit(page, f"/jobs/cancel?account={account}")
        page.get_by_role("button", name="Cancel 13 jobs").dblclick(delay=30)
        expect(page.get_by_role("status")).to_have_text("Cancelled 13 jobs.")

        # With no script to stop it, the form arrives several times.
        page.goto(f"{system.site.url}/jobs/retry?account={account}&state=cancelled")
        form = page.locator("main form")
        action = system.site.url + form.get_attribute("action")
        fields = form.evaluate("form => Object.fromEntries(new FormData(form))")
        cookies = {each["name"]: each["value"] for each in page.context.cookies()}

        def send(_, action=action, fields=fields, cookies=cookies):
            with httpx2.Client(cookies=cookies, trust_env=False, follow_redirects=True) as web:
                return re.search(r'role="status">(.*?)<', web.post(action, data=fields).text)[1]

        with ThreadPoolExecutor() as threads:
            assert set(threads.map(send, range(3))) == {"Retried 13 jobs."}
        assert report("cancel", "--account", account) == {"cancelled": 13}


def test_an_action_goes_by_the_filter_that_is_typed_though_not_applied(page, system):
    waiting(system, 2, "mine"), waiting(system, 3, "theirs")
    for _ in each_width(page):
        system.site.visit(page, "/jobs")
        page.get_by_label("Account").fill("mine")
        press(page, "Cancel matching…")
        expect(page.get_by_role("heading")).to_have_text("Cancel 2 jobs?")

        follow(page, "Back")
        page.get_by_label("Since", exact=True).fill("a while")
        press(page, "Cancel matching…")
        expect(page.locator("label", has_text="Since").first).to_contain_text("Write it like")
        assert_fits(page)
    assert report("cancel", "--state", "unfinished") == {"cancelled": 5}


def test_an_account_at_its_max_depth_keeps_no_other_from_being_retried(page, system):
    for run in each_width(page):
        full, other = f"full-{run}", f"other-{run}"
        shown = failures(system, 5, account=full, run=run) + failures(
            system, 4, account=other, run=run
        )
        report("account", full, "--max-depth", 2)
        report("pause", "--account", full)
        system.site.visit(page, f"/jobs/retry?run={run}")

        press(page, "Retry 9 jobs")

        done(page, f"Retried 6 jobs. Left 3 jobs: the account '{full}' is at its max_depth of 2.")
        assert retried(full) | retried(other) == {job.id for job in shown[:2] + shown[5:]}
        wait_until(system.is_idle)

    (newer,) = failures(system, 1, account=other, run=run)
    told = json.loads(sluiceway("retry", "--run", run, "--json", exit_code=2).stdout)
    assert list(told["jobs"]) == [newer.id]
    assert told["left"] == {f"the account '{full}' is at its max_depth of 2": 3}
    wait_until(system.is_idle)
    report("cancel", "--all")


def test_a_job_and_its_retry_link_to_each_other(page, system):
    for _ in each_width(page):
        (job,) = failures(system, 1, account="twins")
        system.site.visit(page, f"/jobs/one?id={job.id}")
        follow(page, "Retry…")
        assert ceiling_on(page) > 0
        press(page, "Retry 1 job")
        done(page, f"Retried 1 job. The new job is {(new_id := job.info().retried_as)}.")
        expect(page.get_by_role("link", name="Retry…")).to_have_count(0)

        follow(page, new_id[-8:])
        expect(page.get_by_role("heading", level=1)).to_contain_text(new_id)
        follow(page, job.id)
        expect(page.get_by_role("heading", level=1)).to_contain_text(job.id)
        wait_until(system.is_idle)


def test_a_page_that_is_not_refreshing_says_so(page, system):
    page.clock.install()
    for _ in each_width(page):
        system.site.visit(page, "/")
        expect(page.locator("main")).not_to_contain_text(
            "does not refresh itself", use_inner_text=True
        )
        page.get_by_role("heading", name="Activity").select_text()
        page.clock.fast_forward(2000)
        expect(page.locator("#paused")).to_be_in_viewport()
        assert page.evaluate("getSelection().toString()").startswith("Activity")

        page.evaluate("getSelection().removeAllRanges()")
        page.clock.fast_forward(2000)
        expect(page.locator("#paused")).to_be_hidden()
        follow(page, "Jobs")
        expect(page.locator("main")).to_contain_text("This page does not refresh itself.")
