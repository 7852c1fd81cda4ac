"""Accounts' limits and what is paused: the settings, combined with what operators have stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sluiceway.config import Settings
from sluiceway.config.sections import AccountSettings

LimitName = Literal["weight", "max_concurrency", "max_depth"]

_UNSET = AccountSettings()


class Limits(NamedTuple):
    """The limits in force for one account. None is unlimited."""

    weight: float = 1
    max_concurrency: int | None = None
    max_depth: int | None = None


@dataclass(frozen=True)
class Controls:
    """A snapshot of the pauses and limits that operators have stored."""

    paused_providers: frozenset[str] = frozenset()
    failover_providers: frozenset[str] = frozenset()  # The paused ones that a route skips.
    paused_accounts: frozenset[str] = frozenset()
    stored_limits: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # By account.

    def limits(self, account: str, settings: Settings) -> Limits:
        """Return an account's limits. Each one that is stored overrides the file's."""
        configured = settings.accounts.get(account) or settings.accounts.get("*", _UNSET)
        stored = self.stored_limits.get(account, {})
        return Limits(
            float(stored.get("weight", configured.weight)),
            _count(stored.get("max_concurrency", configured.max_concurrency)),
            _count(stored.get("max_depth", configured.max_depth)),
        )


def _count(limit: int | str) -> int | None:
    return None if limit == "unlimited" else int(limit)
