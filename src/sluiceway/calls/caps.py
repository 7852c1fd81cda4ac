"""Choosing a call's output cap when neither the caller nor the operator has named one.

A cap costs nothing in itself, but a budget must hold all of it, and most token quotas count all of
it. So a call gets a generous cap while both have room to spare, and otherwise a tight one, from the
lengths of recent answers. An answer that a tight cap cuts off is asked for again.
"""

import math
import re
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from sluiceway.calls.call import Fault, Response
from sluiceway.calls.recovery import RetryState
from sluiceway.calls.tools import hosted_uses
from sluiceway.config.sections import UNINFORMED_CAP, ProviderSettings
from sluiceway.schemas import Json, Request

GENEROUS_CAP = 32_000  # It also stops a model that loops.
SMALLEST_CAP = 256
RECENT_ANSWERS, ENOUGH_ANSWERS = 20, 5
REMEMBERED_WORKLOADS = 1_000
GROWTH = 8  # How much more than a tight cap a call gets if being cut off would cost it more.

_ABOUT_CAP = re.compile(r"max\w*[ _]?(\w+[ _])?tokens", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![\w.-])\d{3,9}(?![\w-])")  # But not one in a model's name.
_PER_MINUTE = re.compile(r"\(TPM\): Limit (\d{3,9})\b")
_CONTEXT = re.compile(
    r"(?:context (?:length|size|window)(?: is| of)? \(?|context limit: \d+ \+ \d+ > "
    r"|max_new_tokens` must be <= )(\d{3,9})\b",
    re.IGNORECASE,
)


