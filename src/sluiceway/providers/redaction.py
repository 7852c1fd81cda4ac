"""A provider's keys and tokens, and redacting them from what we store and log."""

import math
import re
from base64 import b64encode
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from sluiceway.config.sections import ProviderSettings

CREDENTIAL_NAME = re.compile(r"auth|key|token|secret|passw|credential|cookie|^sig|^code$", re.I)
HIDDEN = "[hidden]"
MAX_DEPTH = 48
MAX_INTEGER = 2**63
WORD_LENGTH = 8  # Anything shorter could be an ordinary word, or part of one.
TOKEN_LENGTH = 20  # Anything shorter could be a placeholder that an answer may well contain.
MAX_TOKENS = 32  # Those before them were replaced too long ago for a call to be using them.
CONTROL = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")


def api_key(settings: ProviderSettings) -> str:
    """The key without surrounding space: one read from a file often ends in a newline."""
    return settings.api_key.get_secret_value().strip() if settings.api_key else ""


def configured_headers(settings: ProviderSettings) -> dict[str, str]:
    """The headers that the settings ask for, by lower-case name."""
    headers = {}
    if key := api_key(settings):
        headers["authorization"] = f"Bearer {key}"
    elif (url := urlsplit(settings.base_url or "")).username:
        login = unquote(f"{url.username}:{url.password or ''}")
        headers["authorization"] = f"Basic {b64encode(login.encode()).decode()}"
    for name, value in settings.headers.items():
        headers[name.lower()] = value.get_secret_value().strip()
    return headers


def configured_secrets(settings: ProviderSettings) -> set[str]:
    """Every secret that could identify a paying account: in the key, a header or the URL."""
    url = urlsplit(settings.base_url or "")
    named = [*configured_headers(settings).items(), *parse_qsl(url.query)]
    # The last word, since a server may repeat a token without its scheme.
    found = {value.rpartition(" ")[2] for name, value in named if CREDENTIAL_NAME.search(name)}
    return (found | {api_key(settings), unquote(url.password or "")}) - {""}


def well_formed(text: str) -> str:
    """Join the surrogates that are pairs, and replace those that are not."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def storable(value: Any, clean: Callable[[str], str] = well_formed, depth: int = 0) -> Any:
    """A JSON value with each text cleaned, less what SQL or strict JSON could not hold."""
    if isinstance(value, str):
        return clean(value)
    if depth > MAX_DEPTH:
        return None
    if isinstance(value, dict):
        return {clean(key): storable(each, clean, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [storable(each, clean, depth + 1) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or abs(value) < MAX_INTEGER else str(value)


class Redactor:
    """Removes one provider's secrets from text."""

    def __init__(self, settings: ProviderSettings) -> None:
        private = [*configured_headers(settings).values(), urlsplit(settings.base_url or "").query]
        others = {value for value in private if len(value) >= WORD_LENGTH}
        self._configured = configured_secrets(settings) | others
        self._tokens: list[str] = []
        self.add()

    def add(self, *tokens: str) -> None:
        """Also remove these secrets, which a credential has just fetched."""
        earlier = [each for each in self._tokens if each not in tokens]
        self._tokens = [*earlier, *tokens][-MAX_TOKENS:]
        self._secrets = sorted({*self._configured, *self._tokens}, key=len, reverse=True)

    def answer(self, text: str) -> str:
        """Clean a part of an answer. It loses only tokens, since a key may be an ordinary word."""
        for token in self._tokens:
            if len(token) >= TOKEN_LENGTH:
                text = text.replace(token, HIDDEN)
        return well_formed(text)

    def line(self, text: str, limit: int) -> str:
        """Shorten to one line. Redaction comes first, since the cut could leave half a secret."""
        line = CONTROL.sub(" ", self.text(text)[: 4 * limit]).strip()
        return line if len(line) <= limit else f"{line[: limit - 3]}..."

    def text(self, text: str) -> str:
        for secret in self._secrets:
            if secret in text:
                pattern = re.escape(secret)
                whole = pattern if len(secret) >= WORD_LENGTH else rf"(?<![\w-]){pattern}(?![\w-])"
                text = re.sub(whole, HIDDEN, text)
        return well_formed(text)
