"""Translating vendors' error replies into our kinds of failure.

A status or an error code is believed. A message is only a hint, because it may quote the request,
and no request should be able to open the breaker for every account.
"""

import re
from typing import Any

from sluiceway.calls.call import Blame, Fault
from sluiceway.calls.recovery import DEAD_KEY
from sluiceway.config.vendors import Vendor
from sluiceway.errors import Kind
from sluiceway.providers.http import limits
from sluiceway.providers.lenient import as_object, as_objects, as_text
from sluiceway.schemas import Json

LONGEST_WAIT = 3_600  # A 429 that asks for a longer one means that the quota is spent.
AWS_ERROR_HEADER = "x-amzn-errortype"  # AWS gives an error's code there, and not in its body.


def _any_of(*phrases: str) -> re.Pattern[str]:
    return re.compile("|".join(phrases), re.IGNORECASE)


# These match messages, and codes with their underscores made spaces. "Billing" or "quota" alone
# proves nothing: plain throttling often advertises a dearer plan.
SPENT = _any_of(
    r"insufficient (\w+ )?(quota|credit|balance|fund)",
    r"(credit|account) balance (is )?(too low|exhausted|insufficient)",
    r"(out of|no|not enough|used all( available)?|purchase( more)?) credits",
    r"credits? (is |are |has been |have been )?(spent|exhausted|depleted|used up)",
    r"(usage|spend(ing)?|billing|budget)( hard)? limits? (is |was |has been )?(exceed|reach|spent)",
    r"(reached|exceeded|hit) (\w+ ){0,5}(usage|spend(ing)?|billing|budget) (limit|cap)",
    r"billing not active|payment required|budget (has been )?exceeded",
)
# Gemini says this of a limit by the minute too, but then it names a delay.
OVER_QUOTA = _any_of("exceeded your current quota")
BAD_KEY = _any_of(
    "(invalid|incorrect) api key",
    "api key (not valid|invalid|expired)",
    "(account|key|organization) (is |has been )?(deactivated|disabled|suspended|revoked)",
    "authentication error",
)
TOO_LARGE = _any_of(
    "request too large",
    "context (length|window) exceeded",
    "exceed context size",
    "maximum (context|prompt|model) length",
    r"exceeds? (\w+ ){0,3}context (length|size|window|limit)",
    r"(prompt|input) (is )?too long",
    r"input token count.{0,30} exceeds",
    "reduce the length of the messages",
    "string above max length",
    "maximum input length|max(imum)? .{0,20}tokens per request",
)
# llama.cpp answers 500 to a text that is too long to embed. Its other 500, about its context,
# passes once the other prompts in it are done.
TOO_LARGE_AS_500 = _any_of(r"^input \(\d+ tokens\) is too large to process")
FILTERED = _any_of(
    "content filter( |$)",
    "content (management )?policy",
    "ResponsibleAIPolicyViolation",
    r"\w policy violation|(bio|cyber) policy",
    "(prompt|input) was flagged",
    "prompt injection|blocked by (a |the )?(guardrail|moderation)",
)
THROTTLED = _any_of(r"\b429\b", "rate limit (exceeded|error)", "too many requests")
# A 429 that is about the flex tier, also where its code is that of any rate limit.
NO_FLEX = _any_of(r"\bflex\b", "resource unavailable")
# The codes of an error inside a 200 that is the request's own fault.
INVALID = _any_of(r"\b(400|404|422|invalid|unsupported|image)\b", "not found error")

QUOTED = re.compile(r"""(?<!\w)(['"]).*?(\1(?!\w)|$)""", re.DOTALL)
SAID_DELAY = re.compile(
    r"(?:try again|retry|come back) (?:in|after) ((?:[\d.]+ ?[a-z]+ ?){1,4})", re.IGNORECASE
)
UNIT_WORD = re.compile(r"([\d.]+) ?(?:(ms|millis)|([smhd]))[a-z]*", re.IGNORECASE)


