"""Jobs of a provider whose token expires."""

import base64
import json
import time

import pytest

from sluiceway import JobFailed, Settings
from sluiceway.models.tables import metadata
from sluiceway.providers.credentials import command
from sluiceway.providers.credentials.renewal import JUST_FETCHED_S
from sluiceway.providers.credentials.token import NoToken
from sluiceway.testing.simulator import Answer, Raw
from tests.support import batches
from tests.support.alerts import alert_inbox
from tests.support.cloud import VERTEX, Cloud
from tests.support.operator import report, sluiceway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

# By credential: the wire format and the path of a provider that takes it.
PLACES = {
    "aws": ("anthropic", "/anthropic"),
    "google": ("anthropic", VERTEX),
    "azure": ("openai", "/openai/v1"),
}


@pytest.fixture
def cloud(stack):
    return stack.enter_context(Cloud(stack.sim, stack.folder))


def at(cloud, name, **more):
    """The settings of a provider in the cloud, with this credential."""
    kind, path = PLACES.get(name, ("openai", "/v1"))
    fields = {"kind": kind, "base_url": cloud.url + path, "api_key": None}
    return fields | {"credential": cloud.credential(name)} | more


def ask(stack, prompt=None, **fields):
    return stack.client.submit(prompt or f"At {time.time()}", **fields).result(60)


def expire(cloud):
    """Revoke the token, once it is old enough for its age to be a likely reason."""
    old_enough = time.time() + JUST_FETCHED_S
    wait_until(lambda: time.time() > old_enough)
    cloud.revoke()


def everything_kept(stack):
    """The logs, and every row in SQL with its stored requests and replies."""
    tables = [stack.sql(f"SELECT * FROM {name}") for name in metadata.tables]
    calls = [
        sluiceway("show", job_id, "--json").stdout
        for (job_id,) in stack.sql("SELECT id FROM sluiceway_jobs")
    ]
    return stack.logs + repr(tables) + "".join(calls)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "aws", "google", "azure"])
def test_a_token_that_expires_under_load_fails_no_job_and_raises_no_alert(stack, cloud, name):
    if name == "aws":
        cloud.refusal = {"status": 403, "headers": {"x-amzn-errortype": "ExpiredTokenException"}}
    url, alerts = stack.enter_context(alert_inbox())
    stack.sim.configure(latency=0.05)
    stack.configure(at(cloud, name, max_attempts=1), alerts_url=url)
    stack.worker(concurrency=20)
    prompts = {n: f"Question {n}" for n in range(120)}
    stack.client.map(prompts, entity=None, timeout=0, stream=name == "google")

    wait_until(lambda: len(cloud.seen) >= 30)
    cloud.revoke()

    ended = "SELECT state, count(*) FROM sluiceway_jobs GROUP BY 1"
    wait_until(lambda: {state for state, _ in stack.sql(ended)} <= {"succeeded", "failed"})
    assert stack.sql(ended) == [("succeeded", 120)]
    assert cloud.refused and len(cloud.issued) == 2
    billing = dict(stack.sql("SELECT billing, count(*) FROM sluiceway_attempts GROUP BY 1"))
    assert billing == {"billed": 120, "rejected": len(cloud.refused)}
    assert alerts == [] and "WARNING" not in stack.logs
    sluiceway("status", "--check")


@pytest.mark.slow
def test_a_token_is_renewed_ahead_of_time_and_no_call_waits_for_that(stack, cloud):
    cloud.lifetime = 4
    stack.start(at(cloud, "oauth"))
    ask(stack)
    cloud.issuing.clear()
    wait_until(lambda: ask(stack) and len(cloud.token_requests) == 2)  # It answered meanwhile.

    cloud.issuing.set()
    wait_until(
        lambda: (
            ask(stack)
            and cloud.issued[-1] != cloud.issued[0]
            and cloud.issued[-1] in cloud.seen[-1].headers["authorization"]
        )
    )
    assert cloud.refused == []


@pytest.mark.slow
def test_a_failed_renewal_leaves_the_old_token_in_use_and_is_tried_again(stack, cloud):
    cloud.lifetime = 4
    stack.start(at(cloud, "oauth", max_attempts=1))
    ask(stack)
    cloud.is_issuing = False
    wait_until(lambda: ask(stack) and "exited with status 3" in stack.logs)

    cloud.is_issuing = True
    wait_until(
        lambda: ask(stack) and cloud.issued[0] not in cloud.seen[-1].headers["authorization"]
    )
    assert cloud.refused == []


