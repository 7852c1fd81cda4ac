"""Who leaves the backlogs first, on a model of slots and quota with no I/O."""

import math
from collections import Counter, defaultdict, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluiceway.calls.quota import Bucket
from sluiceway.config.sections import ProviderSettings
from sluiceway.limits.gate import QuotaCapacity
from sluiceway.money.budgets import BudgetState
from sluiceway.money.gate import BudgetCapacity
from sluiceway.queue.backlog import Backlog, Partition
from sluiceway.queue.scheduler import (
    HIGH_ONLY_SLOTS,
    MAX_FAILING,
    MIN_LOOK_AHEAD_S,
    Capacity,
    Resources,
    Scheduler,
    Slots,
    WaitingJob,
    WorkerSlots,
)

PROVIDER = ProviderSettings(kind="offline", tpm_counts="sum")
HIGH, MEDIUM, LOW = range(3)


class System:
    """Jobs that have been released hold their slots until `finish`."""

    def __init__(self, slots=1000, **rules):
        self.scheduler, self.waiting = Scheduler(), defaultdict(deque)
        self.slots, self.rules, self.now, self.running = slots, rules, 0, []
        self.rows_read = 0

    def submit(self, account, count=1, backlog="quota:x", priority=MEDIUM, tokens=0, hold=0):
        partition = Partition.parse(backlog, priority, account)
        for n in range(count):
            job = WaitingJob(f"{account}{n}", *partition, "", "default", tokens, 1, hold, None)
            self.waiting[partition].append(job)
        self.scheduler.add([partition])

    def finish(self, condition=lambda job: True):
        self.running = [job for job in self.running if not condition(job)]

    def round(self, capacities=None, **more):
        self.now += 0.05
        backlogs = self.scheduler.next_backlogs()
        pool_of = lambda backlog: (backlog.subject,) if backlog.kind == "quota" else ()  # noqa: E731
        resources = Resources(
            self.now,
            Slots([WorkerSlots("w", range(3), self.slots, self.slots - len(self.running))]),
            {backlog: [(capacities or {}).get(str(backlog)) or Capacity()] for backlog in backlogs},
            Counter(job.account for job in self.running),
            Counter(pool_of(job.backlog) for job in self.running),
            pool_of=pool_of,
            **self.rules | more,
        )
        self.plan = self.scheduler.plan(resources, self._heads)
        released = [release.job for release in self.plan.releases]
        for job in released:
            assert self.waiting[Partition(*job[1:4])].popleft() == job
        self.running += released
        return released

    def _heads(self, wanted):
        heads = {key: [*self.waiting[key]][:count] for key, count in wanted.items()}
        self.rows_read = sum(map(len, heads.values()))
        return heads


def tokens_left(level, rate=1000):
    bucket = Bucket(rate, level - rate * MIN_LOOK_AHEAD_S, capacity=rate, floor=0)
    return {"quota:x": QuotaCapacity(provider=PROVIDER, buckets={"tpm": bucket})}


def accounts(jobs):
    return Counter(job.account for job in jobs)


