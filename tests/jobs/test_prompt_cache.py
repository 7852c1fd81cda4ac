"""Jobs that share a prefix pay for it once, and jobs that share nothing pay for no write."""

import json
import random
from itertools import pairwise

import pytest

from sluiceway.testing.simulator import Answer
from tests.support.batches import QUICK
from tests.support.operator import await_state, sluiceway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

VENDORS = {
    "anthropic": {"kind": "anthropic", "model": "claude-sim"},
    "openai": {"vendor": "openai", "model": "gpt-6-sim"},
    "responses": {"vendor": "openai", "model": "gpt-6-sim", "api": "responses"},
}
each_vendor = pytest.mark.parametrize("vendor", VENDORS)


def document(name, lines=150):
    """About 12 tokens a line."""
    return "".join(f"Line {n:04} of {name:>12}, with a naïve 🙂.\n" for n in range(lines))


def start(stack, vendor="anthropic", concurrency=100, settings=None, **more):
    stack.sim.configure(vendor=VENDORS[vendor].get("vendor"), usage=None)
    stack.configure(VENDORS[vendor] | more, **settings or {})
    stack.worker(concurrency)
    return stack.client


def ask(client, prompts, **options):
    return list(client.map({str(n): each for n, each in enumerate(prompts)}, **options).values())


def bill(stack):
    """The input's price, as a share of what it would be with no cache."""
    used = [record.usage for record in stack.sim.requests if record.usage]
    paid = sum(u.input_tokens - 0.9 * u.cached_tokens + 0.25 * u.cache_write_tokens for u in used)
    return paid / sum(u.input_tokens for u in used)


def writes(stack):
    return sum(record.usage.cache_write_tokens > 0 for record in stack.sim.requests if record.usage)


def has_marks(record):
    return any(word in json.dumps(record.body) for word in ("cache_control", "prompt_cache_"))


def lead(stack, client, **options):
    """Start a call that writes the prefix "shared", and keep its reply from beginning."""
    client.submit(document("shared") + "Earlier", **options).result(30)
    stack.sim.configure(held=True)
    leader = client.submit(document("shared") + "Leader", **options)
    wait_until(lambda: len(stack.sim.requests) == 2)
    return leader


@each_vendor
def test_rows_under_one_instruction_write_it_once(stack, vendor):
    client = start(stack, vendor)
    stack.sim.configure(latency=0.1)
    prompts = [f"{document('instruction')}Row {n}" for n in range(30)]
    ask(client, prompts)
    assert writes(stack) == 1
    assert bill(stack) < 0.15
    assert sorted(record.prompt for record in stack.sim.requests) == sorted(prompts)


@each_vendor
def test_prompts_that_share_nothing_pay_for_no_write(stack, vendor):
    ask(start(stack, vendor), [document(f"row {n}") for n in range(5)])
    assert bill(stack) == 1


def test_questions_are_grouped_by_document_under_a_shared_instruction(stack):
    client = start(stack, concurrency=1)
    rows = [(f"doc {d}", q) for d in range(4) for q in range(4)]
    random.Random(1).shuffle(rows)
    ask(client, [f"{document('instruction')}{document(name)}Question {q}" for name, q in rows])
    asked = [record.prompt.splitlines()[-2] for record in stack.sim.requests]
    assert sum(a != b for a, b in pairwise(asked)) == 3
    assert writes(stack) == 4
    assert sum(not record.usage.cached_tokens for record in stack.sim.requests) == 1


def test_a_file_before_the_question_is_marked(stack):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 8000}}
    turns = [[picture, {"type": "text", "text": f"Question {n}"}] for n in range(3)]
    ask(start(stack), [{"messages": [{"role": "user", "content": each}]} for each in turns])
    assert [record.usage.cached_tokens for record in stack.sim.requests] == [0, 1600, 1600]


def test_accounts_are_not_compared(stack):
    client = start(stack)
    for account in "abc":
        client.submit(document("shared") + account, account=account).result(30)
    assert not any(map(has_marks, stack.sim.requests))


def test_a_prefix_that_is_used_only_now_and_then_is_not_written(stack):
    client = start(stack)
    for n in range(3):
        client.submit(f"{document('shared')}Row {n}").result(30)
        stack.advance(301)
    assert bill(stack) == 1


def test_a_repeat_that_makes_no_call_is_not_a_reason_to_write(stack):
    client = start(stack, settings={"cache": {"enabled": True}})
    sluiceway("pause", "main")
    jobs = [client.submit(document("once")) for _ in range(3)]
    sluiceway("resume", "main")
    assert len({job.result(30).text for job in jobs}) == 1
    assert (len(stack.sim.requests), bill(stack)) == (1, 1)


@each_vendor
def test_samples_of_one_prompt_share_all_of_it(stack, vendor):
    ask(start(stack, vendor), [document("sampled")] * 3, temperature=1)
    assert bill(stack) == pytest.approx((1.25 + 0.1 + 0.1) / 3)