def test_a_key_is_dead_only_once_a_new_token_is_refused_too(stack, cloud):
    url, alerts = stack.enter_context(alert_inbox())
    stack.start(at(cloud, "plain"), alerts_url=url)
    cloud.is_accepting = False

    with pytest.raises(JobFailed, match=r"Bearer \[hidden\]") as failed:
        ask(stack)

    assert failed.value.kind == "auth"
    assert [each.headers["authorization"][7:] for each in cloud.seen] == cloud.issued
    assert len(cloud.issued) == 2
    assert wait_until(lambda: alerts)[0]["event"] == "dead_key"
    assert not cloud.leaks(everything_kept(stack) + str(failed.value) + repr(alerts))

    cloud.is_accepting = True
    stack.advance(60)
    assert ask(stack).text


@pytest.mark.slow
def test_a_403_that_may_be_about_the_prompt_renews_nothing(stack, cloud):
    stack.start(at(cloud, "plain"))
    stack.sim.script(Raw.error(403, "Blocked"))
    with pytest.raises(JobFailed, match="Blocked"):
        ask(stack)
    assert ask(stack).attempts == len(cloud.issued) == 1


def test_a_failing_command_is_an_outage_that_costs_nothing_and_repeats_no_token(stack, cloud):
    url, alerts = stack.enter_context(alert_inbox())
    stack.start(at(cloud, "oauth"), alerts_url=url)
    cloud.is_issuing = False

    with pytest.raises(JobFailed, match="no token: `print-oauth` exited with status 3") as failed:
        ask(stack)
    with pytest.raises(JobFailed):
        ask(stack)

    assert failed.value.kind == "network"
    assert wait_until(lambda: alerts)[0]["event"] == "breaker_open"
    assert stack.sql("SELECT DISTINCT billing FROM sluiceway_attempts") == [("unsent",)]
    assert cloud.issued and not cloud.leaks(everything_kept(stack) + str(failed.value))


@pytest.mark.slow
def test_jobs_wait_out_the_outage_of_a_credential_that_has_worked(stack, cloud):
    stack.start(at(cloud, "plain"))
    ask(stack)
    cloud.is_issuing = False
    cloud.revoke()
    jobs = [stack.client.submit(f"Question {n}") for n in range(10)]
    wait_until(lambda: stack.is_idle() and "breaker" in stack.logs)

    cloud.is_issuing = True
    stack.advance_until(lambda: all(job.status() in ("succeeded", "failed") for job in jobs), 10)
    assert all(job.result(60).text for job in jobs)


@pytest.mark.slow
def test_a_call_that_runs_out_of_time_before_it_has_a_token_costs_nothing(stack, cloud):
    cloud.issuing.clear()
    stack.start(at(cloud, "plain", timeout=0.1, max_attempts=1))
    with pytest.raises(JobFailed, match="token"):
        ask(stack)
    assert stack.sql("SELECT billing FROM sluiceway_attempts") == [("unsent",)]


@pytest.mark.slow
def test_status_reports_no_problem_while_calls_are_resent_after_a_quiet_time(stack, cloud):
    stack.start(at(cloud, "plain"))
    ask(stack)
    stack.advance(60)
    cloud.revoke()
    stack.sim.configure(held=True)
    cloud.answering.clear()
    jobs = [stack.client.submit(f"Question {n}") for n in range(10)]
    wait_until(lambda: len(cloud.refused) == 10)
    cloud.answering.set()
    wait_until(lambda: len(stack.sim.requests) == 11)

    assert report("status", "--check")["problems"] == []
    stack.sim.configure(held=False)
    assert all(job.result(60).text for job in jobs)


def test_a_token_that_a_provider_repeats_is_not_stored(stack, cloud):
    stack.start(at(cloud, "plain", max_attempts=1))
    ask(stack)
    (token,) = cloud.issued
    stack.sim.script(Answer(f"You sent {token}"), Raw.error(500, f"Cannot parse {token}"))

    assert ask(stack).text == "You sent [hidden]"
    with pytest.raises(JobFailed, match=r"Cannot parse \[hidden\]"):
        ask(stack)

    assert "Cannot parse" in (kept := everything_kept(stack))
    assert not cloud.leaks(kept)


