"""A model server that a team runs itself: its slots, its silent queue, and its gauges.

The names and the messages are those in the sources of vLLM, SGLang, llama.cpp and Ollama.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from .options import Options
from .steps import Raw, Usage

GAUGE_PATHS = ("/metrics", "/slots")
_PROMPT_SPEED = 60  # How many times faster it reads a token than it writes one.
_KEPT_TOKENS = 4  # Ollama keeps these from the beginning of a prompt that it cuts.
_PLAIN_TEXT = {"content-type": "text/plain; version=0.0.4"}
_SGLANG_LABELS = '{engine_type="unified",model_name="simulated",pp_rank="0",tp_rank="0"}'
_FULL = {
    "vllm": "The engine is currently busy and cannot accept new requests. Please try again later.",
    "sglang": "The request queue is full.",
    "ollama": "server busy, please try again.  maximum pending requests exceeded",
}


class ModelServer:
    def __init__(self, get_options: Callable[[], Options]) -> None:
        self._get_options, self._running = get_options, 0
        self._queue: deque[asyncio.Event] = deque()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Wait for a slot, in order of arrival, and keep it for the block."""
        self._queue.append(turn := asyncio.Event())
        self._fill()
        try:
            await turn.wait()
            yield
        finally:
            if turn.is_set():
                self._running -= 1
            else:
                self._queue.remove(turn)
            self._fill()

    def refusal(self) -> Raw | None:
        """The reply to a call for which neither a slot nor the queue has room."""
        options = self._get_options()
        if options.slots is None or options.max_queue is None:
            return None
        if self._running + len(self._queue) < options.slots + options.max_queue:
            return None
        return Raw.error(503, _FULL.get(options.vendor or "", "Service Unavailable"))

    def page(self, path: str) -> Raw:
        self._fill()  # A test may have added slots.
        options, running, waiting = self._get_options(), self._running, len(self._queue)
        match options.vendor, path[1:] in options.gauges and path:
            case "vllm", "/metrics":  # It has two engines, as with data parallelism.
                labels = [f'{{engine="{number}",model_name="simulated"}}' for number in (0, 1)]
                return _metrics(
                    {
                        "vllm:num_requests_running": _shared_out(running, labels),
                        "vllm:num_requests_waiting": _shared_out(waiting, labels),
                        "vllm:num_requests_waiting_by_reason": {'{reason="capacity"}': waiting},
                    }
                )
            case "sglang", "/metrics":
                return _metrics(
                    {
                        "sglang:num_running_reqs": {_SGLANG_LABELS: running},
                        "sglang:num_queue_reqs": {_SGLANG_LABELS: waiting},
                    }
                )
            case "llamacpp", "/metrics":
                return _metrics(
                    {
                        "llamacpp:requests_processing": {"": running},
                        "llamacpp:requests_deferred": {"": waiting},
                    }
                )
            case "llamacpp", "/slots":
                numbers = range(options.slots or 1)
                return Raw(200, [{"id": n, "is_processing": n < running} for n in numbers])
            case "llamacpp", _:
                return Raw.error(501, "This server does not support that endpoint.")
        return Raw(404, "404 page not found", {"content-type": "text/plain"})

    def _fill(self) -> None:
        slots = self._get_options().slots
        while self._queue and (slots is None or self._running < slots):
            self._running += 1
            self._queue.popleft().set()


def seconds_for(usage: Usage, options: Options) -> float:
    unread = usage.input_tokens - usage.cached_tokens
    return options.token_seconds * (usage.output_tokens + unread / _PROMPT_SPEED)


def as_read(usage: Usage, options: Options) -> Usage:
    """The usage once Ollama has dropped half a context from a prompt that overflows it."""
    if options.vendor != "ollama" or not options.context or usage.input_tokens <= options.context:
        return usage
    kept = options.context - (options.context - _KEPT_TOKENS) // 2
    return replace(usage, input_tokens=kept, cached_tokens=0)


def _shared_out(count: int, labels: list[str]) -> dict[str, int]:
    return {each: (count + index) // len(labels) for index, each in enumerate(labels)}


def _metrics(gauges: dict[str, dict[str, int]]) -> Raw:
    lines = []
    for name, values in gauges.items():
        lines += [f"# HELP {name} A number of requests.", f"# TYPE {name} gauge"]
        lines += [f"{name}{labels} {value:.1f}" for labels, value in values.items()]
    return Raw(200, "\n".join(lines) + "\n", _PLAIN_TEXT)