def test_off_sends_requests_as_they_came(stack):
    ask(start(stack, "openai", prompt_cache="off"), [document("shared") + n for n in "123"])
    assert not any(map(has_marks, stack.sim.requests))


def test_an_older_model_gets_no_marks(stack):
    ask(start(stack, "openai", model="gpt-5.5"), [document("shared") + n for n in "123"])
    assert not any(map(has_marks, stack.sim.requests))


def test_a_callers_own_marks_are_left_alone(stack):
    def parts(n):
        own = {"type": "text", "text": f"Question {n}", "cache_control": {"type": "ephemeral"}}
        return [{"type": "text", "text": document("shared")}, own]

    ask(start(stack), [{"messages": [{"role": "user", "content": parts(n)}]} for n in range(3)])
    sent = [record.body["messages"][0]["content"] for record in stack.sim.requests]
    assert sorted(sent, key=str) == [parts(n) for n in range(3)]


def test_a_follower_says_why_it_waits_and_an_urgent_job_does_not(stack):
    client = start(stack)
    lead(stack, client)
    follower = client.submit(document("shared") + "Follower")
    wait_until(lambda: (waiting := follower.info().waiting) and waiting.reason == "prompt_cache")
    client.submit(document("shared") + "High", priority="high")
    client.submit(document("shared") + "Soon due", deadline=100)
    wait_until(lambda: len(stack.sim.requests) == 4)
    assert not follower.attempts()
    stack.sim.configure(held=False)
    assert follower.result(30).cached_tokens > 1024


def test_a_stream_frees_its_followers_as_it_begins(stack):
    client = start(stack)
    stack.sim.on("Leader", Answer("A long answer", chunk_delay=60))
    leader = lead(stack, client, stream=True)
    follower = client.submit(document("shared") + "Follower")
    await_state(follower, "waiting")
    stack.sim.configure(held=False)
    assert follower.result(20).cached_tokens > 1024
    assert leader.status() == "running"


def test_a_leader_that_fails_frees_its_followers(stack):
    client = start(stack)
    stack.sim.on("Leader", "bad_request")
    leader = lead(stack, client)
    follower = client.submit(document("shared") + "Follower")
    wait_until(lambda: (waiting := follower.info().waiting) and waiting.reason == "prompt_cache")
    stack.sim.configure(held=False)
    assert follower.result(20).cache_write_tokens > 1024
    assert leader.status() == "failed"


def test_a_redis_that_has_forgotten_costs_one_more_miss(stack):
    client = start(stack, concurrency=1)
    sluiceway("pause", "main")
    jobs = [client.submit(f"{document('shared')}Row {n}") for n in range(6)]
    stack.redis.delete(*stack.redis.keys("sluiceway:prefix*"))
    sluiceway("resume", "main")
    assert sum(not job.result(30).cached_tokens for job in jobs) == 2


def converse(client, name, turns, **options):
    messages, replies = [{"role": "system", "content": document("agent")}], []
    for turn in range(turns):
        messages = [*messages, {"role": "user", "content": document(f"{name} {turn}")}]
        replies.append(reply := client.submit(messages=messages, **options).result(30))
        messages.append({"role": "assistant", "content": reply.text})
    return replies


@each_vendor
def test_an_account_that_holds_conversations_reads_every_earlier_turn(stack, vendor):
    client = start(stack, vendor)
    converse(client, "first", 2)
    replies = converse(client, "second", 4)
    assert [r.cached_tokens for r in replies[1:]] == [r.input_tokens for r in replies[:-1]]


@each_vendor
def test_an_accounts_very_first_agent_reads_its_first_turn(stack, vendor):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    stack.sim.configure(default=Answer("Done"))
    _, second = converse(start(stack, vendor), "only", 2, params={"tools": tools})
    assert second.cached_tokens > 1024


def test_a_text_that_another_begins_with_is_not_mistaken_for_it(stack):
    def turns(n):
        texts = [f"123 is the rule.\n{document('shared')}", "123"[: n + 1]]
        return [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]

    ask(start(stack), [{"messages": turns(n)} for n in range(3)])
    assert bill(stack) < 0.5


def start_pool(stack, names, **limits):
    stack.sim.configure(usage=None)
    members = {
        name: stack.provider(**VENDORS["anthropic"], api_key=f"key-of-{name}", **limits)
        for name in names
    }
    return stack.start(providers=members, routes={"default": [list(members)]})


def test_a_pool_keeps_each_conversation_on_one_member_until_that_is_unavailable(stack):
    client = start_pool(stack, "abc")
    converse(client, "first", 2)
    used = [{reply.provider for reply in converse(client, f"talk {n}", 3)} for n in range(3)]
    assert sorted(map(sorted, used)) == [["a"], ["b"], ["c"]]

    rows = ask(client, [document("shared") + n for n in "123"], account="rows")
    (usual,) = {reply.provider for reply in rows}
    sluiceway("pause", usual)
    more = (client.submit(f"{document('shared')}Row {n}", account="rows") for n in range(1000))
    wait_until(lambda: next(more).result(30).provider != usual)


