"""Our errors as OpenAI's, in words that are safe to show to a caller who is not the operator."""

import re
from typing import NamedTuple

from sluiceway.errors import JobFailed, Kind
from sluiceway.schemas import Json

# A URL, an IP address, or a host with its port.
_ADDRESS = re.compile(
    r"\b[a-z][a-z0-9+]{1,15}://\S+|\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?"
    r"|\b[a-z][\w.-]{0,252}:\d{2,5}\b",
    re.IGNORECASE,
)
_ACCOUNT = re.compile(r"\b(?:org-|proj_|wrkspc_)\w+", re.IGNORECASE)  # At OpenAI or Anthropic.

_OWNERS = {
    "overall": "The overall",
    "account": "The account's",
    "api_key": "This key's",
    "user": "The end user's",
    "run": "The run's",
}
_BUDGET = re.compile(  # As `BudgetState` writes its scope and period.
    rf"budget (?P<kind>{'|'.join(_OWNERS)}).* "
    r"\((?:\d{4}-(?:(?P<daily>\d\d-\d\d)|(?P<weekly>W\d\d)|(?P<monthly>\d\d))|total)\)"
)


class ApiError(Exception):
    """An error reply. `retry_after` is unset if the same request would only fail again."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message = status, code, message
        self.param, self.retry_after = param, retry_after
        self.original: Json | None = None  # The provider's own body, in the caller's dialect.
        self.beside: Json = {}  # Other members of the reply's body.

    def body(self) -> Json:
        if self.original is not None:
            return self.original
        error = {"message": self.message, "type": self._type(), "param": self.param}
        return {"error": error | {"code": self.code}} | self.beside

    def headers(self) -> dict[str, str]:
        """Without `x-should-retry`, OpenAI's SDKs send a 429 or a 5xx twice more, and pay again."""
        if self.retry_after is None:
            return {"x-should-retry": "false"}
        return {"x-should-retry": "true", "retry-after": str(self.retry_after)}

    def _type(self) -> str:
        if self.status == 429:
            return "insufficient_quota" if self.retry_after is None else "rate_limit_error"
        return "server_error" if self.status >= 500 else "invalid_request_error"


class _Translation(NamedTuple):
    status: int
    code: str
    message: str | None = None  # Unset where the job's own message is about the caller's request.


_FAILURES: dict[Kind, _Translation] = {
    "bad_request": _Translation(400, "bad_request"),
    "too_large": _Translation(400, "context_length_exceeded"),
    "refusal": _Translation(400, "refusal"),
    "incomplete": _Translation(400, "incomplete"),
    "invalid_response": _Translation(502, "invalid_response"),
    "budget": _Translation(
        429,
        "insufficient_quota",
        "{budget} has too little left for the most that this request could cost. "
        "See /v1/budget; a lower `max_tokens` may fit.",
    ),
    "rate_limit": _Translation(503, "rate_limit", "The provider has been throttling for too long."),
    "network": _Translation(502, "network", "The provider could not be reached."),
    "server": _Translation(502, "server", "The provider failed."),
    "auth": _Translation(502, "auth", "The provider refused this service's own credentials."),
    "quota": _Translation(502, "quota", "This service has no credit left with the provider."),
    "timeout": _Translation(504, "timeout", "The provider did not answer in time."),
    "deadline": _Translation(504, "deadline", "The request's deadline passed."),
    "shed": _Translation(503, "shed", "The queues were full, and a higher job took its place."),
    "cancelled": _Translation(409, "cancelled", "The job was cancelled."),
    "erased": _Translation(410, "erased", "The job's texts have been erased."),
}


def of_failure(failure: JobFailed) -> ApiError:
    """A job's message may name a provider's address or account, or the operator's budget."""
    other = _Translation(502, failure.kind, "The job failed. The operator can look up why.")
    status, code, message = _FAILURES.get(failure.kind, other)
    if message and failure.kind == "budget":
        message = message.format(budget=_refusing_budget(failure.message))
    return ApiError(status, code, message or without_private(failure.message))


def _refusing_budget(refusal: str) -> str:
    """Say which budget a job's message names, without its figures."""
    if not (found := _BUDGET.search(refusal)):
        return "A budget"
    span = next((name for name in ("daily", "weekly", "monthly") if found[name]), "total")
    return f"{_OWNERS[found['kind']]} {span} budget"


def without_private(text: str, keep_addresses: bool = False) -> str:
    """Hide the operator's accounts and addresses. Those that a vendor names are its own pages."""
    return _ACCOUNT.sub("[hidden]", text if keep_addresses else _ADDRESS.sub("[hidden]", text))


def in_response(error: ApiError, is_streamed: bool = False) -> Json:
    """The `error` of a failed response object, where strict clients accept only a few codes.

    OpenAI's streams have two more, at which Codex stops or shortens its history.
    """
    code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
    if is_streamed and error.code in ("insufficient_quota", "context_length_exceeded"):
        code = error.code
    return {"code": code, "type": error.code, "message": error.message}
