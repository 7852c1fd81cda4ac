"""Making what a provider sent safe to store and to log."""

import math
import re
from typing import Any
from urllib.parse import urlsplit

from sluiceway.config.sections import ProviderSettings
from sluiceway.providers.credentials import credentials, own_headers

HIDDEN = "[hidden]"
MAX_DEPTH = 48
MAX_INTEGER = 2**63
WORD_LENGTH = 8  # Anything shorter could be an ordinary word, or part of one.
CONTROL = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")


def well_formed(text: str) -> str:
    """Join the surrogates that are pairs, and replace those that are not."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Scrubber:
    def __init__(self, settings: ProviderSettings) -> None:
        private = [*own_headers(settings).values(), urlsplit(settings.base_url or "").query]
        others = {value for value in private if len(value) >= WORD_LENGTH}
        self._secrets = sorted(credentials(settings) | others, key=len, reverse=True)

    def line(self, text: str, limit: int) -> str:
        """One short line. Secrets go first, since the cut could leave half of one."""
        line = CONTROL.sub(" ", self.text(text)[: 4 * limit]).strip()
        return line if len(line) <= limit else f"{line[: limit - 3]}..."

    def text(self, text: str) -> str:
        for secret in self._secrets:
            if secret in text:
                pattern = re.escape(secret)
                whole = pattern if len(secret) >= WORD_LENGTH else rf"(?<![\w-]){pattern}(?![\w-])"
                text = re.sub(whole, HIDDEN, text)
        return well_formed(text)

    def json(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if depth > MAX_DEPTH:
            return None
        if isinstance(value, dict):
            return {self.text(key): self.json(each, depth + 1) for key, each in value.items()}
        if isinstance(value, list):
            return [self.json(each, depth + 1) for each in value]
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        return value if value is None or abs(value) < MAX_INTEGER else str(value)
