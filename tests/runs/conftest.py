"""Fixtures for the modules whose tests share one stack. A module may redefine or extend each."""

import pytest


@pytest.fixture(scope="module")
def _started(shared_stack):
    shared_stack.start(cache={"enabled": False})


@pytest.fixture
def sim(shared_stack, _started, monkeypatch, tmp_path):
    """The stack's simulator, with no requests or rules. The test runs in an empty folder."""
    monkeypatch.chdir(tmp_path)
    shared_stack.sim.reset()
    return shared_stack.sim


@pytest.fixture
def client(shared_stack, sim):
    return shared_stack.client