class CapRange(NamedTuple):
    """The caps that a call may have. They are all the same if the cap is not ours to choose."""

    tight: int  # Where budget or quota is scarce.
    generous: int
    is_only_try: bool = False  # A cut-off answer could not be asked for again.

    def steps(self, highest: int) -> list[int]:
        """The caps to try against a budget, from `highest` down to the tight one.

        A call that can be repeated has no steps in between, since a middling cap that cuts its
        answer off wastes more than a tight one.
        """
        caps = [highest]
        while caps[-1] > self.tight:
            caps.append(max(self.tight, caps[-1] // 2) if self.is_only_try else self.tight)
        return caps


class Caps:
    """Chooses caps for one model, from what this worker has seen of its answers and limits."""

    def __init__(self, name: str, settings: ProviderSettings) -> None:
        self._name, self._settings = name, settings
        self._stated_tpm: float | None = None
        # From refusals: the most "output", the "context" that it shares with a prompt, and "tpm".
        self._limits: dict[str, int] = {}
        self._lengths = lru_cache(REMEMBERED_WORKLOADS)(lambda *workload: list[int]())

    def are_ours(self, request: Request) -> bool:
        """Whether we choose this request's cap."""
        return request.max_tokens is None and self._settings.max_output_tokens is None

    def range(
        self, request: Request, state: RetryState, input_tokens: int, unknown: int = UNINFORMED_CAP
    ) -> CapRange:
        """The caps for a job's next call. `unknown` is the tight one until answers are known."""
        if not self.are_ours(request):
            named = self._settings.cap_for(request.max_tokens)
            return CapRange(named, named)
        generous = self._generous(request, state, input_tokens)
        if state.next_cap:
            larger = min(state.next_cap, generous)
            return CapRange(larger, larger)
        needed = self._recently_needed(request)
        if is_only_try := not self._can_ask_again(request):
            if tpm := self._counted_tpm():
                generous = min(generous, max(UNINFORMED_CAP, int(tpm / 10)))
            tight = max(UNINFORMED_CAP, GROWTH * (needed or 0))
        else:
            if tpm := self._counted_tpm():
                # A call that takes half of the bucket meets a 429 if it arrives a moment early.
                unknown = min(unknown, max(2 * SMALLEST_CAP, int(tpm / 60 / 4)))
            # Asking again pays for the prompt again, so a long prompt is worth a larger cap.
            tight = max(needed or unknown, min(input_tokens // 2, UNINFORMED_CAP))
        tight += _thinking(self._params(request))
        return CapRange(min(tight, generous), generous, is_only_try)

    def learn(self, request: Request, state: RetryState, response: Response) -> None:
        """Note an answer's length, and the limits that its call has shown to be right."""
        self._stated_tpm = response.limits.get("tpm", self._stated_tpm)
        if response.billing != "billed" or not self.are_ours(request):
            return
        # A refusal may quote its request, so other jobs go by it only once it has led to an answer.
        proven = state.cap_limits.get(self._name, {})
        self._limits |= {name: limit for name, limit in proven.items() if name != "this_job"}
        if not response.fault or response.finish_reason == "length":
            lengths = self._lengths(request.account, request.run, request.route)
            lengths[:] = [*lengths[1 - RECENT_ANSWERS :], response.tokens.output]

    def after_cut(
        self, request: Request, state: RetryState, input_tokens: int, cap: int, response: Response
    ) -> int | None:
        """The cap to ask again with, or None unless ours cut this answer off and can be raised."""
        if response.finish_reason != "length" or not self.are_ours(request):
            return None
        if response.counts:  # It used a hosted tool that the request did not show.
            return None
        # An answer that stopped well short of the cap met the end of the model's context.
        is_at_cap = not 0 < response.tokens.output < 0.9 * cap
        generous = self._generous(request, state, input_tokens)
        return generous if is_at_cap and generous > cap and self._can_ask_again(request) else None

    def after_refusal(
        self, request: Request, state: RetryState, input_tokens: int, cap: int, response: Response
    ) -> RetryState | None:
        """Lower the job's limits if the model refused our cap as too large. None if it did not."""
        fault = response.fault
        if not fault or response.billing != "rejected" or not self.are_ours(request):
            return None
        # OpenRouter answers 402 to a cap that its credit could not pay for.
        if fault.kind not in ("bad_request", "too_large", "quota") or cap <= SMALLEST_CAP:
            return None
        said = fault.message.partition(": ")[2]
        numbers = [int(each) for each in _NUMBER.findall(said)]
        # What is too large may be given as the sum of the prompt and the cap.
        slack = 2 * input_tokens + SMALLEST_CAP if fault.kind == "too_large" else 0
        if not _ABOUT_CAP.search(said) and not any(cap <= n <= cap + slack for n in numbers):
            return None
        if stated := _CONTEXT.search(said) or _PER_MINUTE.search(said):
            limit = {"context" if stated.re is _CONTEXT else "tpm": int(stated[1])}
            if int(stated[1]) <= input_tokens:  # No cap would make room for this prompt.
                return None
        elif lower := [each for each in numbers if SMALLEST_CAP <= each < cap]:
            name = "output" if fault.kind == "bad_request" else "this_job"
            limit = {name: max(lower) - ("(exclusive)" in said)}
        else:
            return None
        if self._largest_within(limit, input_tokens) >= cap:  # We underestimated the prompt.
            limit["this_job"] = cap // 2
        limits = state.cap_limits.get(self._name, {}) | limit
        return replace(state, cap_limits=state.cap_limits | {self._name: limits})

    def _generous(self, request: Request, state: RetryState, input_tokens: int) -> int:
        """The largest cap that we would choose and that the model is not known to refuse."""
        limits = self._limits | state.cap_limits.get(self._name, {})
        if tpm := self._counted_tpm():
            limits["tpm"] = int(min(tpm, limits.get("tpm", tpm)))
        bound = largest_cap(request, self._settings)
        return int(min(bound, self._largest_within(limits, input_tokens)))

    def _largest_within(self, limits: dict[str, int], input_tokens: int) -> float:
        """The largest cap that these limits allow beside a prompt, whose size is an estimate."""
        prompt = int(1.1 * input_tokens) + 64
        taken = {"context": prompt, "tpm": 0 if self._settings.tpm_counts == "larger" else prompt}
        rooms = (limit - taken.get(name, 0) for name, limit in limits.items())
        return max(SMALLEST_CAP, min(rooms, default=math.inf))

    def _recently_needed(self, request: Request) -> int | None:
        """Twice the length of the workload's recent answers, leaving out the one longest."""
        lengths = sorted(self._lengths(request.account, request.run, request.route))
        return max(SMALLEST_CAP, 2 * lengths[-2]) if len(lengths) >= ENOUGH_ANSWERS else None

    def _counted_tpm(self) -> float | None:
        """The limit on tokens a minute, if there is one and it counts caps."""
        counts_caps = self._settings.tpm_counts in ("sum", "larger")
        return (self._settings.tpm or self._stated_tpm) if counts_caps else None

    def _can_ask_again(self, request: Request) -> bool:
        """A stream's text has already gone out, and a hosted tool may have had effects."""
        return not request.stream and not hosted_uses(self._params(request), self._settings.model)

    def _params(self, request: Request) -> Json:
        return self._settings.params | request.params


def largest_cap(request: Request, settings: ProviderSettings) -> int:
    """The largest cap that a call of this request can have, whoever chooses it."""
    thinking = _thinking(settings.params | request.params)
    return settings.cap_for(request.max_tokens, max(GENEROUS_CAP, thinking + UNINFORMED_CAP))


def to_resend(response: Response) -> Response:
    """Mark a call that our own cap spoiled, so that it is sent again with no attempt used up."""
    if response.fault and response.billing == "rejected":
        fault = Fault("bad_request", response.fault.message, resend=True)
    else:
        fault = Fault("incomplete", "The answer outgrew the cap that was chosen", resend=True)
    return replace(response, fault=fault)


def is_cut_short(request: Request, finish_reason: str | None) -> bool:
    """Whether an answer ended at a cap that its caller did not name. It is not to be cached."""
    return finish_reason == "length" and request.max_tokens is None


def _thinking(params: Json) -> int:
    """The tokens that these parameters set aside for reasoning. The cap must be larger."""
    match params:
        case {"thinking": {"budget_tokens": int(tokens)}} | {
            "reasoning": {"max_tokens": int(tokens)}
        }:
            return max(tokens, 0)
    return 0
