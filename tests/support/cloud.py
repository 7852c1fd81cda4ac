"""A cloud on loopback. It issues tokens, checks each request's, and lets the simulator answer.

Its check of AWS's signatures is written from AWS's description of them, and uses no library.
"""

import asyncio
import hashlib
import hmac
import json
import os
import re
import secrets
import socket
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from urllib.parse import quote

import aiohttp
from aiohttp import web

SIGNATURE = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<key>\w+)/(?P<day>\d{8})/(?P<scope>\S+), "
    r"SignedHeaders=(?P<names>\S+), Signature=(?P<signature>\w+)"
)
VERTEX_PATH = re.compile(
    r"/v1/projects/\w+/locations/\w+/publishers/anthropic/models/(.+):(?:streamR|r)awPredict"
)
OTHER_ROOTS = re.compile(r"^(/anthropic/v1|/openai/v1|/v1/projects/.*/endpoints/openapi)")
VERTEX = "/v1/projects/acme/locations/global"


@dataclass
class Seen:
    """A request for a model."""

    method: str
    target: str  # The path and the query, as they were sent.
    headers: dict[str, str]
    body: object
    proof: str | None  # "bearer", or the scope of a valid signature. None if it was refused.


class Cloud(ExitStack):
    def __init__(self, simulator, folder):
        super().__init__()
        self._behind, self._folder = simulator.url.removesuffix("/v1"), folder
        self.seen, self.issued, self.token_requests = [], [], []
        self._expiries = {}
        self.lifetime = 3600
        self.is_issuing = True  # If not, the token server fails and repeats a token as it does.
        self.is_accepting = True
        # While these are cleared, the requests for tokens and those for models wait.
        self.issuing, self.answering = threading.Event(), threading.Event()
        self.issuing.set()
        self.answering.set()
        self.refusal = {"status": 401}

    def __enter__(self):
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        is_ending = threading.Event()
        thread = threading.Thread(target=asyncio.run, args=[self._serve(listener, is_ending)])
        thread.start()
        self.callback(thread.join)
        self.callback(is_ending.set)
        self.callback(self.issuing.set)
        self.callback(self.answering.set)
        return self

    @property
    def refused(self):
        return [each for each in self.seen if not each.proof]

    def issue(self):
        token = f"tok{secrets.token_hex(20)}"
        self._expiries[token] = time.time() + self.lifetime
        self.issued.append(token)
        return token

    def revoke(self):
        """Expire every token that has been issued, with no warning."""
        self._expiries = {}

    def leaks(self, text):
        return [token for token in self.issued if token[3:] in text]

    def credential(self, name):
        """A provider's `credential`. The environment then leads its library to this server."""
        if name == "aws":
            os.environ["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{self.url}/token/aws"
            os.environ["AWS_REGION"] = "eu-west-1"
        elif name == "google":
            account = {"type": "service_account", "client_email": "pool@acme.example"}
            account |= {"private_key": _private_key(), "token_uri": f"{self.url}/token/oauth"}
            (file := self._folder / "account.json").write_text(json.dumps(account))
            os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(file)
            os.environ["GOOGLE_CLOUD_PROJECT"] = "acme"
        elif name == "azure":
            self._program("az", "azure")
            os.environ["PATH"] = f"{self._folder}{os.pathsep}{os.environ['PATH']}"
            os.environ["AZURE_TOKEN_CREDENTIALS"] = "AzureCliCredential"
        else:  # "oauth" tells the token's lifetime, and "plain" does not.
            return {"command": [self._program(f"print-{name}", name)]}
        return name

    def _program(self, name, form):
        """Write a script that prints a token. When it fails, it prints one on both its outputs."""
        (file := self._folder / name).write_text(
            f"""#!/usr/bin/env bash
            exec 3<>/dev/tcp/127.0.0.1/{self.url.rpartition(":")[2]}
            printf 'GET /token/{form} HTTP/1.0\\r\\nArguments: %s\\r\\n\\r\\n' "$*" >&3
            reply=$(cat <&3)
            echo "${{reply##*$'\\n'}}"
            [[ $reply == "HTTP/1.0 200"* ]] || {{ echo "$reply" >&2; exit 3; }}
            """
        )
        file.chmod(0o755)
        return str(file)

    async def _serve(self, listener, is_ending):
        await (runner := web.ServerRunner(web.Server(self._handle), shutdown_timeout=0.1)).setup()
        async with aiohttp.ClientSession() as self._session:
            await web.SockSite(runner, listener).start()
            await _until_set(is_ending)
            await runner.cleanup()

    async def _handle(self, request):
        data = await request.content.read()
        if request.path.startswith("/token/"):
            self.token_requests.append(request.headers.get("arguments") or data.decode())
            await _until_set(self.issuing)
            return self._token_reply(request.path.removeprefix("/token/"))
        headers = {name.lower(): value for name, value in request.headers.items()}
        body = json.loads(data) if data.startswith(b"{") else None
        proof = self._proof(request, data) if self.is_accepting else None
        self.seen.append(Seen(request.method, request.raw_path, headers, body, proof))
        await _until_set(self.answering)
        if not proof:
            error = {"message": f"These headers are not valid: {json.dumps(headers)}"}
            return web.json_response({"error": error}, **self.refusal)
        return await self._forward(request, dict(headers), data, body)

    def _token_reply(self, form):
        token, ends = self.issue(), time.time() + self.lifetime
        if not self.is_issuing:
            return web.json_response({"error": f"cannot hand out {token}"}, status=400)
        if form == "plain":
            return web.Response(text=token)
        aws = {"AccessKeyId": "ASIAMADEUP", "SecretAccessKey": f"secret/{token}", "Token": token}
        forms = {
            "oauth": {"access_token": token, "expires_in": self.lifetime},
            "azure": {"accessToken": token, "expires_on": int(ends)},
            "aws": aws | {"Expiration": datetime.fromtimestamp(ends, UTC).isoformat()},
        }
        return web.json_response(forms[form])

    def _proof(self, request, data):
        authorization = request.headers.get("authorization", "")
        signed = SIGNATURE.fullmatch(authorization)
        token = request.headers.get("x-amz-security-token" if signed else "authorization", "")
        if self._expiries.get(token.removeprefix("Bearer "), 0) < time.time():
            return None
        if not signed:
            return "bearer" if authorization.startswith("Bearer ") else None
        expected = _signature(request, data, signed, f"secret/{token}")
        return signed["scope"] if signed["signature"] == expected else None

    async def _forward(self, request, headers, data, body):
        target = OTHER_ROOTS.sub("/v1", request.raw_path)
        if named := VERTEX_PATH.fullmatch(request.path):
            target = "/v1/messages/count_tokens" if named[1] == "count-tokens" else "/v1/messages"
            body = {"model": named[1]} | body
            headers["anthropic-version"] = body.pop("anthropic_version")
            data = json.dumps(body).encode()
        for name in ("content-length", "transfer-encoding", "host"):
            headers.pop(name, None)
        url = self._behind + target
        async with self._session.request(request.method, url, data=data, headers=headers) as reply:
            content = await reply.read()
        return web.Response(status=reply.status, body=content, content_type=reply.content_type)


async def _until_set(event):
    if not event.is_set():
        await asyncio.to_thread(event.wait)


def _signature(request, data, signed, secret):
    query = sorted(f"{quote(k, safe='')}={quote(v, safe='')}" for k, v in request.query.items())
    canonical = [
        request.method,
        quote(request.rel_url.raw_path),
        "&".join(query),
        *(f"{name}:{request.headers[name]}" for name in signed["names"].split(";")),
        "",
        signed["names"],
        hashlib.sha256(data).hexdigest(),
    ]
    scope = f"{signed['day']}/{signed['scope']}"
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    statement = f"AWS4-HMAC-SHA256\n{request.headers['x-amz-date']}\n{scope}\n{digest}"
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), statement):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


@cache
def _private_key():
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    return pem.decode()
