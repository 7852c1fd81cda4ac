"""Checking a provider's settings, and opening the provider that they describe."""

import re
import shutil
from ipaddress import ip_address
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from sluiceway.calls.call import Fault
from sluiceway.config.file import require_set
from sluiceway.config.sections import ProviderSettings, TokenCommand
from sluiceway.config.vendors import vendor_at
from sluiceway.errors import ConfigError
from sluiceway.extras import require_extra
from sluiceway.providers.base import Provider
from sluiceway.providers.offline import Offline
from sluiceway.providers.redaction import api_key

if TYPE_CHECKING:
    from sluiceway.providers.http.provider import HttpProvider

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
FRAMING_HEADERS = ("content-length", "transfer-encoding")


def open_provider(name: str, settings: ProviderSettings) -> Provider:
    """Open a provider. Use it on one event loop only."""
    check_provider(name, settings)
    return Offline(settings) if settings.kind == "offline" else _http_provider(settings)


async def probe(name: str, settings: ProviderSettings) -> Fault | None:
    """Find a dead address, a bad key or an unlisted model, and spend nothing.

    Raises `NoToken` if the provider's credential gives no token.
    """
    check_provider(name, settings)
    if settings.kind == "offline":
        return None
    provider = _http_provider(settings)
    try:
        return await provider.probe()
    finally:
        await provider.close()


def check_provider(name: str, settings: ProviderSettings) -> None:
    """Raise ConfigError for settings that no call could be made with. No message holds a value."""
    if settings.kind == "offline":
        return
    check_address(name, settings)
    key = api_key(settings)
    if settings.credential:
        _check_credential(f"providers.{name}.credential", settings.credential)
    elif not key and (settings.kind == "openai" or not settings.base_url):
        variable = f"{settings.kind.upper()}_API_KEY"
        raise ConfigError(f'providers.{name}.api_key is missing: set it to "${{{variable}}}"')
    _check_header_value(f"providers.{name}.api_key", key)
    for header, value in settings.headers.items():
        if not HEADER_NAME.fullmatch(header) or header.lower() in FRAMING_HEADERS:
            raise ConfigError(f"providers.{name}.headers has a name that cannot be set in HTTP")
        _check_header_value(f"providers.{name}.headers.{header}", value.get_secret_value().strip())
    require_set(f"providers.{name}.params", str(settings.params))


def check_address(name: str, settings: ProviderSettings) -> None:
    """Check the model and URL alone, which is all that a price needs."""
    require_set(f"providers.{name}.model", settings.model)
    require_set(f"providers.{name}.base_url", settings.base_url)
    if settings.base_url and not _is_address(settings.base_url):
        raise ConfigError(f"providers.{name}.base_url is not an address like http://HOST:PORT/v1")
    is_at_vertex = vendor_at(urlsplit(settings.url).hostname or "") == "vertex"
    if is_at_vertex and settings.kind == "anthropic" and not settings.is_claude_on_vertex:
        raise ConfigError(
            f"providers.{name}.base_url must end in /v1/projects/PROJECT/locations/LOCATION"
        )


def _check_credential(setting: str, credential: str | TokenCommand) -> None:
    if isinstance(credential, str):
        require_extra(credential, needed_by=setting)
        return
    for word in credential.words:
        require_set(setting, word)
    if not shutil.which(credential.words[0]):
        raise ConfigError(
            f"{setting}: the first word of `command` names no program that can be run"
        )


def _is_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        host, port = url.hostname or "", url.port
        host.encode("idna")  # Refuses a label that is empty or too long.
        if host.replace(".", "").isdecimal():
            ip_address(host)
    except ValueError:
        return False
    plain = host.isascii() and text.isprintable() and " " not in text
    return plain and url.scheme in ("http", "https") and bool(host) and port != 0


def _check_header_value(setting: str, value: str) -> None:
    require_set(setting, value)
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(
            f"{setting} holds a line break or a character outside ASCII, which HTTP cannot carry"
        )


def _http_provider(settings: ProviderSettings) -> "HttpProvider":
    # Imported late, so that only a process that calls a model loads the HTTP libraries.
    from sluiceway.providers.http.provider import HttpProvider

    return HttpProvider(settings)
