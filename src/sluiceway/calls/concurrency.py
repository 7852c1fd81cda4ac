"""The rule that learns how many calls at once keep a server full, and its own queue short.

It is TCP Vegas's rule, with calls in place of packets. Of the calls that we have in flight, some
share is running and the rest wait in the server's queue. The next limit is the number that run,
plus some headroom. So the limit grows while nothing waits, and falls as soon as much does.

The share that runs comes from the server's gauges if it has them. Otherwise it comes from the
*pace* of our calls, which is their seconds for each token: calls that take twice the pace of calls
that did not wait have spent half of their time waiting. That pace changes with the requests, so a
*probe* measures it again from time to time, under a limit so low that no call has to wait.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import Literal, NamedTuple

from sluiceway.calls.call import Tokens
from sluiceway.config.sections import ProviderSettings
from sluiceway.config.vendors import VENDORS

# What a learned limit rests on.
Source = Literal["start", "gauges", "timing", "refusals", "timeouts"]
Ending = Literal["answered", "refused", "timed out"]  # A server refuses a call if it is full.

FIRST_LIMIT = 2
# The limit, as a multiple of the calls that run. Timing is the less exact, and so gets more.
HEADROOM = {"gauges": 1.25, "timing": 1.5}
START_HEADROOM, START_ENDS_AT = 2, 0.7  # It doubles until no more than this share of the calls run.
CLEARLY_LESS = 0.85  # A ratio that is nearer to 1 may be an error of measurement.

READINGS_A_STEP = 3
FEWEST_CALLS = 4  # In a step that goes by timing.
PROMPT_TOKENS_A_TOKEN = 25  # A server reads about this many tokens in the time that it writes one.
STEPS_A_PROBE = 20
PROBE_SHARE = 0.75  # Of the calls that run.
SAME_PACE = 0.78  # A probe that still had a queue improves the pace by more than this.

REFUSAL_LASTS_S = 30
TIMEOUTS_A_CUT = 2
QUICK_SHARE, QUICK_ANSWERS = 0.4, 8  # So many in a row, within this share of the timeout, undo it.


class Load(NamedTuple):
    """What a server's gauges say of everybody's calls."""

    running: float
    waiting: float


class EndedCall(NamedTuple):
    """One of our calls, as the worker that made it saw it."""

    ending: Ending
    limit: int  # When it was admitted.
    in_flight: int  # At the same time, with this call.
    seconds: float
    work: float  # See `work_of`.


class Use(NamedTuple):
    """How all workers have used the limit since the last look."""

    ended: Sequence[EndedCall]
    in_flight: int
    holds_jobs_back: bool


def is_learned(provider: ProviderSettings) -> bool:
    return provider.max_concurrency is None and VENDORS[provider.vendor].own_server is not None


def work_of(tokens: Tokens) -> float:
    """A call's size in output tokens, so that a long answer or prompt is not taken for a wait."""
    return 1 + tokens.output + (tokens.input - tokens.cached) / PROMPT_TOKENS_A_TOKEN