def test_questions_wait_for_the_busy_member_that_has_their_document(stack):
    client = start_pool(stack, "ab", max_concurrency=1)
    stack.sim.configure(latency=0.05)
    replies = ask(client, [f"{document(name)}Question {n}" for name in "xyz" for n in range(4)])
    assert writes(stack) == 3
    assert {reply.provider for reply in replies} == {"a", "b"}


@pytest.mark.parametrize(
    ("earlier", "priority", "timeout"),
    [(2, "high", 8), (10, "medium", 8), pytest.param(2, "medium", 30, marks=pytest.mark.slow)],
    ids=["a high job", "a prefix of many jobs", "a job that has waited long enough"],
)
def test_what_spills_over_from_a_busy_member(stack, earlier, priority, timeout):
    client = start_pool(stack, "ab", max_concurrency=1)
    ask(client, [f"{document('shared')}Row {n}" for n in range(earlier)])
    stack.sim.configure(held=True)
    for n in range(2):
        client.submit(f"{document('shared')}Late row {n}", priority=priority)
    wait_until(lambda: len(stack.sim.requests) == earlier + 2, timeout)


@pytest.mark.parametrize("vendor", ["anthropic", "openai"])
def test_a_batch_is_marked_only_where_many_lines_share_a_prefix(stack, vendor):
    client = start(stack, vendor, settings={"batches": QUICK})
    many = [f"{document('many')}Row {n}" for n in range(12)]
    replies = ask(client, [*many, document("few") + "1", document("few") + "2"], batch=True)
    assert all(reply.batched for reply in replies)
    assert (writes(stack), sum(reply.cached_tokens > 0 for reply in replies)) == (1, 11)


@each_vendor
def test_marks_never_change_what_the_model_reads(stack, vendor):
    rng = random.Random(5)
    pieces = [document("a"), document("b", 70), " \n" * 900, "\r\n", "é" * 2000, "\n", "Why?"]

    def text():
        return "Read:" + "".join(rng.choices(pieces, k=rng.randint(0, 4)))

    def content():
        parts = [{"type": "text", "text": text()} for _ in range(rng.randint(1, 2))]
        return rng.choice([text(), parts])

    def read(turns):
        parts = (turn["content"] for turn in turns if turn["content"])
        return [
            "".join(p["text"] for p in each) if isinstance(each, list) else each for each in parts
        ]

    opening = [{"role": "system", "content": content()} for _ in range(3)]
    asked = [[rng.choice(opening), {"role": "user", "content": content()}] for _ in range(40)]
    ask(start(stack, vendor), [{"messages": each} for each in asked])
    bodies = [record.body for record in stack.sim.requests]
    sent = [[{"content": b.get("system")}, *(b.get("messages") or b["input"])] for b in bodies]
    assert sorted(map(read, sent)) == sorted(map(read, asked))
    assert bill(stack) < 1  # So some of them were split and marked.


def first_turn(name):
    return [{"role": "user", "content": document(name)}]


@pytest.mark.parametrize("rows_before", [0, 25])
def test_an_accounts_first_conversation_pays_no_more_than_direct_on_openai(stack, rows_before):
    client = start(stack, "openai")
    ask(client, [document(f"row {n}") for n in range(rows_before)])
    first, second = converse(client, "only", 2)
    assert second.cached_tokens == first.input_tokens
    assert writes(stack) == 2


def test_rows_pay_for_no_write_on_openai_even_among_conversations(stack):
    client = start(stack, "openai")
    converse(client, "talk", 2)
    client.submit(document("a prompt")).result(30)
    client.submit(messages=first_turn("of a run"), run="rows").result(30)
    assert writes(stack) == 2


def test_first_turns_that_are_never_continued_stop_paying_for_a_write(stack):
    client = start(stack, "openai")
    ask(client, [{"messages": first_turn(f"row {n}")} for n in range(20)])
    assert not client.submit(messages=first_turn("one more")).result(30).cache_write_tokens


def test_openais_default_is_kept_for_an_account_that_comes_back_after_ten_minutes(stack):
    client = start(stack, "openai")
    opening = [{"role": "user", "content": document("first")}]
    answer = {"role": "assistant", "content": client.submit(document("first")).result(30).text}
    stack.advance(600)
    client.submit(messages=[*opening, answer, {"role": "user", "content": "Why?"}]).result(30)
    assert client.submit(document("second")).result(30).cache_write_tokens > 1024


@each_vendor
def test_a_second_sequel_to_a_turn_reads_that_turn(stack, vendor):
    client = start(stack, vendor)
    converse(client, "earlier", 2)
    opening = [{"role": "user", "content": document("opening")}]
    first = client.submit(messages=opening).result(30)
    for question in ("Why?", "When?"):
        more = [{"role": "assistant", "content": "So."}, {"role": "user", "content": question}]
        assert client.submit(messages=opening + more).result(30).cached_tokens >= first.input_tokens
