"""The rule that learns a server's concurrency, against a model of a server in simulated time."""

import heapq
import itertools
import math
import random
from collections import deque
from statistics import fmean

import pytest

from sluiceway.calls.call import Tokens
from sluiceway.calls.concurrency import EndedCall, Learner, Load, Use, work_of

CALL_S = 4  # The mean time of a call that does not wait.
LOOK_EVERY_S = 0.25

each_signal = pytest.mark.parametrize("gauges", [True, False], ids=["gauges", "timing"])


class Trial:
    """An endless backlog for a server that queues in order of arrival. Times are in `CALL_S`."""

    def __init__(self, slots, gauges, seed=0, **changes):
        self.slots, self.gauges, self.dice = slots, gauges, random.Random(seed)
        self.demand, self.others, self.max_queue, self.timeout = math.inf, 0, math.inf, math.inf
        self.prompt, self.answers, self.slowness, self.batch = 200, (20, 200), 1, math.inf
        self.way_s = 0.1  # From a permit's return until the next job has taken it.
        vars(self).update(changes)
        self.learner, self.timeouts = Learner(self.timeout), 0
        self.now, self.paused_until, self.events, self.numbers = 0, 0, [], itertools.count()
        self.running = self.in_flight = self.on_the_way = self.others_in_flight = self.refused = 0
        self.queue, self.ended, self.waits, self.busy = deque(), [], [], []
        self.look()

    def run(self, calls_time):
        """Go on for this long. Return the share of the slots that was used, and the mean wait."""
        until, self.waits, self.busy = self.now + calls_time * CALL_S, [], []
        while self.events[0][0] < until:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
            self.fill()
        return fmean(self.busy), fmean(self.waits or [0]) / CALL_S

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.events, (self.now + seconds, next(self.numbers), action, arguments))

    def look(self):
        load = Load(self.running, len(self.queue)) if self.gauges else None
        use = Use(self.ended, self.in_flight, holds_jobs_back=self.demand > self.learner.limit)
        self.learner.observe(self.now, use, load)
        self.ended = []
        self.busy.append(min(1, self.running / self.slots))
        self.after(LOOK_EVERY_S, self.look)

    def fill(self):
        while self.in_flight + self.on_the_way < min(self.learner.limit, self.demand):
            self.on_the_way += 1
            self.after(self.way_s, self.send)
        while self.others_in_flight < self.others:
            self.others_in_flight += 1
            self.queue.append((self.now, None))
        while self.queue and self.running < self.slots:
            self.running += 1
            sent_at, admission = self.queue.popleft()
            tokens = Tokens(self.prompt, self.dice.randint(*self.answers))
            seconds = CALL_S * (2 + tokens.output + tokens.input / 60) / 115
            seconds *= self.slowness * (1 + self.running / self.batch) * self.dice.uniform(0.9, 1.1)
            seconds = min(seconds, sent_at + self.timeout - self.now)
            self.waits.append(self.now - sent_at)
            self.after(seconds, self.finish, sent_at, admission, tokens)

    def send(self):
        self.on_the_way -= 1
        if self.in_flight >= self.learner.limit or self.now < self.paused_until:
            return
        admission = (self.learner.limit, self.in_flight + 1)
        if self.running >= self.slots and len(self.queue) >= self.max_queue:
            self.refused += 1
            self.ended.append(EndedCall("refused", *admission, 0, 0))
            self.paused_until = self.now + 0.25  # As after a 429.
        else:
            self.in_flight += 1
            self.queue.append((self.now, admission))

    def finish(self, sent_at, admission, tokens):
        self.running -= 1
        if admission is None:
            self.others_in_flight -= 1
        else:
            self.in_flight -= 1
            seconds = self.now - sent_at
            self.timeouts += (is_late := seconds > self.timeout - 0.001)
            ending = "timed out" if is_late else "answered"
            self.ended.append(EndedCall(ending, *admission, seconds, work_of(tokens)))

    def assert_settles(self):
        self.run(20)
        used, wait = self.run(20)
        assert used >= 0.9
        assert wait <= (1.5 if self.slots == 1 else 1)