def translate(
    status: int, reported: Any, headers: limits.Headers, now: float, vendor: Vendor
) -> Fault:
    """The fault in an error reply, or in an error inside a 200. Its message is not yet redacted."""
    error = _innermost(reported)
    message, codes = as_text(error.get("message")) or as_text(error.get("msg")), _codes(error)
    if aws_code := headers.get(AWS_ERROR_HEADER, "").partition(":")[0]:
        codes.insert(0, aws_code[:100])
    wait = limits.retry_after(headers, now) or _stated_delay(error, message[:2_000], now)
    if wait is None and status == 429:
        wait = limits.reset(headers, now)

    if _is_full(status, codes, message, vendor):
        return Fault("rate_limit", f"HTTP {status}: {message}", wait, is_server_full=True)

    names = [code.lower() for code in (*codes, str(status))]
    words = " ".join(codes).replace("_", " ")
    certain = next(filter(None, map(vendor.errors.get, names)), None) or _dead_key(
        status, words, wait
    )
    own_words = QUOTED.sub("", message[:2_000]) if status in (400, 422) else message[:2_000]
    kind = certain or _likely_kind(status, words, own_words, wait)
    blame: Blame | None = "account" if kind in DEAD_KEY and not certain else None
    if set(names) & set(vendor.request_errors) or (
        kind == "rate_limit" and NO_FLEX.search(own_words)
    ):
        blame = "request"
    if 300 <= status < 400:
        message = "a redirect, which is never followed: set `base_url` to the final address"
    return Fault(
        kind,
        f"HTTP {status}: {message or ' '.join(codes) or 'no reason given'}",
        retry_after=wait,
        blame=blame,
    )


def _is_full(status: int, codes: list[str], message: str, vendor: Vendor) -> bool:
    """Whether a server of one's own has no room in its queue. Its other 503s are an outage."""
    phrases = vendor.own_server.says_when_full if vendor.own_server else ()
    is_503 = status == 503 or (status < 300 and "503" in codes)  # A stream has it inside a 200.
    return is_503 and any(phrase in message for phrase in phrases)


def _dead_key(status: int, codes: str, wait: float | None) -> Kind | None:
    """The kind, if the status or a code says that the key or its credit is dead."""
    if status == 402 or "402" in codes.split() or SPENT.search(codes):
        return "quota"
    if status == 401 or BAD_KEY.search(codes):
        return "auth"
    return "quota" if status == 429 and wait and wait > LONGEST_WAIT else None


def _likely_kind(status: int, codes: str, message: str, wait: float | None) -> Kind:
    words = f"{codes} {message}"
    if SPENT.search(message) or (OVER_QUOTA.search(message) and not wait):
        return "quota"
    if status == 413 or (
        TOO_LARGE.search(words) if status < 500 else TOO_LARGE_AS_500.search(message)
    ):
        return "too_large"
    if status < 500 and status != 429 and FILTERED.search(words):
        return "refusal"
    if status == 403 or (status == 400 and BAD_KEY.search(message)):
        return "auth"
    if status == 429 or (status < 300 and THROTTLED.search(codes)):
        return "rate_limit"
    if status == 408:
        return "timeout"
    is_invalid = 300 <= status < 500 or (status < 300 and INVALID.search(codes))
    return "bad_request" if is_invalid else "server"


def _innermost(reported: Any) -> Json:
    """Vendors wrap an error in `error`, `detail` or a list, or give a bare string."""
    outer: Json = {}
    for _ in range(4):
        if isinstance(reported, list) and reported:
            reported = reported[0]
        elif isinstance(reported, dict):
            outer |= {key: value for key, value in reported.items() if value}
            reported = reported.get("error") or reported.get("errors") or reported.get("detail")
    return {"message": reported} | outer if isinstance(reported, str) else outer


def _codes(error: Json) -> list[str]:
    """Every member that vendors use for an error's code, the most specific first."""
    details, metadata = error.get("details"), as_object(error.get("metadata"))
    found = [as_object(details).get("error_code"), *(d.get("reason") for d in as_objects(details))]
    found += map(metadata.get, ("reason", "limit_source", "error_type"))
    found += map(error.get, ("code", "type", "status"))
    return [str(code)[:100] for code in found[-20:] if isinstance(code, str | int)]


def _stated_delay(error: Json, message: str, now: float) -> float | None:
    for detail in as_objects(error.get("details")):
        if wait := limits.delay(as_text(detail.get("retryDelay")), now):
            return wait
    said = SAID_DELAY.search(message)
    spans = UNIT_WORD.findall(said[1].lower()) if said else []
    return limits.delay("".join(f"{n}{'ms' if ms else unit}" for n, ms, unit in spans), now)
