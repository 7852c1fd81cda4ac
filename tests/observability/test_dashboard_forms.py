"""The dashboard's forms, its pages for keys and history, and signing in and out."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_network

import pytest
from playwright.sync_api import expect

from sluiceway.dashboard import Login
from sluiceway.dashboard.sessions import SignInProxy
from tests.support.api import ServerThread, says
from tests.support.browser import assert_fits, done, each_width, follow, press, serve_dashboard
from tests.support.operator import report
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.in_process]

MARKUP = "<img src=x onerror=alert(1)>\"'&{{7*7}}"
PASSWORD = Login("correct horse battery", is_token=False)


@pytest.fixture(scope="module")
def system(shared_stack):
    stack = shared_stack
    stack.configure(PENNY, budget={"accounts": {"filed": {"monthly_usd": "1234.5678"}}})
    stack.worker(concurrency=5)
    stack.site = serve_dashboard(stack)
    return stack


def fill(page, **values):
    for name, value in values.items():
        page.locator(f"input[name={name}]").fill(value)


def search_accounts(page, system, text):
    system.site.visit(page, "/accounts")
    page.get_by_role("searchbox").fill(text)
    press(page, "Search")


def problem_at(page, label):
    return page.locator("label", has_text=label).get_by_role("alert")


def sign_in(page, site, path):
    page.goto(site.url + path)
    page.get_by_label("Password").fill(PASSWORD.secret)
    press(page, "Sign in")


def test_every_account_can_be_found_and_none_is_taken_for_its_look_alike(page, system):
    for width in each_width(page):
        beta, spaced = f"{width}-beta", f"{width}-spaced "
        report("account", beta, "--daily-usd", 5)
        report("account", spaced, "--daily-usd", 5)
        system.site.visit(page, "/accounts")
        expect(page.get_by_role("link", name=beta, exact=True)).to_be_visible()

        follow(page, f"{width}-spaced␣")
        press(page, "Pause")
        done(page, "Paused")
        search_accounts(page, system, f"{beta} ")
        follow(page, beta)
        press(page, "Pause")
        done(page, "Paused")
        paused = {each["account"] for each in report("account") if each["paused"]}
        assert {name for name in paused if width in name} == {beta, spaced}

        search_accounts(page, system, beta[:-1])
        follow(page, f"Open {beta[:-1]}")
        expect(page.get_by_role("heading", level=1)).to_have_text(beta[:-1])


def test_typed_values_are_read_as_a_person_means_them(page, system):
    job = system.client.submit("Hello", account="typist")
    job.result(30)
    today = datetime.fromtimestamp(system.now(), UTC).date()
    for _ in each_width(page):
        system.site.visit(page, "/spend")
        fill(page, since=str(today - timedelta(days=6)), until=str(today), account="typist ")
        press(page, "Show")
        expect(page.locator("tfoot")).to_contain_text("$0.0002")
        expect(page.get_by_label("Until")).to_have_value(f"{today} 24:00")

        follow(page, "Jobs")
        fill(page, since="Yesterday", until="now", id=job.id[-8:])
        press(page, "Filter")
        expect(page.locator("tbody th")).to_have_text([job.id[-8:]])
        fill(page, until="yesterday")
        press(page, "Filter")
        expect(page.locator("main")).to_contain_text("No job matches")

    assert report("show", job.id[-8:])["id"] == job.id
    assert report("usage", "--since", "yesterday", "--until", "today")["calls"] == 1
    assert report("usage", "--until", f"{today} 24:00")["calls"] == 1
    assert report("usage", "--until", today)["calls"] == 0


def test_budget_and_limits_are_one_form_that_keeps_what_was_typed(page, system):
    for _ in each_width(page):
        system.site.visit(page, "/accounts/one?name=filed")
        expect(page.get_by_label("Dollars a month")).to_have_value("1234.5678")
        fill(page, daily_usd="$1,000", weekly_usd="1,5", weight="3", max_depth="many")
        press(page, "Save")
        expect(problem_at(page, "Dollars a week")).to_contain_text("Must be dollars")
        expect(problem_at(page, "Waiting jobs")).to_contain_text("Must be a whole number")
        assert "max_depth" not in page.locator("main").inner_text()
        assert report("account", "filed")["daily_usd"] is None
        assert_fits(page)

        report("account", "filed", "--max-concurrency", 9)  # Another operator, meanwhile.
        fill(page, weekly_usd="", max_depth="2,000")
        press(page, "Save")
        done(page, "Saved")
        saved = {"daily_usd": "1000", "weight": 3, "max_depth": 2000, "max_concurrency": 9}
        assert report("account", "filed").items() >= saved.items()
        assert report("changes")[0]["details"].keys() == {"daily_usd", "weight", "max_depth"}

        expect(page.get_by_label("Dollars a day")).to_have_value("1000")
        fill(page, daily_usd="")
        press(page, "Save")
        expect(page.get_by_label("Dollars a day")).to_have_value("")
        assert report("account", "filed").items() >= (saved | {"daily_usd": None}).items()
        press(page, "Reset to the settings file")
        done(page, "apply again")


def test_a_key_made_on_the_page_calls_meets_its_budget_and_is_rotated_and_revoked(page, system):
    api = ServerThread(system)

    def call(key):
        body = says("Hello", user=MARKUP, max_tokens=20)
        headers = {"X-Sluiceway-Cache": "off"}
        return api.call("/v1/chat/completions", body, key=key, headers=headers)[0]

    for width in each_width(page):
        system.site.visit(page, "/keys")
        page.get_by_text("New key").click()
        fill(page, account=MARKUP, name=f"{width} {MARKUP}", daily_usd="0.0005", expires="soon")
        press(page, "Make key")
        expect(problem_at(page, "Expires")).to_contain_text("Write it like 30d")
        fill(page, expires="30d")
        page.get_by_role("button", name="Make key").dblclick(delay=30)
        first = page.locator("#secret").inner_text()
        assert_fits(page)
        page.reload()  # The browser sends the form again.
        done(page, "shown only once")
        assert first not in page.content()
        (key,) = (each for each in report("keys", "list") if width in (each["name"] or ""))

        assert [call(first) for _ in range(3)] == [200, 200, 429]
        wait_until(lambda: system.redis.exists(f"sluiceway:refusals:{key['id']}"))  # noqa: B023
        last_use = report("jobs", "--api-key", key["id"])[0]["created_at"]
        follow(page, "Keys")
        page.get_by_role("searchbox").fill(f"{width.upper()} <img")
        press(page, "Search")
        expect(page.locator("tbody tr")).to_have_count(1)
        row = page.get_by_role("row", name=key["id"])
        for text in (f"{width} {MARKUP}", "$0.0004", "$0.0005 a day", "insufficient_quota"):
            expect(row).to_contain_text(text)
        expect(row.get_by_title(last_use[:19].replace("T", " ")).first).to_contain_text("ago")
        assert_fits(page)
        follow(page, key["id"])
        expect(page.get_by_role("region", name="Latest refusals")).to_contain_text(
            "429 insufficient_quota"
        )
        assert_fits(page)

        fill(page, daily_usd="1")
        press(page, "Save")
        done(page, "saved")
        page.get_by_text("Rotate…").click()
        press(page, "Make a new secret")
        second = page.locator("#secret").inner_text()
        assert call(second) == 200
        follow(page, "Go to the key")
        page.get_by_text("Revoke…").click()
        press(page, "Revoke for good")
        done(page, "Revoked")
        wait_until(lambda: call(second) == call(first) == 401)  # noqa: B023

        follow(page, "All changes")
        expect(page.locator("tbody tr")).to_contain_text(["revoke", "rotate", "update", MARKUP])
        assert_fits(page)
        for path in ("/history", "/keys", "/spend?by=api_key&then=user", "/jobs"):
            page.goto(system.site.url + path)
            assert MARKUP in page.locator("main").inner_text()
            assert page.locator("main img").count() == 0
        stored = system.sql("SELECT * FROM sluiceway_dashboard_entries")
        assert not any(secret in f"{stored}{system.logs}" for secret in (first, second))


def test_a_sign_in_and_its_forms_outlast_a_restart_and_hold_in_another_process(page, system):
    site, other = serve_dashboard(system, PASSWORD), serve_dashboard(system, PASSWORD)
    stranger = serve_dashboard(system, Login("another long password", is_token=False))
    report("pause", "--account", "patient")
    for _ in each_width(page):
        job = system.client.submit("Hello", account="patient")
        sign_in(page, site, "/jobs/cancel?account=patient")
        expect(page.get_by_role("heading")).to_have_text("Cancel 1 job?")
        site.close()
        site = serve_dashboard(system, PASSWORD, site.port)
        press(page, "Cancel 1 job")
        done(page, "Cancelled 1 job.")
        assert job.status() == "cancelled"

        (cookie,) = page.context.cookies()
        page.goto(f"{stranger.url}/keys")
        expect(page).to_have_title("Sign in · Sluiceway")
        page.goto(f"{other.url}/keys")
        press(page, "Sign out")
        expect(page).to_have_title("Sign in · Sluiceway")
        page.context.add_cookies([cookie])
        page.goto(f"{site.url}/keys")
        expect(page).to_have_title("Sign in · Sluiceway")


def test_an_action_after_a_restart_with_no_password_says_that_it_was_lost(page, system):
    site = serve_dashboard(system)
    for _ in each_width(page):
        site.visit(page, "/accounts/one?name=lost")
        site.close()
        site = serve_dashboard(system, port=site.port)

        press(page, "Pause")

        expect(page.locator("main")).to_contain_text("Nothing was done")
        assert not report("account", "lost")["paused"]


def test_signing_out_in_the_older_of_two_tabs_signs_both_out(page, system):
    for _ in each_width(page):
        system.site.visit(page, "/keys")
        page.context.clear_cookies()
        system.site.visit(second := page.context.new_page(), "/jobs")

        press(page, "Sign out")

        expect(page).to_have_title("Sign in · Sluiceway")
        expect(second).to_have_title("Sign in · Sluiceway")
        second.close()


def test_a_trusted_proxy_signs_its_visitor_in_and_the_history_names_them(page, system):
    trusting, doubting = (
        serve_dashboard(system, proxy=SignInProxy("X-Email", (ip_network(address),)))
        for address in ("127.0.0.1", "192.0.2.1")
    )
    for width in each_width(page):
        page.set_extra_http_headers({"X-Email": (name := f"{width}{MARKUP}")})
        page.goto(f"{doubting.url}/history")
        expect(page).to_have_title("Sign in · Sluiceway")

        page.goto(f"{trusting.url}/accounts/one?name=proxied")
        trusting.close()
        proxy = SignInProxy("X-Email", (ip_network("127.0.0.1"),))
        trusting = serve_dashboard(system, port=trusting.port, proxy=proxy)
        fill(page, weight=str(len(width)))
        press(page, "Save")
        follow(page, "History")
        expect(page.locator("tbody tr").first).to_contain_text(
            f"{name} update account proxied", use_inner_text=True
        )
        assert_fits(page)

        page.set_extra_http_headers({})
        page.reload()
        expect(page).to_have_title("Sign in · Sluiceway")
