"""The three clouds: what we send beside what their SDKs send, and their prices and errors."""

import asyncio
import base64
import json
import os
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from decimal import Decimal
from urllib.parse import parse_qs

import anthropic
import openai
import pytest
from openai.providers import bedrock, vertex

from sluiceway import Settings
from sluiceway.calls.call import Call, Origin
from sluiceway.calls.recovery import blame
from sluiceway.config.sections import ProviderSettings
from sluiceway.errors import ConfigError
from sluiceway.money.prices import DEFAULT_TIER
from sluiceway.money.pricing import price_list
from sluiceway.providers.adapter import Adapter
from sluiceway.providers.credentials import clouds
from sluiceway.providers.credentials.token import NoToken, Outgoing
from sluiceway.providers.endpoints import endpoint_of
from sluiceway.providers.registry import check_provider, open_provider
from sluiceway.testing.simulator import Simulator
from tests.support.cloud import SIGNATURE, VERTEX, Cloud

MESSAGES = [{"role": "user", "content": "Hello, ünïcode"}]
HELLO = Call(MESSAGES, 100, {})
MODEL = "claude-haiku-4-5@20251001"
TELLING_HEADERS = ("x-api-key", "anthropic-version", "anthropic-beta", "x-goog-user-project")
MANTLE = "https://bedrock-mantle.us-east-1.api.aws"
GLOBAL = f"https://aiplatform.googleapis.com{VERTEX}"
REGIONAL = "https://us-east5-aiplatform.googleapis.com/v1/projects/acme/locations/us-east5"
MULTI_REGION = "https://aiplatform.eu.rep.googleapis.com/v1/projects/acme/locations/eu"
FOUNDRY = "https://acme.services.ai.azure.com"


@pytest.fixture(scope="module")
def simulator():
    with Simulator() as running:
        yield running


@pytest.fixture
def cloud(simulator, tmp_path):
    with Cloud(simulator, tmp_path) as running:
        yield running


def ours(settings, call, counts=False):
    async def once():
        provider = open_provider("main", settings)
        try:
            if counts:
                assert await provider.count(call, provider.prepare(call))
            else:
                response = await provider.send(provider.prepare(call), lambda event: None)
                assert response.text and not response.fault, response.fault
        finally:
            await provider.close()

    asyncio.run(once())


def assert_alike(cloud):
    theirs, mine = cloud.seen
    assert mine.proof is not None
    assert (mine.method, mine.target, mine.proof) == (theirs.method, theirs.target, theirs.proof)
    for name in TELLING_HEADERS:
        assert mine.headers.get(name) == theirs.headers.get(name), name
    return theirs.body, mine.body


def claude_sdk(name, cloud):
    """Anthropic's client for this cloud, and the address that our settings give for it."""
    url, token = f"{cloud.url}/anthropic", cloud.issue()
    if name == "aws":
        keys = {"aws_access_key": "ASIAMADEUP", "aws_secret_key": f"secret/{token}"}
        return anthropic.AnthropicBedrockMantle(base_url=url, aws_session_token=token, **keys), url
    if name == "azure":
        return anthropic.AnthropicFoundry(base_url=url, azure_ad_token_provider=lambda: token), url
    place = {"project_id": "acme", "region": "global", "base_url": f"{cloud.url}/v1"}
    return anthropic.AnthropicVertex(access_token=token, **place), cloud.url + VERTEX


@pytest.mark.slow
@pytest.mark.parametrize("way", ["whole", "streamed", "counted"])
@pytest.mark.parametrize("name", ["aws", "google", "azure"])
def test_a_call_to_claude_is_what_anthropics_sdk_sends(cloud, name, way):
    credential, (sdk, url) = cloud.credential(name), claude_sdk(name, cloud)
    asked = {"model": MODEL, "messages": MESSAGES}
    with sdk:
        if way == "counted":
            sdk.messages.count_tokens(**asked)
        elif way == "streamed":
            list(sdk.messages.create(**asked, max_tokens=100, stream=True))
        else:
            sdk.messages.create(**asked, max_tokens=100)

    settings = ProviderSettings(kind="anthropic", model=MODEL, base_url=url, credential=credential)
    origin = Origin("messages", [], {}, frozenset())
    ours(settings, replace(HELLO, stream=way == "streamed", origin=origin), way == "counted")

    theirs, mine = assert_alike(cloud)
    assert mine == theirs


