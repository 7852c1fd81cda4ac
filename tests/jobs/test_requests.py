"""What a caller may ask for: fields, limits, keys, templates, conversations and lists of jobs."""

import subprocess
import sys
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel, ConfigDict

from sluiceway import InvalidRequest, JobFailed, JobNotFound, Settings
from sluiceway.tasks import generate
from sluiceway.testing import fake
from sluiceway.testing.simulator import Answer

pytestmark = pytest.mark.in_process


class Label(BaseModel):
    name: str


class NotJson(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    error: OSError


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


BAD_VALUES = {
    "prompt": ["", " \n", 5, b"bytes", ["text"], None],
    "system": [5, ["text"]],
    "priority": ["urgent", "HIGH", 0],
    "route": ["", "nowhere", "http://127.0.0.1:1/v1", 5],
    "max_tokens": [0, -1, 1.5, "5", True, 10**30],
    "temperature": [-0.1, "hot", float("nan"), float("inf"), 10**400],
    "params": [[], "x", {"model": "m"}, {"n": 2}, {"stream": True}, {"max_tokens": 1}, {1: 2}],
    "schema": [
        *("text", [], int, Label(name="x"), NotJson, {"type": "strng"}, {"pattern": "("}),
        *({"$ref": "other.json"}, {"$ref": "#/nowhere"}, {"$ref": "#"}),
    ],
    "fallback": [5, {"a": 1}, Label(name="x"), object()],
    **{
        name: ["", "x" * 256, "a\0b", "\ud800", 5]
        for name in ("account", "run", "key", "entity", "prompt_version", "replay")
    },
    "history": [-1, 1.5, "2", 3],
    "metadata": [
        *([], "x", {"at": datetime.now(UTC)}, {"a": {1}}, {"a": 10**5000}, nested(65)),
        *({"a": "x" * 16_384}, {"a": "я" * 8200}, {"a": [0.1234567890123] * 2000}),
    ],
    "deadline": [0, -1, "soon", timedelta(seconds=5), float("inf")],
    "cache": ["yes", 1],
    "stream": ["yes", 1],
    "variables": [[1], {"unused": 1}],
    "template": [5],
    "system_template": [5],
}
BAD_MESSAGES = [
    *([], "text", {"role": "user"}, ["text"], [{"content": "x"}], [{"role": "user"}]),
    *([{"role": "king", "content": "x"}], [{"role": ["user"], "content": "x"}]),
    *([{"role": "user", "content": 5}], [{"role": "user", "content": ["x"]}]),
    [{"role": "assistant", "tool_calls": "lookup"}],
]
BAD_REQUESTS = [
    *(({name: value}, name) for name, values in BAD_VALUES.items() for value in values),
    *(({"prompt": None, "messages": value}, "messages") for value in BAD_MESSAGES),
    ({"prompt": "\ud800"}, "surrogate"),
    ({"messages": [{"role": "user", "content": "x"}]}, "exactly one"),
    ({"system": "a", "system_template": "b"}, "not both"),
    ({"max_token": 5}, "did you mean `max_tokens`"),
    ({"schema": Label, "fallback": {"nom": "x"}}, "fallback"),
    ({"schema": {"type": "integer"}, "fallback": "x"}, "fallback"),
    ({"prompt": None, "template": "missing.j2"}, "set `templates`"),
]


def test_every_bad_field_is_refused_by_name_in_the_caller(stack):
    missed = []
    for fields, named in BAD_REQUESTS:
        for submit in (stack.client.submit, generate.delay):
            try:
                submit(**{"prompt": "Hello"} | fields)
                missed.append((named, fields, "accepted"))
            except InvalidRequest as error:
                if named not in str(error):
                    missed.append((named, fields, error))
    assert missed == []
    assert stack.client.jobs() == []


def test_requests_at_the_limits_are_answered():
    with fake({"": "fine"}) as model:
        for fields in (
            {"prompt": "x" * 100_000},
            {"prompt": "x", "metadata": nested(64), "key": "я" * 255},
            {"prompt": "x", "metadata": {"a": "x" * 16_000}, "deadline": 1e12},
            {"messages": ({"role": "user", "content": [{"type": "text", "text": "x"}]},)},
        ):
            assert model.client.submit(**fields).result(30).text == "fine"


UNDER_A_CAP = """
import resource, sys
from sluiceway import Client, InvalidRequest, Settings

client = Client(Settings(templates=["."]))
client.jobs()
circle, deep, doubling = [], [], ["x"]
circle.append(circle)
for _ in range(100_000):
    deep = [deep]
for _ in range(50):
    doubling = [doubling, doubling]
requests = [
    {"prompt": "x" * 200_000_000},
    {"prompt": "я" * 10_000_001},
    {"prompt": "x" * 11_000_000, "system": "x" * 11_000_000},
    {"messages": [{"role": "user", "content": "x" * 1_000_000}] * 100_000},
    {"prompt": "x", "params": {"a": [0] * 21_000_000}},
    {"prompt": "x", "key": "x" * 10_000_000},
    *({"prompt": "x", field: {"a": value}}
      for field in ("params", "metadata", "schema") for value in (circle, deep, doubling)),
    {"prompt": "x", "schema": {}, "fallback": doubling},
    {"template": "loop.j2"},
    {"template": "repeat.j2", "variables": {"times": 10**10}},
]
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 150_000_000,) * 2)
spent = int(resource.getrusage(resource.RUSAGE_SELF).ru_utime)
resource.setrlimit(resource.RLIMIT_CPU, (spent + 15,) * 2)
for fields in requests:
    try:
        client.submit(**fields)
    except InvalidRequest as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_oversized_requests_are_refused_within_caps_on_memory_and_cpu(stack):
    loop = "{% for a in range(99999) %}{% for b in range(99999) %}" + "x" * 1000
    (stack.folder / "loop.j2").write_text(loop + "{% endfor %}{% endfor %}")
    (stack.folder / "repeat.j2").write_text("{{ 'x' * times }}")

    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP], cwd=stack.folder, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    refusals = done.stdout.splitlines()
    assert len(refusals) == 18
    limits = ("20 MB", "16 KB", "256 KB", "1,000,000 values", "64 levels", "255 characters")
    assert [line for line in refusals if not any(limit in line for limit in limits)] == []
    assert stack.client.jobs() == []


@pytest.mark.on_both_databases
def test_a_key_names_one_job_until_that_job_fails(stack):
    submit = stack.client.submit
    first = submit("Hello", key="k", params={"seed": 1, "top_p": 0.5})
    same = {"key": "k", "params": {"top_p": 0.5, "seed": 1}}

    assert submit("Hello", **same, priority="high", metadata={"a": 1}).id == first.id
    assert generate.delay("Hello", **same).id == first.id
    for changed in ({"prompt": "hello"}, {"prompt_version": "2"}, {"max_tokens": 5}):
        with pytest.raises(InvalidRequest, match=first.id):
            submit(**{"prompt": "Hello"} | same | changed)
    elsewhere = [submit("Hello", **same, account="acme"), submit("Hello", **same, run="r")]
    assert len({first.id, *(job.id for job in elsewhere)}) == 3
    with pytest.raises(InvalidRequest, match="different request"):
        stack.client.map({"a": "One", "b": "Two"}, key="shared")
    assert len(stack.client.jobs()) == 3

    assert first.cancel()
    stack.sim.on("Goodbye", "refusal", "ok")
    stack.worker()
    second = submit("Goodbye", key="k")
    with pytest.raises(JobFailed):
        second.result(30)
    third = submit("Goodbye", key="k")
    assert third.result(30) == submit("Goodbye", key="k").result(30)
    assert len({first.id, second.id, third.id}) == 3


@pytest.mark.on_both_databases
def test_jobs_are_listed_newest_first_in_pages(stack):
    client = stack.client
    client.map({n: f"Question {n}" for n in range(25)}, run="nightly", timeout=0)
    other = client.submit("Hello", account="acme", priority="high")
    other.cancel()

    pages = [client.jobs(run="nightly", limit=10)]
    while pages[-1]:
        client.submit("A newcomer moves no page", run="nightly")
        pages.append(client.jobs(run="nightly", limit=10, before=pages[-1][-1].id))

    assert [len(page) for page in pages] == [10, 10, 5, 0]
    assert [int(job.info().entity) for page in pages for job in page] == [*range(24, -1, -1)]
    for among in ({"state": "cancelled"}, {"account": "acme"}, {"priority": "high"}):
        assert [job.id for job in client.jobs(**among)] == [other.id]
    assert client.jobs(since=datetime.now(UTC) + timedelta(hours=1)) == []
    assert client.job(uuid.UUID(other.id)).status() == "cancelled"
    for bad in ({"state": "done"}, {"colour": "red"}, {"limit": 0}, {"limit": "5"}, {"since": 5}):
        with pytest.raises(InvalidRequest, match=next(iter(bad))):
            client.jobs(**bad)
    for find in (client.job, lambda job_id: client.jobs(before=job_id)):
        with pytest.raises(JobNotFound):
            find("no such\0id")


def test_a_conversation_holds_the_entitys_good_exchanges(stack):
    client = stack.start()
    for word in ("one", "two", "three", "four"):
        stack.sim.on(word, Answer(word.upper()))
    stack.sim.on("bad", "refusal")

    def say(prompt, **fields):
        client.submit(prompt, **{"entity": "guard", "history": 2} | fields).result(30)
        return [each["content"] for each in stack.sim.requests[-1].body["messages"]]

    assert say("one", system="Be terse") == ["Be terse", "one"]
    assert say("two", system="Be kind") == ["Be kind", "one", "ONE", "two"]
    say("bad", fallback="later")
    with pytest.raises(JobFailed):
        say("bad")
    for elsewhere in ({"entity": "miller"}, {"account": "acme"}, {"run": "other"}):
        assert say("one", **elsewhere) == ["one"]
    assert say("three") == ["one", "ONE", "two", "TWO", "three"]
    assert say("four") == ["two", "TWO", "three", "THREE", "four"]
    assert say("four", history=0) == ["four"]

    usage = client.usage(by="entity", account="default")
    assert {name: each.calls for name, each in usage.items()} == {"guard": 8, "miller": 1}
    assert usage["guard"].cost_usd == 8 * Decimal("0.000011")
    assert client.usage(until=datetime.now(UTC).date() - timedelta(days=1)).calls == 0
    with pytest.raises(InvalidRequest, match="by: "):
        client.usage(by="colour")


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts/override").mkdir(parents=True)
    return tmp_path / "prompts"


def test_templates_are_rendered_in_the_caller(stack, prompts):
    client = stack.start(templates=[prompts / "override", prompts])
    (prompts / "ask.j2").write_text("Greet {{ name }} {% include 'tone.j2' %}\n")
    (prompts / "tone.j2").write_text("in {{ language }}")
    (prompts / "role.j2").write_text("You speak {{ language }}")
    stack.sim.script("server")
    fields = {"template": "ask.j2", "variables": {"name": "{{ 7 * 7 }} <b>", "language": "Welsh"}}

    job = client.submit(**fields, system_template="role.j2", prompt_version="v3")
    job.result(30)
    assert [each["content"] for each in stack.sim.requests[-1].body["messages"]] == [
        "You speak Welsh",
        "Greet {{ 7 * 7 }} <b> in Welsh",
    ]
    assert [each.prompt_version for each in job.attempts()] == ["v3", "v3"]
    assert client.usage(by="prompt_version")["v3"].calls == 2

    (prompts / "override/tone.j2").write_text("loudly in {{ language }}")
    own = {"a": {"variables": {"name": "Ada"}}}
    assert client.map(own, **fields)["a"].text.endswith("Greet Ada loudly in Welsh")


def test_a_template_means_the_same_however_it_was_saved(prompts):
    text = "Résumé für {{ name }}:\nzwei Zeilen, die größer sind\n"
    encodings = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
    with fake({"": "fine"}, Settings(templates=[prompts])) as model:
        for encoding in encodings:
            (prompts / encoding).write_text(text, encoding, newline="\r\n")
            model.client.submit(template=encoding, variables={"name": "Zoë"}).result(30)

    (only,) = model.requests  # The others were the same request, and came from the cache.
    assert only.prompt == "Résumé für Zoë:\nzwei Zeilen, die größer sind"


def test_a_bad_template_is_refused_and_says_why(stack, prompts):
    stack.configure(templates=[prompts / "override", prompts])
    secret = prompts.parent / "secret"
    secret.write_text("hidden")
    sources = {
        "{{ nmae }}": "'nmae' is undefined",
        "fine\n{% if %}": "line 2",
        "{{ name.__class__ }}": "unsafe",
        "{{ items.append(1) }}": "unsafe",
        "{% include '../secret' %}": "is not in",
        "{% include self_name %}": "recursion",
        "{{ 1 // 0 }}": "by zero",
        "{{ '{missing}'.format() }}": "missing",
        "{{ photo }}": "prints bytes",
        "{{ [{'a': photo}] }}": "prints bytes",
        "{# nothing #}": "is empty",
    }
    for number, (source, reason) in enumerate(sources.items()):
        (prompts / (name := f"{number}.j2")).write_text(source)
        with pytest.raises(InvalidRequest, match=reason):
            stack.client.submit(
                template=name,
                variables={"name": "x", "photo": b"\xff", "items": [], "self_name": name},
            )
    for name in ("../../secret", "../secret", str(secret), "override", "", "a\0b", "x" * 999):
        with pytest.raises(InvalidRequest, match="template"):
            stack.client.submit(template=name)
    assert stack.client.jobs() == []
