"""Alerts, which go to the log and to `alerts_url`."""

import json
import logging
import threading
import time
from collections.abc import Iterable
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from sluiceway.calls.recovery import DEAD_KEY
from sluiceway.coalescing import Coalescer
from sluiceway.errors import Kind
from sluiceway.money.budgets import Alert
from sluiceway.schemas import Json
from sluiceway.units import to_usd

log = logging.getLogger(__name__)

TIMEOUT_S = 5
RETRY_FOR_S = 3600
UNPRICED_EVERY_S = 3600
FIRST_DELAY_S, LONGEST_DELAY_S = 0.5, 60


class Alerts:
    """Posts alerts in order, from a thread of its own, so that a dead address delays no job."""

    def __init__(self, url: str | None) -> None:
        self._url = url
        self._sender = Coalescer("sluiceway-alerts")
        self._closing = threading.Event()
        self._unpriced_quiet_until: dict[str, float] = {}  # By provider.

    def budgets(self, alerts: Iterable[Alert]) -> None:
        for event, budget in alerts:
            opening = "Budget spent" if event == "budget_spent" else "Budget warning"
            self._raise(
                event,
                f"{opening}: {budget}",
                scope=budget.scope,
                period=budget.period,
                used_usd=f"{to_usd(budget.used):f}",
                limit_usd=f"{to_usd(budget.cap or 0):f}",
            )

    def breaker_opened(self, provider: str, kind: Kind, account: str | None) -> None:
        """Say that a breaker opened, and for which account if it stops only one."""
        details = {"provider": provider, "kind": kind}
        whose = ""
        if account is not None:
            details["account"], whose = account, f" for the account {account!r}"
        # The provider's message may quote the prompt, so it stays in the ledger.
        if kind in DEAD_KEY:
            text = f"The provider {provider} refuses all calls{whose} ({kind})"
            self._raise("dead_key", f"{text}: see `sluiceway doctor`", **details)
        else:
            text = f"The breaker of {provider} opened{whose}, after failures of kind {kind}"
            self._raise("breaker_open", text, **details)

    def unpriced(self, provider: str, keys: list[str]) -> None:
        """Say which keys a provider's `price` lacks. Each worker does so at most once an hour."""
        if (now := time.monotonic()) < self._unpriced_quiet_until.get(provider, now):
            return
        self._unpriced_quiet_until[provider] = now + UNPRICED_EVERY_S
        missing = ", ".join(keys)
        text = (
            f"The provider {provider} billed for something that has no price, so such calls are"
            f" recorded as uncertain. Its `price` needs: {missing}"
        )
        self._raise("unpriced", text, provider=provider, missing=missing)

    def close(self) -> None:
        """Give each alert that is still unsent one last try."""
        self._closing.set()
        self._sender.close(timeout=2)

    def _raise(self, event: str, text: str, **details: str) -> None:
        log.warning("%s", text)
        if self._url:
            alert = {"event": event, "text": text, **details}
            self._sender.send(self._deliver, (alert, time.monotonic() + RETRY_FOR_S))

    def _deliver(self, alerts: list[tuple[Json, float]]) -> list[None]:
        """Post each alert until it is taken, with growing pauses, or until its time to give up."""
        for alert, give_up_at in alerts:
            delay = FIRST_DELAY_S
            while not self._post(alert):
                if self._closing.is_set() or time.monotonic() + delay > give_up_at:
                    break
                self._closing.wait(delay)
                delay = min(2 * delay, LONGEST_DELAY_S)
        return [None] * len(alerts)

    def _post(self, alert: Json) -> bool:
        """Post the alert once. Return False if it failed in a way that may pass."""
        body, headers = json.dumps(alert).encode(), {"Content-Type": "application/json"}
        try:
            urlopen(Request(str(self._url), body, headers), timeout=TIMEOUT_S).close()
        except HTTPError as error:
            error.close()
            log.warning("Could not post an alert to alerts_url (HTTP %d)", error.code)
            return error.code < 500 and error.code not in (408, 429)
        except (OSError, HTTPException, ValueError) as error:
            # The address is often a secret, and the error's text may repeat it.
            log.warning("Could not post an alert to alerts_url (%s)", type(error).__name__)
            return isinstance(error, ValueError)  # The address is malformed.
        return True
