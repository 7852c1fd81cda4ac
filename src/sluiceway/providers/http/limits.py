"""What a reply's headers say about rate limits."""

import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import durationpy

from sluiceway.calls.call import BucketName
from sluiceway.config.vendors import Vendor

Headers = Mapping[str, str]  # By lower-case name.

# Anthropic's "tokens" only repeats whichever of its limits is the tightest.
ANTHROPIC_UNITS: dict[BucketName, str] = {
    "rpm": "requests",
    "input_tpm": "input-tokens",
    "output_tpm": "output-tokens",
}
RESETS = (
    *(
        f"x-ratelimit-reset-{of}{unit}"
        for of in ("", "project-")
        for unit in ("requests", "tokens")
    ),
    *(f"anthropic-ratelimit-{unit}-reset" for unit in ANTHROPIC_UNITS.values()),
    "x-ratelimit-reset",
)
MAX_LIMIT = 1e12
EPOCH = 1e9  # No delay is 31 years long: a number above this is a Unix time.


def stated(headers: Headers, vendor: Vendor) -> dict[BucketName, float]:
    """The limits a minute that the headers state, by bucket."""
    found: dict[BucketName, float | None] = {
        "rpm": _limit(headers, "requests") if vendor.states_rpm else None,
        "tpm": _limit(headers, "tokens"),
    }
    for name, unit in ANTHROPIC_UNITS.items():
        found[name] = _number(headers.get(f"anthropic-ratelimit-{unit}-limit")) or found.get(name)
    return {name: limit for name, limit in found.items() if limit and 1 <= limit <= MAX_LIMIT}


def _limit(headers: Headers, unit: str) -> float | None:
    """The lower of the key's limit and its project's."""
    limits = (_number(headers.get(f"x-ratelimit-limit-{of}{unit}")) for of in ("", "project-"))
    lowest = min((each for each in limits if each and 1 <= each <= MAX_LIMIT), default=None)
    # Azure names the period. A limit by the day says nothing about a minute.
    period = _number(headers.get(f"x-ratelimit-renewalperiod-{unit}")) or 60
    return lowest * (60 / period) if lowest and 1 <= period <= 60 else None


def retry_after(headers: Headers, now: float) -> float | None:
    milliseconds = _number(headers.get("retry-after-ms"))
    if milliseconds and milliseconds > 0:
        return milliseconds / 1000
    return delay(headers.get("retry-after", ""), now)


def reset(headers: Headers, now: float) -> float | None:
    """Seconds until the limit that ran out is full again. Other limits did not cause the 429."""
    spent, unknown = [], []
    for reset_name in RESETS:
        if wait := delay(headers.get(reset_name, ""), now):
            remaining = _number(headers.get(reset_name.replace("reset", "remaining")))
            if remaining == 0:
                spent.append(wait)
            elif remaining is None or remaining < 0:
                unknown.append(wait)
    return max(spent) if spent else min(unknown, default=None)


def delay(text: str, now: float) -> float | None:
    """Seconds from now, out of `7`, `250ms`, `1m2.5s`, or a time in any usual form."""
    text = text.strip()
    if (seconds := _number(text)) is not None:
        if seconds > EPOCH:
            seconds = (seconds / 1000 if seconds > 1000 * EPOCH else seconds) - now
    elif moment := _moment(text):
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - now
    else:
        with suppress(durationpy.DurationError):
            seconds = durationpy.from_str(text.replace(" ", "")).total_seconds()
    return seconds if seconds and seconds > 0 else None


def _moment(text: str) -> datetime | None:
    for read in (datetime.fromisoformat, parsedate_to_datetime):
        try:
            return read(text)
        except (ValueError, OverflowError):
            continue
    return None


def _number(text: str | None) -> float | None:
    try:
        return number if text and math.isfinite(number := float(text)) else None
    except ValueError:
        return None
