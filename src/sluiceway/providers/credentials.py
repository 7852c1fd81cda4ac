"""What a provider's settings hold that is secret."""

import re
from base64 import b64encode
from urllib.parse import parse_qsl, unquote, urlsplit

from sluiceway.config.sections import ProviderSettings

CREDENTIAL_NAME = re.compile(r"auth|key|token|secret|passw|credential|cookie|^sig|^code$", re.I)


def api_key(settings: ProviderSettings) -> str:
    """A key read from a file often ends in a newline, which is no part of it."""
    return settings.api_key.get_secret_value().strip() if settings.api_key else ""


def own_headers(settings: ProviderSettings) -> dict[str, str]:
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


def credentials(settings: ProviderSettings) -> set[str]:
    """Whatever could tell the provider whom to bill: in the key, a header or the address."""
    url = urlsplit(settings.base_url or "")
    named = [*own_headers(settings).items(), *parse_qsl(url.query)]
    # The last word, since a server may repeat a token without its scheme.
    found = {value.rpartition(" ")[2] for name, value in named if CREDENTIAL_NAME.search(name)}
    return (found | {api_key(settings), unquote(url.password or "")}) - {""}
