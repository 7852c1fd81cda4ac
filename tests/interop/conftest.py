"""Checks against other people's programs. `make interop` runs them, and `make test` does not.

The model checks install llama.cpp from conda-forge, with micromamba, mamba or conda, and download
SmolLM2-135M-Instruct and all-MiniLM-L6-v2. They run each wire format against that server through
a real worker, whole and streamed. Downloads stay in `build/interop`, or in `INTEROP_FOLDER`.

The client checks install real clients with pip and npm, and run them against the HTTP API and the
simulator: Claude Code, Codex, opencode, Vercel's AI SDK, LiteLLM's SDK, LlamaIndex, instructor and
others. Each client runs in a network namespace that has only loopback, which needs Linux and
`unshare`. One check keeps two agents waiting for six minutes; `ARGS='-k "not outwait"'` skips it.
"""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.environments import environment
from tests.support.private_server import PrivateServer

HERE = Path(__file__).parent


class LlamaServer(PrivateServer):
    abrupt_signal = signal.SIGKILL
    ready_message = "server is listening"

    def __init__(self, program, model, flags):
        super().__init__()
        self._arguments = [str(program), "--model", str(model), "--parallel", "1", *flags]

    def _prepare(self):
        pass

    def _command(self):
        address = ["--host", "127.0.0.1", "--port", str(self.port), "--offline"]
        return [*self._arguments, *address, "--threads", "1"]


@pytest.fixture(scope="session")
def downloads():
    """Where programs and models are kept from one run to the next."""
    folder = Path(os.environ.get("INTEROP_FOLDER", ROOT / "build" / "interop"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def _namespaces():
    if not shutil.which("unshare"):
        pytest.skip("Other people's clients run in a network namespace, which needs Linux")


@pytest.fixture(scope="session")
def programs(_namespaces):
    """The `bin` folder of the Python clients."""
    return environment("clients", HERE / "requirements-clients.txt")


@pytest.fixture(scope="session")
def node_modules(_namespaces, downloads):
    if not shutil.which("npm"):
        pytest.skip("Node.js is not installed")
    folder, wanted = downloads / "node", (HERE / "package.json").read_text()
    if not (installed := folder / "installed.json").exists() or installed.read_text() != wanted:
        folder.mkdir(exist_ok=True)
        (folder / "package.json").write_text(wanted)
        subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=folder, check=True)
        installed.write_text(wanted)
    return folder / "node_modules"


@pytest.fixture(scope="session")
def llama_program(downloads):
    program = downloads / "llama.cpp" / "bin" / "llama-server"
    if not program.exists():
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda is None:
            pytest.fail("Install micromamba, mamba or conda: llama.cpp comes from conda-forge.")
        where = ["--prefix", program.parents[1], "--override-channels", "--channel", "conda-forge"]
        subprocess.run([conda, "create", "--yes", *where, "llama.cpp=*=cpu*"], check=True)
    return program


@pytest.fixture(scope="module")
def llama_server(llama_program):
    """Call it with a GGUF file and any flags, to start a server and get its URL."""
    with ExitStack() as servers:

        def start(model, *flags):
            server = servers.enter_context(LlamaServer(llama_program, model, flags))
            return f"http://127.0.0.1:{server.port}/v1"

        yield start
