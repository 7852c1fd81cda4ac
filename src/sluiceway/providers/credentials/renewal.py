"""Keeping one provider's token valid: it is renewed before it expires, and after a refusal."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from sluiceway.config.sections import ProviderSettings, TokenCommand
from sluiceway.providers.credentials import clouds, command
from sluiceway.providers.credentials.token import FETCH_TIMEOUT_S, NoToken, Token
from sluiceway.providers.redaction import Redactor

log = logging.getLogger(__name__)

RENEW_AHEAD_S = 300
RETRY_S = 30  # After a renewal ahead of time has failed.
TRAVEL_S = 10  # A token is not sent this close to its end, since it could expire on the way.
JUST_FETCHED_S = 1  # A token this new is taken to be valid, whatever end its source has named.


class Credential:
    """One provider's token in one process. Use it on one event loop only.

    However many calls need a token, only one fetch runs at a time, in a thread.
    """

    def __init__(self, settings: ProviderSettings, redactor: Redactor) -> None:
        self._model, self._redactor = settings.model, redactor
        self._fetch = (
            partial(command.fetch, settings.credential.words)
            if isinstance(settings.credential, TokenCommand)
            else partial(clouds.fetch, str(settings.credential), settings.url)
        )
        self._token: Token | None = None
        self._renewal: asyncio.Task[Token | NoToken] | None = None
        # These are Unix times, since the monotonic clock stands still while a machine sleeps.
        self._renew_at = self._usable_until = self._on_trial_until = 0.0
        self._was_refused = False

    async def token(self) -> Token:
        """Return a token, at once unless there is no usable one. Raises `NoToken`."""
        now = time.time()
        if self._token and now < self._usable_until:
            if now >= self._renew_at:
                self._start_renewal()
            return self._token
        # Shielded, so that a call that is stopped does not stop the fetch for the others.
        outcome = await asyncio.shield(self._start_renewal())
        if isinstance(outcome, NoToken):
            raise NoToken(*outcome.args)
        return outcome

    def is_on_trial(self) -> bool:
        """Whether the token has just replaced a refused one.

        If the provider refuses a request that is sent now, then the token's age is not the reason.
        """
        return time.time() < self._on_trial_until

    def discard(self, token: Token) -> None:
        """Forget a token that the provider has refused, unless it has been replaced already."""
        if token is self._token:
            self._token, self._was_refused = None, True

    def close(self) -> None:
        if self._renewal:
            self._renewal.cancel()

    def _start_renewal(self) -> asyncio.Task[Token | NoToken]:
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self._renew())
        return self._renewal

    async def _renew(self) -> Token | NoToken:
        """Fetch a token and use it. A failure is returned, since nobody may be waiting."""
        try:
            token = await _in_thread(self._fetch)
        except NoToken as error:
            log.warning("Model %s: %s", self._model, error)
            # The old token goes on serving. Try again at least once more before it expires.
            now = time.time()
            self._renew_at = now + max(JUST_FETCHED_S, min(RETRY_S, (self._usable_until - now) / 2))
            return error
        self._redactor.add(*token.secrets)
        now = time.time()
        lifetime = math.inf if token.expires_at is None else token.expires_at - now
        self._token = token
        self._renew_at = now + max(JUST_FETCHED_S, lifetime - RENEW_AHEAD_S, lifetime / 2)
        self._usable_until = now + max(JUST_FETCHED_S, lifetime - TRAVEL_S, lifetime * 0.9)
        self._on_trial_until = now + JUST_FETCHED_S if self._was_refused else 0
        self._was_refused = False
        return token


async def _in_thread(fetch: Callable[[], Token]) -> Token:
    """Fetch in a daemon thread. A fetch that hung in the loop's own pool would block the exit."""
    result: Future[Token] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(fetch())
        except NoToken as error:
            result.set_exception(error)
        except Exception as error:  # noqa: BLE001 - The thread would print it, secrets and all.
            result.set_exception(NoToken(f"the fetch raised {type(error).__name__}"))

    threading.Thread(target=run, name="credential", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(result), FETCH_TIMEOUT_S)
    except TimeoutError:
        raise NoToken(f"none came within {FETCH_TIMEOUT_S} s") from None
