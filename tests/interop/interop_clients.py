"""Other people's clients on the HTTP API, with only the URL and the key changed.

`make interop` runs this file, and installs the clients in .venv-clients. It is no part of CI.
"""

import json
import re
from pathlib import Path

import pytest

from tests.interop.sealed import Sealed
from tests.interop.vendors import simulated
from tests.support.api import Server
from tests.support.stack import clean_environment

HERE = Path(__file__).parent
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "AWS_EC2_METADATA_DISABLED": "true",
}
VENDORS = ("gpt", "claude")
REASONER = "gpt-5-simulated"  # llm-comply tests reasoning only on a model with such a name.


@pytest.fixture(scope="module")
def api(shared_stack):
    """`thinker` refuses a turn whose thinking did not come back with its signature."""
    stack = shared_stack
    stack.sim.configure(tool_turns=2, chunk_delay=0.02)
    thinking = stack.simulator(tool_turns=2, chunk_delay=0.02, reasoning_tokens=5)
    providers = {
        "plain": stack.provider(),
        "thinker": stack.provider(kind="anthropic", base_url=thinking.root, model=REASONER),
    }
    providers |= simulated(stack, VENDORS, tool_turns=2)[1]
    # llm-comply tests thinking only on a model whose name is like Claude's.
    stack.start(providers=providers, routes={f"claude-opus-on-{name}": [name] for name in VENDORS})
    return Server(stack)


def run(api, *command, **variables):
    variables |= {"OPENAI_BASE_URL": api.url, "OPENAI_API_KEY": api.key} | NO_TELEMETRY
    variables = {"ANTHROPIC_BASE_URL": api.url.removesuffix("/v1")} | variables
    environment = clean_environment() | {"ANTHROPIC_API_KEY": api.key} | variables
    with Sealed(api.port, command, environment) as client:
        # Some clients print notices first.
        found = re.search(r"^[{[](?=\n|[{\"]).*", client.output(), re.MULTILINE | re.DOTALL)
        assert found, client.log
        return json.loads(found[0])


@pytest.fixture
def program(api, programs, request):
    """Call it with the end of a program's name and its arguments, to get what it found."""

    def run_program(name, *arguments):
        path = HERE / "programs" / f"with_{name}"
        if path.suffix == ".py":
            return run(api, programs / "python", path, *arguments)
        modules = request.getfixturevalue("node_modules")
        # Unlike Anthropic's own SDKs, Vercel's wants the version in the URL.
        return run(api, "node", path, *arguments, NODE_PATH=modules, ANTHROPIC_BASE_URL=api.url)

    return run_program


@pytest.mark.parametrize("model", ["plain", "thinker"])
@pytest.mark.parametrize("form", ["chat", "responses"])
@pytest.mark.parametrize("client", ["pydantic_ai.py", "langchain.py", "agents_sdk.py", "node.cjs"])
def test_a_tool_loop_a_stream_and_a_typed_answer(program, client, form, model):
    found = program(client, form, model)
    assert len(found["cities"]) == 4  # Two calls in the plain loop, and two in the streamed one.
    assert found["answer"].startswith("Simulated answer")
    assert "".join(found["pieces"]) == found["answer"] and len(found["pieces"]) > 1
    assert list(map(type, found["label"].values())) == [str, bool]


@pytest.mark.parametrize("model", VENDORS)
@pytest.mark.parametrize(
    ("client", "dialect"),
    [
        ("ai_sdk.cjs", "openai"),
        ("ai_sdk.cjs", "anthropic"),
        ("litellm.py", "openai"),
        ("litellm.py", "anthropic"),
        ("llama_index.py", "openai"),
        ("anthropic.py", "anthropic"),
    ],
)
def test_two_turns_on_a_clients_defaults(program, client, dialect, model):
    found = program(client, dialect, model)
    assert len(found["cities"]) == 4  # Two calls in each turn.
    assert found["answer"] == "Simulated answer to: Weather?"
    assert "".join(found["pieces"]) == "Simulated answer to: Tomorrow?" and len(found["pieces"]) > 1
    assert list(map(type, found["label"].values())) == [str, bool]


@pytest.mark.parametrize("model", VENDORS)
@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
def test_instructor(program, dialect, model):
    labels = program("instructor.py", dialect, model)
    assert [list(map(type, label.values())) for label in labels] == [[str, bool]] * 2


@pytest.mark.parametrize("vendor", VENDORS)
def test_llm_comply_on_messages(api, programs, vendor):
    model = f"claude-opus-on-{vendor}"
    options = ["--format", "anthropic", "-u", api.url, "-k", api.key, "-m", model, "--json"]
    results = run(api, programs / "llm-comply", *options)["results"]
    assert results and all(each["status"] == "passed" for each in results), json.dumps(results)


@pytest.mark.parametrize("model", ["plain", REASONER])
@pytest.mark.parametrize("suite", ["openai-chat", "open-responses"])
def test_llm_comply(api, programs, suite, model):
    options = ["--format", suite, "-u", api.url, "-k", api.key, "-m", model, "--json"]
    if model == REASONER:  # Its table of events lacks two that OpenAI's SDK and its own spec have.
        options += ["--ignore", "unknown SSE event type: response.reasoning_summary_text."]
    results = run(api, programs / "llm-comply", *options)["results"]
    others = [(each["id"], each["status"]) for each in results if each["status"] != "passed"]
    skipped = f"{'chat-' if suite == 'openai-chat' else ''}reasoning-summary", "skipped"
    assert results and others == ([] if model == REASONER else [skipped]), results