@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from([9, 49, 199])), min_size=2, max_size=4)
)
def test_tokens_are_shared_by_weight_whatever_the_jobs_sizes(profiles):
    system = System(weight_of=lambda account: profiles[int(account)][0])
    for number, (_, size) in enumerate(profiles):
        system.submit(str(number), 20_000 // size, tokens=size)

    level, used = 0, Counter()
    for _ in range(200):
        level += 100
        for job in system.round(tokens_left(level)):
            level -= job.input_estimate + 1
            used[int(job.account)] += job.input_estimate + 1
        system.finish()

    assert used.total() > 19_000
    for number, (weight, _) in enumerate(profiles):
        share = weight / sum(each for each, _ in profiles)
        assert used[number] / used.total() == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(("calls", "releases"), [(0, 40), (1, 20)])
def test_a_job_that_comes_back_counts_again_only_if_it_made_a_call(calls, releases):
    system = System()
    system.submit("steady", 400, tokens=99)
    system.submit("returning", 400, tokens=99)

    released, returned = [], set()
    while accounts(released)["steady"] < 20:
        for job in system.round(tokens_left(100)):
            released.append(job)
            if job.account == "returning" and job.id not in returned:
                returned.add(job.id)
                system.waiting[Partition(*job[1:4])].appendleft(job._replace(attempts=calls))
        system.finish()

    assert accounts(released)["returning"] == pytest.approx(releases, abs=3)


def test_slots_are_shared_by_weight_whatever_the_calls_lengths():
    system = System(slots=20, weight_of={"slow": 1, "quick": 3}.get)
    system.submit("slow", 100)
    system.round()
    system.submit("quick", 400)
    system.finish()

    for _ in range(10):
        system.round()
        assert accounts(system.running) == {"slow": 5, "quick": 15}
        system.finish(lambda job: job.account == "quick")


def test_a_new_account_gets_the_next_free_slot():
    system = System(slots=20)
    system.submit("a", 300)
    assert len(system.round()) == 20
    system.submit("b")
    assert system.round() == []

    system.finish(lambda job: job.id == "a7")
    assert accounts(system.round()) == {"b": 1}


def test_an_idle_account_saves_up_nothing():
    system = System()
    system.submit("steady", 200, tokens=99)
    for _ in range(50):
        system.round(tokens_left(100))
    system.submit("back", 200, tokens=99)

    later = [job for _ in range(20) for job in system.round(tokens_left(100))]
    assert accounts(later) == {"steady": 10, "back": 10}


def test_priority_is_strict_and_high_jobs_have_slots_of_their_own():
    system = System(slots=5)
    for priority in (LOW, MEDIUM, HIGH):
        system.submit("a", 3, priority=priority)
    assert [job.priority for job in system.round()] == [HIGH] * 3 + [MEDIUM] * 2

    system.submit("b", 10, priority=HIGH)
    assert len(system.round()) == HIGH_ONLY_SLOTS


def test_small_jobs_do_not_overtake_a_large_one_whose_turn_it_is():
    system = System()
    system.submit("large", tokens=499)
    system.submit("small", 10, tokens=9)
    system.submit("low", 10, tokens=9, priority=LOW)

    assert system.round(tokens_left(400)) == []
    assert system.plan.held_back == {Backlog("quota", "x"): MEDIUM}
    assert accounts(system.round(tokens_left(520))) == {"large": 1, "small": 2}


def test_jobs_in_transit_count_only_against_their_own_priority_and_lower():
    system = System()
    for priority in (HIGH, LOW):
        system.submit("a", 2, priority=priority)
    in_transit = [
        WaitingJob("t", Backlog("quota", "x"), MEDIUM, "a", "", "default", 0, 1, 0, None)
    ] * 5

    released = system.round({"quota:x": Capacity(3)}, in_transit=in_transit)
    assert [job.priority for job in released] == [HIGH, HIGH]


def test_a_round_with_no_quota_does_not_slow_the_next():
    """Far from the servers, quota comes free in bursts, as whole groups of jobs take theirs."""
    system = System()
    system.submit("a", 500, tokens=9)

    released = [len(system.round(tokens_left(level))) for level in (400, 0, 400, 0, 0, 400)]

    assert released == [40, 0, 40, 0, 0, 40]


def test_a_backlog_that_is_held_back_holds_up_no_other():
    system = System()
    system.submit("a", 5, backlog="quota:full", priority=HIGH)
    system.submit("a", 5, backlog="quota:free")

    assert {str(job.backlog) for job in system.round({"quota:full": Capacity(0)})} == {"quota:free"}


def test_a_provider_that_hangs_cannot_keep_every_slot():
    system = System(slots=20)
    system.submit("a", 300, backlog="quota:hangs")
    system.round()
    system.submit("a", 2, backlog="quota:quick")
    assert [str(job.backlog) for job in system.round()] == ["quota:quick"]
    assert system.plan.releases[0].queue == HIGH

    system.finish()
    system.round()
    system.finish(lambda job: job.backlog.subject == "quick")
    system.round()
    assert len(system.running) == 15


def test_paused_and_limited_accounts_are_passed_over():
    system = System(slots=20, max_concurrency_of={"paused": 0, "two": 2, "free": math.inf}.get)
    for account in ("paused", "two", "free"):
        system.submit(account, 50)

    system.round()
    system.round()
    assert accounts(system.running) == {"two": 2, "free": 18}


def test_jobs_that_will_make_no_call_take_no_quota_and_few_slots():
    system = System(will_fail=lambda job: job.account == "spent")
    system.submit("spent", 3000, priority=HIGH, tokens=99)
    system.submit("healthy", 10, tokens=99)

    assert accounts(system.round(tokens_left(300))) == {"spent": MAX_FAILING, "healthy": 3}


def test_a_job_that_only_some_workers_can_run_goes_to_one_of_them():
    system = System(workers_for=lambda job: {"new": ["w"], "gone": ["other"]}.get(job.account))
    for account in ("gone", "new", "any"):
        system.submit(account)

    system.round()
    assert {each.job.account: each.worker for each in system.plan.releases} == {
        "new": "w",
        "any": None,
    }


def test_a_budget_releases_what_fits_and_what_never_will():
    system = System()
    system.submit("a", 3, backlog="budget:overall", hold=30)
    system.submit("never", backlog="budget:overall", hold=95, priority=HIGH)
    budget = BudgetState("overall", "2030-01", cap=100, spent=10, held=20)

    released = system.round({"budget:overall": BudgetCapacity(budgets=[budget])})
    assert accounts(released) == {"never": 1, "a": 2}


def test_an_account_that_waits_for_its_holds_takes_no_turns_at_the_quota():
    def next_backlog_of(backlog, account):
        return Backlog("budget", f"account:{account}") if backlog.subject == "x" else None

    system = System(next_backlog_of=next_backlog_of)
    system.submit("full", backlog="budget:account:full")
    for backlog, priority in (("quota:x", MEDIUM), ("quota:x", HIGH), ("quota:free", LOW)):
        system.submit("full", 5, backlog, priority)
    system.submit("healthy", 5)

    released = system.round({"budget:account:full": Capacity(0)})

    assert Counter(Partition(*job[1:4]).stored() for job in released) == {
        ("quota:x", HIGH, "full"): 5,
        ("quota:x", MEDIUM, "healthy"): 5,
        ("quota:free", LOW, "full"): 5,
    }


def test_a_round_reads_no_more_for_more_accounts():
    def rows_read(count):
        system = System(slots=10)
        for number in range(count):
            system.submit(f"a{number}-", 5)
            system.submit(f"b{number}-", 5, backlog=f"budget:account:b{number}")
        system.round()
        return system.rows_read

    assert rows_read(1000) == rows_read(100)
