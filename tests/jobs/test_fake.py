"""`sluiceway.testing.fake`, as users' own tests use it."""

import os

import pytest
from celery import chain, group
from pydantic import BaseModel
from redis import Redis

from sluiceway import Client, ConfigError, JobFailed, Settings
from sluiceway.tasks import embed, generate
from sluiceway.testing import fake
from sluiceway.testing.simulator import Simulator


class Label(BaseModel):
    name: str
    sure: bool = True


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_text_and_data_come_through_delay_and_the_client(tmp_path):
    made_before = Client()
    with fake({"capital": "Paris", "Classify": Label(name="bug")}) as model:
        assert generate.delay("The capital of France?").get(timeout=10)["text"] == "Paris"
        assert made_before.submit("Classify: it", schema=Label).result(10).data == Label(name="bug")
        assert model.client.submit("The capital of France?").result(10).source == "cache"
        assert "".join(Client().submit("capital", stream=True).stream(10)) == "Paris"

    assert [each.prompt for each in model.requests] == [
        "The capital of France?",
        "Classify: it",
        "capital",
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "requests"), [("timeout", 3), ("auth", 1), ("refusal", 1), ("rate_limit", 1)]
)
def test_an_error_kind_fails_its_own_prompt_alone(kind, requests):
    with fake({"bad": kind, "": "fine"}) as model:
        for number in range(3):
            with pytest.raises(JobFailed) as caught:
                model.client.submit(f"bad {number}").result(10)
            assert caught.value.kind == kind
        assert len(model.requests) == 3 * requests
        assert model.client.submit("good").result(10).text == "fine"
        assert model.client.submit("bad", fallback="later").result(10).cause == kind


def test_data_that_breaks_the_schema_is_an_invalid_response():
    with fake({"Classify": {"nom": 1}}) as model, pytest.raises(JobFailed) as caught:
        model.client.submit("Classify", schema=Label).result(10)
    assert caught.value.kind == "invalid_response"


def test_an_unmatched_prompt_is_named():
    with fake({"a key": "x"}) as model, pytest.raises(JobFailed, match="something else"):
        model.client.submit("something else").result(10)


def test_a_client_keeps_its_own_templates(tmp_path):
    (tmp_path / "greet.j2").write_text("Greet {{ name }}")
    with fake({"Greet Ada": "Hello"}):
        client = Client(Settings(templates=[tmp_path]))
        assert (
            client.submit(template="greet.j2", variables={"name": "Ada"}).result(10).text == "Hello"
        )


def test_a_canvas_runs():
    with fake({"one": "two", "two": "three"}):
        assert chain(generate.s("one"), generate.s()).delay().get(timeout=10)["text"] == "three"
        replies = group(generate.s("one"), generate.s("two")).delay().get(timeout=10)
        assert [reply["text"] for reply in replies] == ["two", "three"]


def test_the_servers_in_the_settings_are_left_alone(tmp_path, redis_server):
    with Simulator() as real_model, Redis.from_url(redis_server.url) as real_redis:
        (tmp_path / "sluiceway.toml").write_text(f"""
            redis_url = "{redis_server.url}"
            database_url = "sqlite:///{tmp_path}/real.db"
            alerts_url = "{real_model.url}/alerts"
            routes.default = ["paid", "rules"]
            providers.rules = {{ kind = "offline", default = "Later." }}
            [providers.paid]
            kind = "openai"
            model = "not-in-any-price-list"
            base_url = "{real_model.url}"
            api_key = "${{A_KEY_THAT_IS_NOT_SET}}"
            rpm = 1
        """)
        connections = real_redis.info()["total_connections_received"]
        made_before = Client()
        with fake({"bad": "auth", "": "fine"}):
            good, bad = (made_before.submit(prompt).result(10) for prompt in ("good", "bad"))
            assert generate.delay("again").get(timeout=10)["text"] == "fine"

        assert (good.text, good.provider) == ("fine", "paid")
        assert (bad.text, bad.source, bad.cause) == ("Later.", "offline", "auth")
        assert real_model.totals.calls == 0
        assert real_redis.info()["total_connections_received"] == connections
        assert not (tmp_path / "real.db").exists()


def test_the_variables_for_the_real_servers_need_not_be_set(tmp_path):
    (tmp_path / "sluiceway.toml").write_text('redis_url = "${R}"\ndatabase_url = "${D}"')
    with fake({"": "fine"}):
        assert Client().submit("Hello").result(10).text == "fine"
        assert generate.delay("Hello").get(timeout=10)["text"] == "fine"
    with pytest.raises(ConfigError, match="environment variable"):
        Client()


def test_unreadable_settings_are_reported_and_nothing_is_left_behind(tmp_path):
    (tmp_path / "sluiceway.toml").write_text("[oops")
    before = dict(os.environ)
    with pytest.raises(ConfigError, match=r"sluiceway\.toml"), fake({}):
        pass
    assert dict(os.environ) == before


def test_each_block_starts_empty():
    client = Client()
    for answer in ("first", "second"):
        with fake({"": answer}):
            assert client.jobs() == []
            assert client.submit("Hello", key="k").result(10).text == answer


def test_a_result_is_heard_without_asking_the_database(monkeypatch):
    monkeypatch.setattr("sluiceway.queue.watcher.TICK_S", 3600)
    with fake({"": "timeout"}) as model:
        assert list(model.client.submit("Hello", fallback="later").stream(30)) == ["later"]


@pytest.mark.parametrize("answers", ["text", {1: "text"}, {"a": TimeoutError()}, {"a": print}])
def test_what_is_no_answer_is_refused_at_once(answers):
    with pytest.raises(TypeError, match="answer"), fake(answers):
        pass


@pytest.mark.parametrize("kind", ["shed", "cancelled", "replay_miss", "replay_mismatch"])
def test_a_kind_that_has_no_fallback_gets_none(kind):
    with fake({"": kind}) as faked, pytest.raises(JobFailed, match=kind):
        faked.client.submit("Hello", fallback="later").result(20)


def test_embeddings_are_made_up_unless_a_key_gives_a_vector_or_an_error():
    with fake({"north": [0, 1], "banned": "refusal", "": "Hello"}) as model:
        north, other = embed.delay(["go north", "a river"]).get(10)["vectors"]
        assert model.client.embed(["a river"], timeout=10).vectors == [other]
        with pytest.raises(JobFailed, match=r"refusal: .* position 1\b"):
            model.client.embed(["fine", "banned"], timeout=10)

    assert (north, len(other)) == ([0, 1], 2)
    assert model.requests[0].texts == ["go north", "a river"]
