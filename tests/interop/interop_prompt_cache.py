"""Shuffled questions over shared documents, on a pool of two real llama.cpp servers.

Run it with `-s` to see the figures. The tokens are by the servers' own counts.
"""

import random
import re
import time
from urllib.request import urlopen

import pytest

from tests.interop import models

DOCUMENTS, QUESTIONS = 6, 4
WORDS = ("government", "development", "information", "environment", "university", "community")


def document(name):
    """About 4,000 bytes. Its words are long, so that it has few tokens and the test is short."""
    rng = random.Random(name)
    lines = (" ".join(rng.choices(WORDS, k=12)) for _ in range(29))
    return "\n".join([name, *lines, ""])


def evaluated(url):
    """How many prompt tokens the server has computed, and not found in its cache."""
    with urlopen(url.removesuffix("/v1") + "/metrics") as reply:
        metrics = reply.read().decode()
    return float(re.search(r"^llamacpp:prompt_tokens_total (\S+)", metrics, re.MULTILINE)[1])


@pytest.fixture(scope="module")
def urls(llama_server, downloads):
    model = models.smol(downloads)
    return [llama_server(model, "--ctx-size", "1024", "--metrics") for _ in range(2)]


@pytest.mark.parametrize("limit", [None, 1], ids=["default", "one_call_at_a_time"])
def test_each_document_is_evaluated_once(stack, urls, limit):
    usual = {"kind": "compatible", "vendor": "llamacpp", "model": "smol", "max_concurrency": limit}
    usual["price"] = {"input": 0, "output": 0}
    auto, off = (
        {f"{mode}-{n}": usual | {"base_url": urls[n], "prompt_cache": mode} for n in range(2)}
        for mode in ("auto", "off")
    )
    client = stack.start(providers=auto | off, routes={"default": [[*auto]], "off": [[*off]]})

    def times_evaluated(route):
        """Ask about new documents, and return how often the servers evaluated each, on average."""
        texts = [document(f"{n} {route} {limit}") for n in range(DOCUMENTS)]
        prompts = [f"{text}What is word {n}?" for text in texts for n in range(QUESTIONS)]
        random.Random(1).shuffle(prompts)
        rows = {str(n): prompt for n, prompt in enumerate(prompts)}

        before, started = sum(map(evaluated, urls)), time.monotonic()
        replies = client.map(rows, route=route, max_tokens=2).values()
        tokens, seconds = sum(map(evaluated, urls)) - before, time.monotonic() - started

        sent = sum(reply.input_tokens for reply in replies)
        print(f"\nRoute {route}: {tokens:,.0f} of {sent:,} tokens evaluated, in {seconds:.1f} s")
        return QUESTIONS * tokens / sent

    assert times_evaluated("default") < 1.25 < times_evaluated("off")
