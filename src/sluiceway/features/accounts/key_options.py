"""What an operator may say about a key, and what is shown of one.

The commands, `Client` and the admin API all use these models, and so does the OpenAPI document.
"""

import re
from datetime import date, datetime, timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from sluiceway.config.sections import Allowance
from sluiceway.queue.filters import Moment, time
from sluiceway.schemas import FrozenModel, Name, Priority, Usd

SECRET = re.compile(r"sw-[0-9a-f]{64}")
CAPS = ("daily_usd", "weekly_usd", "monthly_usd")
ALLOWANCE_IN_WORDS = 'dollars, 0 or more, or "unlimited"'
MAX_GRACE = timedelta(days=90)

KeyState = Literal["active", "expired", "revoked"]


def plain_number(given: Any) -> Any:
    """Read a number as people type it, such as "$1,000.50" or "Unlimited".

    A comma counts only between thousands, so "1,5" stays wrong and is not taken for 15.
    """
    if not isinstance(given, str):
        return given
    text = given.strip().lower().removeprefix("$").lstrip()
    return text.replace(",", "") if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text) else text


def _dollars(given: Any, read: ValidatorFunctionWrapHandler) -> Any:
    try:
        return read(plain_number(given))
    except ValidationError:
        raise ValueError(f"must be {ALLOWANCE_IN_WORDS}") from None


def _not_a_secret(name: str) -> str:
    if SECRET.search(name):
        raise ValueError("holds a key, which would then be stored as it is")
    return name


def _route_names(given: Any) -> Any:
    """Read `a,b` as a list. The list `["*"]` means any route."""
    names = [*filter(None, map(str.strip, given.split(",")))] if isinstance(given, str) else given
    if names == []:
        raise ValueError("name at least one")
    return names


def _expiry(given: Any) -> Moment | Literal["never"]:
    if isinstance(given, timedelta):
        return given
    try:
        if isinstance(given, str | date):
            return "never" if str(given).lower() == "never" else time(str(given))
    except ValueError:
        pass
    raise ValueError("write it like 30d, 12h, 2030-01-31 or never")


def _grace(given: Any) -> timedelta:
    """Read a span. A bare number is seconds."""
    try:
        text = str(given)
        span = given if isinstance(given, timedelta) else time(text + "s" * text[-1:].isdigit())
    except ValueError:
        span = None
    if not isinstance(span, timedelta) or not timedelta(0) <= span <= MAX_GRACE:
        raise ValueError(f"write it like 0, 30m or 1h, up to {MAX_GRACE.days}d")
    return span


Label = Annotated[Name, AfterValidator(_not_a_secret)]
Cap = Annotated[Allowance, WrapValidator(_dollars)]
Routes = Annotated[list[Label], BeforeValidator(_route_names), Field(max_length=1000)]
Expiry = Annotated[
    Moment | Literal["never"], BeforeValidator(_expiry), WithJsonSchema({"type": "string"})
]
Grace = Annotated[
    timedelta, BeforeValidator(_grace), WithJsonSchema({"type": ["string", "number"]})
]


class KeyUpdate(FrozenModel, extra="forbid"):
    """The options of a key. One that is left out, or is null, stays as it is."""

    name: Label | None = Field(None, description="Who or what the key is for")
    routes: Routes | None = Field(None, description='Routes or providers. ["*"] is any.')
    max_priority: Priority | None = None
    expires: Expiry | None = Field(None, description='A span such as 30d, a time, or "never"')
    daily_usd: Cap | None = None
    weekly_usd: Cap | None = None
    monthly_usd: Cap | None = None

    @property
    def about_calls(self) -> list[str]:
        """The options given that mean nothing for an admin key, which calls no model."""
        names = ("account", "routes", "max_priority", *CAPS)
        return [name for name in names if getattr(self, name, None) is not None]


class KeyRequest(KeyUpdate):
    """A new key: either for an account, or for the admin API."""

    account: Label | None = Field(None, description="Whose budget the key spends")
    admin: bool = Field(False, strict=True)

    @model_validator(mode="after")
    def _has_one_purpose(self) -> Self:
        if not self.admin and self.account is None:
            raise ValueError("account: name one, or ask for an admin key")
        return self


class Rotation(FrozenModel, extra="forbid"):
    """How a key's secret is replaced."""

    grace: Grace | None = Field(
        None, description="How long the old secret still works: seconds, or a span such as 1h"
    )


class KeyInfo(FrozenModel):
    """A key without its secret. A budget of null is unlimited."""

    id: str
    account: str | None = Field(description="Null for an admin key")
    name: str | None
    admin: bool
    state: KeyState
    routes: list[str] | None = Field(description="Null is any")
    max_priority: Priority
    daily_usd: Usd | None
    weekly_usd: Usd | None
    monthly_usd: Usd | None
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    grace_ends_at: datetime | None = Field(description="Set while an earlier secret still works")


class NewKey(KeyInfo):
    """A key with its secret, which cannot be had again."""

    key: str = Field(repr=False)
    warning: str | None = None