@pytest.mark.slow
def test_embeddings_carry_the_token(stack, cloud):
    stack.start(at(cloud, "plain", api="embeddings"))
    stack.client.embed(["one"])
    cloud.revoke()
    stack.client.embed(["two"])
    assert [bool(each.proof) for each in cloud.seen] == [True, False, True]


@pytest.mark.slow
@batches.both_vendors
def test_a_batch_outlives_its_tokens(stack, cloud, kind):
    stack.sim.configure(batch_latency=3600)
    batches.start(stack, provider=at(cloud, "plain", kind=kind))
    ask(stack)
    cloud.revoke()  # Before its file is sent.
    jobs = batches.submit(stack, 1)
    wait_until(lambda: stack.sim.batches)
    expire(cloud)  # While it is followed.
    stack.sim.advance(3600)

    assert [reply.cost_usd for reply in batches.replies(jobs)] == [batches.BATCH_USD]
    assert [each.method for each in cloud.refused] == ["POST", "GET"]
    assert len(stack.sim.batches) == 1


@pytest.mark.slow
def test_a_reload_keeps_a_token_and_a_new_credential_revives_a_dead_key(stack, cloud):
    stack.start(at(cloud, "plain"))
    (worker,) = stack.workers
    ask(stack)
    worker.engine.use(Settings())
    ask(stack)
    assert len(cloud.issued) == 1

    stack.configure(at(cloud, "plain", credential={"command": ["echo", "not-a-valid-token"]}))
    worker.engine.use(Settings())
    with pytest.raises(JobFailed, match="HTTP 401"):
        ask(stack)

    stack.configure(at(cloud, "oauth"))
    worker.engine.use(Settings())
    assert ask(stack).text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "aws", "google"])
def test_doctor_checks_a_credential_and_pays_nothing(stack, cloud, name):
    def finding(exit_code):
        findings = report("doctor", exit_code=exit_code)["findings"]
        assert not cloud.leaks(repr(findings))
        return next(each["message"] for each in findings if each["subject"] == "provider main")

    stack.configure(at(cloud, name, model="simulated"))
    assert finding(0).startswith("Its credential gives a token, it answers")
    assert [bool(each.proof) for each in cloud.seen] == [True]
    cloud.is_accepting = False
    assert "Check the permissions of `credential`" in finding(1)
    cloud.is_issuing = False
    assert finding(1).startswith("The credential gave no token")
    assert stack.sim.requests == []


@pytest.mark.slow
def test_a_simulated_run_fetches_no_token(stack, cloud):
    stack.configure(at(cloud, "google"))
    (stack.folder / "rows.jsonl").write_text('{"prompt": "Hello"}\n')
    ended = stack.command("run", "rows.jsonl", "--simulate")
    assert ended.returncode == 0, ended.stderr
    assert cloud.token_requests == cloud.seen == []


def jwt(claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.c2ln"


@pytest.mark.parametrize(
    ("output", "token", "expires_at"),
    [
        ("abc\n", "abc", None),
        ("a.b.c", "a.b.c", None),
        (jwt({"exp": 4e9}), jwt({"exp": 4e9}), 4e9),
        ('{"accessToken": "abc", "expires_on": 4000000000}', "abc", 4e9),
        ('{"token": "abc", "expires_at": "2096-10-02T07:06:40Z"}', "abc", 4e9),
        ('{"token": "abc", "expires_at": "soon"}', "abc", None),
    ],
)
def test_a_command_may_say_when_its_token_expires(output, token, expires_at):
    found = command.fetch(["echo", output])
    assert (found.secrets, found.expires_at) == (
        (token,),
        expires_at and pytest.approx(expires_at, abs=1),
    )


@pytest.mark.parametrize(
    "output", ["", "Welcome!\ns3cret", "s3cret é", '{"secret": "s3cret"}', "{s3cret"]
)
def test_output_that_is_no_token_is_refused_and_not_repeated(output):
    with pytest.raises(NoToken, match="not one word") as raised:
        command.fetch(["echo", output])
    assert "s3cret" not in str(raised.value)