@pytest.mark.slow
@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("name", ["aws", "google", "azure"])
def test_other_models_have_the_address_and_proof_of_openais_sdk(cloud, name, api):
    credential, token = cloud.credential(name), cloud.issue()
    url = cloud.url + (f"{VERTEX}/endpoints/openapi" if name == "google" else "/openai/v1")
    keys = {"access_key_id": "ASIAMADEUP", "secret_access_key": f"secret/{token}"}
    options = {
        "aws": lambda: {"provider": bedrock(base_url=url, session_token=token, **keys)},
        "google": lambda: {"provider": vertex(base_url=url, token_provider=lambda: token)},
        "azure": lambda: {"base_url": url, "api_key": lambda: token},
    }
    with openai.OpenAI(**options[name]()) as sdk:
        if api == "chat":
            sdk.chat.completions.create(model="m", messages=MESSAGES)
        else:
            sdk.responses.create(model="m", input=MESSAGES)

    ours(
        ProviderSettings(kind="openai", api=api, model="m", base_url=url, credential=credential),
        HELLO,
    )

    assert_alike(cloud)


@pytest.mark.slow
def test_a_bedrock_key_goes_in_the_one_header_that_the_sdk_uses(cloud):
    url, key = f"{cloud.url}/anthropic", cloud.issue()
    with anthropic.AnthropicBedrockMantle(base_url=url, api_key=key) as sdk:
        sdk.messages.create(model="m", messages=MESSAGES, max_tokens=100)
    fields = {"kind": "anthropic", "vendor": "bedrock", "model": "m"}
    ours(ProviderSettings(base_url=url, api_key=key, **fields), HELLO)
    assert_alike(cloud)


@pytest.mark.slow
def test_a_signature_covers_a_query_and_a_callers_headers(cloud):
    url, credential = (
        f"{cloud.url}/anthropic?team=a b/c&id=1".replace(" ", "%20"),
        cloud.credential("aws"),
    )
    origin = Origin("messages", [], {"anthropic-beta": "one"}, frozenset())
    settings = ProviderSettings(kind="anthropic", model="m", base_url=url, credential=credential)
    ours(settings, replace(HELLO, origin=origin))
    (seen,) = cloud.seen
    assert "anthropic-beta" in SIGNATURE.fullmatch(seen.headers["authorization"])["names"]


@pytest.mark.slow
@pytest.mark.parametrize("endpoint", ["mantle", "runtime"])
def test_the_signatures_scope_follows_the_address_as_in_the_sdk(endpoint):
    os.environ.update(AWS_ACCESS_KEY_ID="MADEUP", AWS_SECRET_ACCESS_KEY="made-up")
    with openai.OpenAI(provider=bedrock(region="ap-south-1", endpoint=endpoint)) as sdk:
        url = str(sdk.base_url)  # Nothing is sent to it.
    os.environ["AWS_REGION"] = "eu-west-1"

    headers = clouds.fetch("aws", url).headers(Outgoing("GET", url, {}, None))

    service = {"mantle": "bedrock-mantle", "runtime": "bedrock"}[endpoint]
    assert (
        SIGNATURE.fullmatch(headers["authorization"])["scope"]
        == f"ap-south-1/{service}/aws4_request"
    )
    assert ProviderSettings(kind="openai", model="m", base_url=url).vendor == "bedrock"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aws", "google", "azure"])
