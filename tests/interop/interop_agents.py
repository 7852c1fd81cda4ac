"""The real Claude Code, Codex and opencode in a tool loop, given only a URL and a key."""

import time

import pytest

from tests.interop.agents import AGENTS, DONE
from tests.interop.vendors import VENDORS, simulated
from tests.support.api import Server
from tests.support.waiting import wait_until

OWN_VENDOR = {"claude_code": "claude", "codex": "gpt", "codex_on_a_route": "gpt", "opencode": "gpt"}
BOTH = ("claude_code", "codex")
LONG_WAIT_S = 360  # Each agent hangs up after 300 s without an event that it counts.


def start_pool(stack, vendor_of):
    """Give each named agent a route to that vendor, under the model's name that it asks for."""
    sims, providers = simulated(stack, vendor_of.values())
    for name, vendor in vendor_of.items():
        AGENTS[name].script(sims[vendor], is_translated=vendor != OWN_VENDOR[name])
    routes = {AGENTS[name].model: [vendor] for name, vendor in vendor_of.items()}
    stack.configure(providers=providers, routes=routes)
    return sims, stack.worker(), Server(stack)


def start_both(stack, api, node_modules):
    started = (AGENTS[name].start(api, node_modules, stack.folder / name) for name in BOTH)
    return [stack.enter_context(each) for each in started]


def turns(stack, name):
    """Each of an agent's jobs, as its state and how its attempts were billed."""
    query = "SELECT id, state FROM sluiceway_jobs WHERE route = :route ORDER BY created_at"
    return [
        (state, [attempt.billing for attempt in stack.client.job(job_id).attempts()])
        for job_id, state in stack.sql(query, route=AGENTS[name].model)
    ]


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("name", AGENTS)
def test_a_tool_loop(stack, node_modules, name, vendor):
    sims, _, api = start_pool(stack, {name: vendor})
    with AGENTS[name].start(api, node_modules, stack.folder / name) as agent:
        assert DONE in agent.output(), agent.log
    assert [(state, bills[-1]) for state, bills in turns(stack, name)] == [
        ("succeeded", "billed")
    ] * 2
    assert sims[vendor].totals.billed_calls == 2


def test_both_agents_outwait_a_long_queue(stack, node_modules):
    _, _, api = start_pool(stack, {name: OWN_VENDOR[name] for name in BOTH})
    assert stack.command("pause", "--account", "acme").returncode == 0
    agents = start_both(stack, api, node_modules)
    wait_until(lambda: all(turns(stack, name) for name in BOTH), 120, "both agents' first turns")

    time.sleep(LONG_WAIT_S)
    assert [turns(stack, name) for name in BOTH] == [[("waiting", [])]] * 2
    assert stack.command("resume", "--account", "acme").returncode == 0

    assert all(DONE in agent.output() for agent in agents)
    assert [turns(stack, name) for name in BOTH] == [[("succeeded", ["billed"])] * 2] * 2


def test_both_agents_outlive_a_worker_that_is_killed_before_its_first_text(stack, node_modules):
    sims, worker, api = start_pool(stack, {name: OWN_VENDOR[name] for name in BOTH})
    for sim in sims.values():
        sim.configure(held=True)
    agents = start_both(stack, api, node_modules)
    wait_until(lambda: all(sim.requests for sim in sims.values()), 120, "both agents' first calls")

    worker.kill()
    for sim in sims.values():
        sim.configure(held=False)
    stack.worker()

    assert all(DONE in agent.output() for agent in agents)
    expected = [("succeeded", ["uncertain", "billed"]), ("succeeded", ["billed"])]
    assert [turns(stack, name) for name in BOTH] == [expected] * 2
