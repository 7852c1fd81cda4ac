"""How the simulator behaves when no script says otherwise."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .presets import resolve
from .steps import Step, Usage


@dataclass(frozen=True)
class Options:
    latency: float = 0.0  # Seconds before an answer starts. Errors come at once.
    chunk_delay: float = 0.0  # Seconds between the pieces of streamed text.
    rpm: float | None = None
    tpm: float | None = None
    burst: float = 1.0  # Seconds' worth of quota that a bucket holds.
    limit_headers: bool = True
    retry_after: bool = True  # Whether a 429 says when to come back.
    api_key: str | None = None  # Unset: any key will do.
    models: tuple[str, ...] = ("simulated",)  # Only listed: any model is answered.
    usage: Usage | None = None  # For every answer, but never above the request's cap.
    use_whole_cap: bool = False
    random_answers: bool = False
    seed: int = 0
    faults: Mapping[str, float] = field(default_factory=dict)  # Preset: share of the requests.
    default: Step = "ok"
    outage: Step | bool = False  # Given to every request, ahead of any script. True is a 503.
    keep_bodies: bool = True  # False leaves headers and bodies out of the books, for long runs.

    def __post_init__(self) -> None:
        for step in (self.default, self.outage, *self.faults):
            if not isinstance(step, bool):
                resolve(step)
        if sum(self.faults.values()) > 1 + 1e-9:
            raise ValueError("The shares in `faults` add up to more than 1.")
