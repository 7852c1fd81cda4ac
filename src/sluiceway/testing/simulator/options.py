"""What a test can set: the simulator's options, and the script that overrides them."""

import random
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from .steps import Step, Usage, resolve
from .vendors import VENDORS, TokenRule

BatchOperation = Literal["upload", "create", "list", "retrieve", "cancel", "results", "delete"]


@dataclass(frozen=True)
class Options:
    latency: float = 0.0  # Seconds before an answer starts. Errors come at once.
    chunk_delay: float = 0.0  # Seconds between the pieces of streamed text.
    held: bool = False  # Replies wait, after their delay, for as long as this is set.
    api_key: str | None = None  # Unset: any key will do.
    models: tuple[str, ...] = ("simulated",)  # Only listed: any model is answered.
    vendor: str | None = None  # Whose rules apply to OpenAI's formats. Unset: anything goes.
    keep_bodies: bool = True  # False leaves headers and bodies out of the books, for long runs.

    rpm: float | None = None
    tpm: float | None = None
    tpm_counts: TokenRule | None = None  # Unset: the vendor's rule, and "used" for Messages.
    input_tpm: float | None = None  # Tokens read from the prompt cache do not count.
    output_tpm: float | None = None  # Counted as produced.
    burst: float = 1.0  # Seconds' worth of quota that a bucket holds.
    limit_headers: bool = True
    retry_after: bool = True  # Whether a 429 says when to come back.

    # A model server, which runs so many calls at once and queues the others without a word.
    slots: int | None = None
    max_queue: int | None = None  # A call beyond this gets the vendor's 503.
    gauges: tuple[str, ...] = ("metrics", "slots")  # The pages it serves, if its vendor has them.
    token_seconds: float = 0.0  # For each token of an answer, on top of `latency`.
    context: int | None = None  # Ollama only: it cuts a prompt of more tokens than this short.

    prompt_cache_lifetime: float = 1.0  # A factor on the vendors' lifetimes of an entry.
    usage: Usage | None = None  # For every answer, but never above the request's cap.
    use_whole_cap: bool = False
    reasoning_tokens: int = 0  # Spent on every answer, on top of its text.
    tool_turns: int = 1  # With tools on offer, how many turns call one before the answer comes.
    # Messages only. Stricter than Anthropic: a tool call that came with thinking needs it back.
    demands_thinking: bool = True
    searches: int = 8  # How many the model makes with a web search tool, unless told fewer.
    default_tier: str = "default"  # On OpenAI's formats, for a request that names no tier.
    dimensions: int = 1536  # Of a vector, unless the request asks for fewer.
    max_texts: int = 2048  # In one request for embeddings.
    random_answers: bool = False
    answer_lengths: tuple[int, int] | None = None  # The range of a text's random number of tokens.
    seed: int = 0

    faults: Mapping[str, float] = field(default_factory=dict)  # Preset: share of the requests.
    default: Step = "ok"
    outage: Step | bool = False  # Given to every request, ahead of any script. True is a 503.
    bill_failures: bool = False  # The work behind a stream's error, a 502 or a 504 is done anyway.

    batch_latency: float = 0.0  # Seconds over which a batch's lines are run, at an even pace.
    batch_share: float = 1.0  # The share of lines that run. The rest wait for a cancel or expiry.
    batch_cancel_latency: float = 0.0  # Seconds from a cancel until the batch ends.
    batch_list_lag: float = 0.0  # Seconds before a new batch shows in the list.
    batch_max_requests: int | None = None  # Unset: the vendor's limit, as is the next.
    batch_max_bytes: int | None = None
    batch_enqueued_tokens: int | None = None  # Prompt tokens in all unfinished batches.

    def __post_init__(self) -> None:
        for step in (self.default, self.outage, *self.faults):
            if not isinstance(step, bool):
                resolve(step)
        if sum(self.faults.values()) > 1 + 1e-9:
            raise ValueError("The shares in `faults` add up to more than 1.")
        if self.vendor not in VENDORS:
            raise ValueError(f"`vendor` must be one of {', '.join(filter(None, VENDORS))}.")


class Script:
    """Chooses a request's step: from the queue, else by a rule, else from the mix of faults."""

    def __init__(self) -> None:
        self._queue: deque[Step] = deque()
        self._rules: dict[str, deque[Step]] = {}
        self._batch_queues: dict[str, deque[Step]] = defaultdict(deque)

    def extend(self, steps: Sequence[Step]) -> None:
        self._queue.extend(_checked(steps))

    def add_rule(self, piece: str, steps: Sequence[Step]) -> None:
        if not steps:
            raise ValueError("A rule needs at least one step.")
        # A new dict, as the server's thread may be reading the old one.
        self._rules = {**self._rules, piece: _checked(steps)}

    def extend_batch(self, operation: BatchOperation, steps: Sequence[Step]) -> None:
        if operation not in get_args(BatchOperation):
            raise ValueError(f"The operations are: {', '.join(get_args(BatchOperation))}.")
        self._batch_queues[operation].extend(_checked(steps))

    def next_step(self, texts: Sequence[str], options: Options, rng: random.Random) -> Step:
        if self._queue:
            return self._queue.popleft()
        # Newest message first, so that a conversation's history does not shadow its question.
        for text in reversed(texts):
            for piece, steps in self._rules.items():
                if piece in text:
                    return steps.popleft() if len(steps) > 1 else steps[0]
        roll = rng.random()
        for name, share in options.faults.items():
            roll -= share
            if roll < 0:
                return name
        return options.default

    def next_batch_step(self, operation: BatchOperation) -> Step:
        queue = self._batch_queues[operation]
        return queue.popleft() if queue else "ok"


def _checked(steps: Sequence[Step]) -> deque[Step]:
    for step in steps:
        resolve(step)
    return deque(steps)