def test_a_library_tells_when_its_token_expires_and_gives_a_new_one_each_time(cloud, name):
    cloud.credential(name)
    began = time.time()
    first, second = (clouds.fetch(name, cloud.url) for _ in range(2))
    assert began - 2 <= first.expires_at - cloud.lifetime <= time.time()
    assert (first.secrets[-1], second.secrets[-1]) == tuple(cloud.issued)
    if name == "azure":
        assert "https://ai.azure.com" in cloud.token_requests[0]
    if name == "google":
        claims = parse_qs(cloud.token_requests[0])["assertion"][0].split(".")[1]
        assert json.loads(base64.urlsafe_b64decode(claims + "=="))["scope"].endswith(
            "/cloud-platform"
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aws", "google", "azure"])
def test_a_library_that_fails_is_not_quoted_and_logs_no_token(cloud, name, caplog):
    caplog.set_level("DEBUG")
    cloud.credential(name)
    cloud.is_issuing = False
    with pytest.raises(NoToken, match=r"raised \w+Error\. Run `") as raised:
        clouds.fetch(name, cloud.url)
    assert cloud.issued
    assert not cloud.leaks("".join(traceback.format_exception(raised.value)) + caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aws", "google", "azure"])
def test_with_no_sign_in_a_library_says_so_and_connects_to_nothing(name):
    """This also holds the suite to its switches, which turn the metadata probes off."""
    program = f"""if True:
        import sys
        def refuse(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo"):
                print(event)
                raise OSError
        sys.addaudithook(refuse)
        from sluiceway.providers.credentials import clouds
        clouds.fetch("{name}", "{MANTLE}")
    """
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "The credential gave no token" in ended.stderr
    assert ended.stdout == ""


@pytest.mark.parametrize(
    ("given", "sent"), [(None, "2026-10-21"), ("2023-06-01", "vertex-2023-10-16")]
)
def test_vertex_gets_a_callers_version_in_the_body(given, sent):
    headers = {"anthropic-beta": "one"} | ({"anthropic-version": given} if given else {})
    settings = ProviderSettings(kind="anthropic", model="a/b", base_url=GLOBAL)
    prepared = Adapter(settings).prepare(
        replace(HELLO, origin=Origin("messages", [], headers, frozenset()))
    )

    path, body = endpoint_of(settings).calling("messages", prepared)

    assert path == "publishers/anthropic/models/a%2Fb:rawPredict"
    assert (body["anthropic_version"], body.headers) == (sent, {"anthropic-beta": "one"})


@pytest.mark.parametrize(
    ("url", "vendor"),
    [
        (f"{MANTLE}/anthropic", "bedrock"),
        (GLOBAL, "vertex"),
        (REGIONAL, "vertex"),
        (MULTI_REGION, "vertex"),
        (f"{FOUNDRY}/anthropic", "azure"),
    ],
)
def test_claude_keeps_its_own_rules_in_a_cloud(url, vendor):
    settings = ProviderSettings(kind="anthropic", model=MODEL, base_url=url)
    assert (settings.vendor, settings.has_batches) == (vendor, False)
    assert settings.prompt_cache_rules.marks == "cache_control"
    assert Adapter(settings).ignored(replace(HELLO, params={"temperature": 0.5})) == ["temperature"]


@pytest.mark.parametrize(
    ("kind", "url", "model", "usd"),
    [
        ("anthropic", f"{MANTLE}/anthropic", "anthropic.claude-opus-4-7", "5.5"),
        ("anthropic", f"{MANTLE}/anthropic", "global.anthropic.claude-opus-4-7", "5"),
        ("anthropic", f"{MANTLE}/anthropic", "anthropic.claude-haiku-4-5", "1.1"),
        ("compatible", f"{MANTLE}/v1", "openai.gpt-oss-120b", "0.15"),
        ("anthropic", GLOBAL, MODEL, "1"),
        ("anthropic", REGIONAL, MODEL, "1.1"),
        ("anthropic", MULTI_REGION, MODEL, "1.1"),
        ("compatible", f"{GLOBAL}/endpoints/openapi", "google/gemini-2.5-flash", "0.3"),
        ("anthropic", f"{FOUNDRY}/anthropic", "claude-haiku-4-5", "1"),
    ],
)
def test_a_cloud_has_its_own_prices(kind, url, model, usd):
    settings = ProviderSettings(kind=kind, model=model, base_url=url, credential={"command": ["x"]})
    assert price_list("main", settings).tiers[DEFAULT_TIER][0].input == Decimal(usd)


@pytest.mark.parametrize(
    "host", ["gpu.westeurope.cloudapp.azure.com", "bedrock-proxy-1.us-east-1.elb.amazonaws.com"]
)
def test_a_teams_own_machine_in_a_cloud_is_not_that_vendor(host):
    assert (
        ProviderSettings(kind="compatible", model="m", base_url=f"https://{host}").vendor
        == "generic"
    )


def test_a_provider_with_a_credential_is_not_taken_to_be_free():
    fields = {"kind": "compatible", "model": "mine", "base_url": "http://127.0.0.1/v1"}
    assert price_list("main", ProviderSettings(**fields)).free
    with pytest.raises(ConfigError, match="No price is known"):
        price_list("main", ProviderSettings(**fields, credential={"command": ["x"]}))


def google_error(code, status, message, reason=None):
    details = [{"reason": reason}] if reason else []
    return [{"error": {"code": code, "status": status, "message": message, "details": details}}]


@pytest.mark.parametrize(
    ("url", "status", "body", "aws_code", "kind", "whose"),
    [
        (MANTLE, 429, {"message": "Too many tokens"}, "ThrottlingException", "rate_limit", "key"),
        (
            MANTLE,
            400,
            {"message": "Over"},
            "ServiceQuotaExceededException:http://x/",
            "rate_limit",
            "key",
        ),
        (MANTLE, 424, {"message": "Try again"}, "ModelErrorException", "server", "account"),
        (
            MANTLE,
            400,
            {"message": "Input is too long"},
            "ValidationException",
            "too_large",
            "request",
        ),
        (MANTLE, 403, {"message": "It is expired"}, "ExpiredTokenException", "auth", "key"),
        (
            GLOBAL,
            429,
            google_error(429, "RESOURCE_EXHAUSTED", "Resource exhausted"),
            "",
            "rate_limit",
            "key",
        ),
        (
            GLOBAL,
            403,
            google_error(403, "PERMISSION_DENIED", "No", "BILLING_DISABLED"),
            "",
            "quota",
            "key",
        ),
        (
            GLOBAL,
            403,
            google_error(403, "PERMISSION_DENIED", "No", "SERVICE_DISABLED"),
            "",
            "auth",
            "key",
        ),
    ],
)
def test_a_clouds_errors_have_their_kinds(url, status, body, aws_code, kind, whose):
    adapter = Adapter(ProviderSettings(kind="compatible", model="m", base_url=url))
    response = adapter.read({}, status, body, {"x-amzn-errortype": aws_code})
    assert (response.fault.kind, blame(response)) == (kind, whose)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"credential": "gcp"}, 'must be "aws", "google", "azure" or'),
        ({"credential": {"command": "vault read s3cret"}}, "PROGRAM"),
        ({"credential": {"command": []}}, "PROGRAM"),
        ({"credential": {"command": ["s3cret"]}}, "names no program"),
        ({"credential": {"command": ["sh", "${UNSET_NAME}"]}}, "variable UNSET_NAME"),
        ({"credential": {"command": ["sh"], "shell": "s3cret"}}, "credential.shell: unknown"),
        ({"credential": "aws", "api_key": "s3cret"}, "takes the place of `api_key`"),
        ({"credential": "aws", "headers": {"Authorization": "s3cret"}}, "takes the place"),
        ({"credential": "aws", "batch": True}, "no batch API"),
        ({"credential": "azure", "base_url": None}, "set `base_url` to the cloud's"),
        ({"credential": "google", "base_url": "https://aiplatform.googleapis.com/v1"}, "PROJECT"),
    ],
)
def test_bad_settings_are_refused_in_words_that_repeat_no_value(fields, message):
    provider = {"kind": "anthropic", "model": "m", "base_url": f"{MANTLE}/anthropic"} | fields
    with pytest.raises(ConfigError) as raised:
        check_provider("main", Settings(providers={"main": provider}).providers["main"])
    assert message in str(raised.value)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(("name", "module"), [("aws", "botocore"), ("azure", "azure")])
def test_a_missing_library_names_its_extra(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "azure.identity", raising=False)
    settings = ProviderSettings(kind="openai", model="m", base_url=MANTLE, credential=name)
    with pytest.raises(ConfigError, match=rf"main.credential needs the `{name}` extra.*{module}"):
        check_provider("main", settings)