@each_signal
@pytest.mark.parametrize("slots", [1, 2, 3, 4, 8, 32, pytest.param(256, marks=pytest.mark.slow)])
def test_it_fills_the_server_and_follows_a_capacity_that_doubles_and_halves(slots, gauges):
    for seed in range(1 if slots > 8 else 5):
        trial = Trial(slots, gauges, seed)
        for trial.slots in (slots, 2 * slots if slots < 256 else 128, slots):
            trial.assert_settles()


@pytest.mark.slow
@each_signal
@pytest.mark.parametrize(
    "change",
    [{"answers": (200, 2000)}, {"answers": (1, 3)}, {"prompt": 30_000}, {"slowness": 3}],
    ids=["long answers", "short answers", "long prompts", "a slower server"],
)
def test_other_requests_or_a_slower_server_are_not_taken_for_a_queue(gauges, change):
    trial = Trial(16, gauges, way_s=0.01)
    trial.run(20)
    vars(trial).update(change)
    trial.run(60)
    assert trial.run(100)[0] >= 0.9
    assert trial.learner.limit <= 32


@each_signal
def test_it_makes_room_for_other_users_and_takes_it_back(gauges):
    trial = Trial(32, gauges)
    trial.run(20)
    trial.others = 28
    trial.assert_settles()
    assert trial.learner.limit <= 28
    trial.others = 0
    trial.assert_settles()


@each_signal
def test_a_limit_that_is_not_used_does_not_grow(gauges):
    trial = Trial(256, gauges, demand=5)
    trial.run(100)
    assert 5 <= trial.learner.limit <= 16


@each_signal
def test_calls_that_are_shorter_than_the_way_to_the_server_still_fill_it(gauges):
    trial = Trial(4, gauges, slowness=0.01)
    trial.run(3)
    assert trial.run(5)[0] >= 0.9


@each_signal
def test_a_server_with_no_queue_is_kept_full_and_seldom_has_to_refuse(gauges):
    trial = Trial(16, gauges, max_queue=0, way_s=0.05)
    trial.run(20)
    trial.refused = 0
    assert trial.run(50)[0] >= 0.9
    assert trial.refused < 0.1 * len(trial.waits)


@each_signal
@pytest.mark.parametrize("slots", [1, 2])
def test_calls_too_slow_to_wait_are_not_queued_until_they_are_quick_again(gauges, slots):
    trial = Trial(slots, gauges, answers=(100, 120), timeout=1.3 * CALL_S)
    trial.run(20)
    trial.timeouts = 0
    assert trial.run(50)[0] >= 0.9
    assert (trial.timeouts, trial.learner.source) == (0, "timeouts")

    trial.slowness, trial.slots = 0.25, 8
    trial.assert_settles()


@pytest.mark.slow
def test_a_batch_that_slows_each_call_is_filled_while_that_pays():
    trial = Trial(256, gauges=False, batch=32)  # With 32 at once, each takes twice as long.
    trial.run(150)
    assert 256 * trial.run(100)[0] >= 32


@pytest.mark.parametrize("slots", [1, 16])
def test_a_slow_start_does_not_hide_a_queue_for_ever(slots):
    trial = Trial(slots, gauges=False, slowness=10)  # The model is being loaded.
    trial.run(5)
    trial.slowness = 1
    trial.run(60)
    trial.assert_settles()


@each_signal
def test_another_worker_goes_on_from_the_limit_that_was_learned(gauges):
    trial = Trial(32, gauges)
    trial.run(20)
    trial.learner = Learner(trial.timeout, trial.learner.limit, trial.learner.source)
    used, wait = trial.run(30)
    assert used >= 0.9 and wait <= 1
