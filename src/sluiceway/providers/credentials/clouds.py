"""Getting a token from each cloud's own library, by its usual search for credentials.

Every fetch makes that search afresh. A library that was kept would hand back the token that the
provider has just refused, and would not notice a file that has been rewritten.
"""

import logging
import os
import re
import time
from bisect import bisect_left
from collections.abc import Callable
from datetime import UTC
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from sluiceway.providers.credentials.token import NoToken, Outgoing, Token

BEDROCK_HOST = re.compile(r"bedrock-(?P<endpoint>mantle|runtime)(-fips)?\.(?P<region>[a-z0-9-]+)\.")
LONGEST_AWS_SESSION_S = 36 * 3600
GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
AZURE_SCOPE = "https://ai.azure.com/.default"


def fetch(name: str, url: str) -> Token:
    """Get a token for the provider at this address. This blocks."""
    cloud = CLOUDS[name]
    # Both the libraries' logs and their errors quote token servers' replies and signed headers.
    for logger in cloud.loggers:
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    try:
        return cloud.fetch(urlsplit(url).hostname or "")
    except NoToken:
        raise
    except Exception as error:  # noqa: BLE001 - The libraries share no base class.
        problem = f"{cloud.library} raised {type(error).__name__}"
    raise NoToken(f"{problem}. Run `{cloud.check}` as the worker's user to see why")


def _aws(host: str) -> Token:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import RefreshableCredentials
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    session, named = Session(), BEDROCK_HOST.search(host)
    service = "bedrock" if named and named["endpoint"] == "runtime" else "bedrock-mantle"
    region = named["region"] if named else os.environ.get("AWS_REGION")
    if not (region := region or session.get_config_variable("region")):
        raise NoToken("`base_url` names no region, so set AWS_REGION")
    if (found := session.get_credentials()) is None:
        raise NoCredentialsError
    keys = found.get_frozen_credentials()
    signer = SigV4Auth(keys, service, region)

    def signature(outgoing: Outgoing) -> dict[str, str]:
        # A proxy may drop `connection`, which would break a signature that covered it.
        signed = {name: each for name, each in outgoing.headers.items() if name != "connection"}
        address, _, query = outgoing.url.partition("?")  # Given apart, it is encoded as AWS wants.
        params = parse_qsl(query, keep_blank_values=True)
        request = AWSRequest(outgoing.method, address, signed, outgoing.body, params)
        signer.add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}

    secrets = tuple(filter(None, (keys.access_key, keys.secret_key, keys.token)))
    if not isinstance(found, RefreshableCredentials):
        return Token(signature, secrets, None)
    # botocore does not say when keys expire, only whether they do within so many seconds.
    seconds_left = bisect_left(range(LONGEST_AWS_SESSION_S), True, key=found.refresh_needed) - 1
    return Token(signature, secrets, time.time() + seconds_left)


def _google(host: str) -> Token:
    import google.auth
    from google.auth.transport.requests import Request

    found, _ = google.auth.default(scopes=[GOOGLE_SCOPE])
    found.refresh(Request())
    headers: dict[str, str] = {}
    found.apply(headers)  # A user's own sign-in adds the project whose quota it uses.
    return Token.bearer(
        found.token, found.expiry and found.expiry.replace(tzinfo=UTC).timestamp(), headers
    )


def _azure(host: str) -> Token:
    from azure.identity import DefaultAzureCredential

    is_sovereign = host.endswith((".azure.us", ".azure.cn"))  # These have their own audiences.
    scope = f"https://cognitiveservices.azure.{host[-2:]}/.default" if is_sovereign else AZURE_SCOPE
    with DefaultAzureCredential() as chain:
        found = chain.get_token(scope)
    return Token.bearer(found.token, found.expires_on)


class Cloud(NamedTuple):
    fetch: Callable[[str], Token]  # It takes the provider's host.
    library: str
    loggers: tuple[str, ...]
    check: str  # A command with which a person can try the same credentials.


CLOUDS = {
    "aws": Cloud(_aws, "botocore", ("botocore",), "aws sts get-caller-identity"),
    "google": Cloud(
        _google,
        "google-auth",
        ("google.auth", "google.oauth2"),
        "gcloud auth application-default print-access-token",
    ),
    "azure": Cloud(
        _azure,
        "azure-identity",
        ("azure.identity", "azure.core", "msal"),
        "az account get-access-token",
    ),
}