class Learner:
    """One server's limit. It does no I/O, and reads no clock."""

    def __init__(self, timeout: float, limit: int = FIRST_LIMIT, source: Source = "start") -> None:
        self.limit, self.source = limit, source
        self._is_starting, self._has_queue = source == "start", False
        self._timeout, self._timeouts, self._quick_answers = timeout, 0, 0
        self._ceilings: dict[Source, int] = {}  # From refusals and from timeouts.
        self._refused_at = -math.inf
        self._readings: list[tuple[float, float]] = []  # The calls in flight; the share that ran.
        self._calls: list[EndedCall] = []
        self._best_pace = math.inf  # That of calls which did not wait.
        self._pace_before_cut = math.inf  # Set if the latest step lowered the limit.
        self._is_probing = False
        self._steps_to_probe = STEPS_A_PROBE

    def observe(self, now: float, use: Use, load: Load | None) -> None:
        """Take one look's findings. `load` is None for a server that has no gauges."""
        self._note_refusals(now, [call for call in use.ended if call.ending == "refused"])
        for call in use.ended:
            self._note_timeout(call, has_gauges=load is not None)
        # A limit that holds jobs back is all in use, though some calls are still on their way.
        at_least = self.limit if use.holds_jobs_back else 0
        if load is None:
            answered = [call for call in use.ended if call.ending == "answered"]
            self._time([call for call in answered if call.limit == self.limit], at_least)
        elif offered := max(use.in_flight, at_least):
            self._read(offered, load)

    def _note_refusals(self, now: float, refused: list[EndedCall]) -> None:
        """Stay for a while below the number of calls at which the server was full."""
        if refused:
            self._refused_at = now
            self._lower_ceiling("refusals", min(call.in_flight for call in refused) - 1)
        elif now >= self._refused_at + REFUSAL_LASTS_S:
            self._ceilings.pop("refusals", None)

    def _note_timeout(self, call: EndedCall, has_gauges: bool) -> None:
        """Give up the headroom for as long as calls are too slow to afford a wait."""
        is_quick = call.seconds < QUICK_SHARE * self._timeout
        self._quick_answers = self._quick_answers + (call.ending == "answered") if is_quick else 0
        if self._quick_answers >= QUICK_ANSWERS:
            self._timeouts = 0
            self._ceilings.pop("timeouts", None)
        may_have_waited = self._has_queue or not has_gauges
        if call.ending == "timed out" and may_have_waited and call.limit <= self.limit:
            self._timeouts += 1
        if self._timeouts >= TIMEOUTS_A_CUT:
            self._timeouts, headroom = 0, HEADROOM["gauges" if has_gauges else "timing"]
            self._lower_ceiling("timeouts", math.floor(self.limit / headroom))

    def _lower_ceiling(self, source: Source, ceiling: int) -> None:
        self._ceilings[source] = max(1, min(ceiling, self._ceilings.get(source, ceiling)))
        self._is_starting = False
        self._set(self.limit, self.source)

    def _read(self, offered: float, load: Load) -> None:
        share = load.running / (load.running + load.waiting) if load.waiting else 1
        self._readings.append((offered, share))
        if len(self._readings) >= READINGS_A_STEP:
            offered = median(calls for calls, _ in self._readings)
            running = median(calls * share for calls, share in self._readings)
            self._follow(offered, running, "gauges")

    def _time(self, ended: list[EndedCall], at_least: int) -> None:
        if self._best_pace == math.inf:  # The first answer may have come before a queue formed.
            at_least = 0
        self._calls += [call._replace(in_flight=max(call.in_flight, at_least)) for call in ended]
        # A step takes about one call's time, and less at the start.
        enough = self.limit if self._is_probing else max(self.limit, FEWEST_CALLS)
        if len(self._calls) < (self.limit / 2 if self._is_starting else enough):
            return
        pace = sum(call.seconds for call in self._calls) / sum(call.work for call in self._calls)
        offered = fmean(call.in_flight for call in self._calls)
        self._note_pace(pace, offered)
        running, earlier = offered * self._best_pace / pace, self.limit
        is_due = self._steps_to_probe <= 0 and not self._is_starting
        self._is_probing = is_due and offered >= earlier > 1
        if self._is_probing:
            self._steps_to_probe = STEPS_A_PROBE
            slots = math.floor(running + 0.75)  # The best pace is a minimum, so `running` errs low.
            self._set(math.floor(PROBE_SHARE * slots), "timing")
        else:
            self._follow(offered, running, "timing")
        is_cut = self.limit < CLEARLY_LESS * earlier and not self._is_probing
        self._pace_before_cut = pace if is_cut else math.inf

    def _note_pace(self, pace: float, offered: float) -> None:
        """Update the best pace, and bring the next probe forward if that pace is in doubt."""
        earlier, is_alone = self._best_pace, offered == 1
        self._best_pace = pace if self._is_probing or is_alone else min(earlier, pace)
        # Such a change may come from a queue that was there before it, or is there now.
        has_changed = not SAME_PACE * earlier < self._best_pace < earlier / SAME_PACE
        # Fewer calls would have shortened a queue, so the calls themselves have become slower.
        cut_was_useless = pace > CLEARLY_LESS * self._pace_before_cut
        is_first = self._is_starting and earlier == math.inf
        self._steps_to_probe -= 1
        if is_alone or is_first:
            self._steps_to_probe = STEPS_A_PROBE
        elif has_changed or cut_was_useless:
            self._steps_to_probe = 0

    def _follow(self, offered: float, running: float, source: Literal["gauges", "timing"]) -> None:
        self._has_queue = running < CLEARLY_LESS * offered
        self._is_starting &= running > START_ENDS_AT * offered
        headroom = START_HEADROOM if self._is_starting else HEADROOM[source]
        limit = round(max(running + 1, running * headroom))
        # A few calls that did not wait are no reason to allow fewer.
        self._set(limit if self._has_queue else max(limit, self.limit), source)

    def _set(self, limit: int, source: Source) -> None:
        options = [*self._ceilings.items(), (source, max(1, limit))]
        self.source, self.limit = min(options, key=lambda option: option[1])
        self._readings, self._calls = [], []
